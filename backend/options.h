#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "backend/checkpoint_source.h"
#include "kernels/spec/attention.h"
#include "kernels/spec/weights.h"

namespace nibble {

struct DraftOptions {
  // kAuto is kMtp where the checkpoint has such a layer, and otherwise kLookup.
  enum class Source { kNone, kAuto, kMtp, kLookup, kFolder };

  Source source = Source::kNone;
  std::filesystem::path folder;  // The drafter's checkpoint, for kFolder.
  int tokens = 0;  // The drafts of a row, up to kMaxDrafts. With 0 the server chooses.
  // For benchmarks with random weights: the mean tokens a step to force, from 1. It is off at 0.
  double acceptance = 0;
};

struct ImageOptions {
  bool enabled = true;
  int max_tokens = 4096;  // Of one image, whatever its processor's config allows.
  // A GGUF model's tower. If it is empty, one beside the model is used.
  std::filesystem::path mmproj;
};

// The flags of nibble-server that shape a back end. A limit of 0 takes the device's default.
struct BackendOptions {
  CheckpointSource folder;  // Holds config.json, and the weights unless they are random.
  std::vector<std::filesystem::path> adapters;  // Folders. StepRow::adapter counts in these.
  // Room for adapters that are loaded while steps run. Their numbers follow those of `adapters`.
  int adapter_places = 0;
  int place_rank = 64;          // The largest rank that a place takes.
  std::string device = "auto";  // "auto", "cpu", "cuda" or "cuda:N"
  MatrixSource::Quantize quantize = MatrixSource::Quantize::kNo;
  bool random_weights = false;
  int sampleable_tokens = 0;  // The tokenizer's size; ids from here on are never sampled.

  DraftOptions draft;
  ImageOptions images;

  int max_context = 0;
  int64_t kv_cache_tokens = 0;
  double gpu_memory_fraction = 0.9;
  int max_running = 0;
  int max_batch_tokens = 0;
  int threads = 0;

  // Both of these lose accuracy: see docs/fp8.md.
  KvFormat kv_cache_type = KvFormat::kBf16;
  bool fp8_activations = false;

  // A token's results have the same bits in any step: see docs/determinism.md.
  bool deterministic = false;
  // The name of a card, such as "l4": only as much of the GPU is used as that card has.
  std::string gpu_limits;

  // For tests and for finding faults on a GPU; results are the same within rounding.
  bool graphs = true;
  bool fusion = true;
  bool overlap_kernels = true;
  // The tokens from which a mixture takes the grouped kernels, at most kMaxSelectedTokens + 1. With
  // 0 they are timed at the start.
  int grouped_from = 0;
};

}  // namespace nibble
