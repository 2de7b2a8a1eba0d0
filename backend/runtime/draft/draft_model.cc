#include "backend/runtime/draft/draft_model.h"

#include <algorithm>
#include <utility>

#include "backend/runtime/draft/drafter_parts.h"

namespace nibble {
namespace {

struct Opened {
  DrafterSpec spec;
  std::unique_ptr<DrafterWeights> weights;
};

absl::StatusOr<Opened> OpenOwnMtp(const Checkpoint& checkpoint, const ModelSpec& target,
                                  bool random) {
  Opened opened;
  ASSIGN_OR_RETURN(opened.spec, MtpOf(target));
  if (!random) {
    ASSIGN_OR_RETURN(opened.weights, checkpoint.OpenDrafterWeights(opened.spec));
    return opened;
  }
  ASSIGN_OR_RETURN(const JsonNode config, checkpoint.Config());
  ASSIGN_OR_RETURN(const bool declared, DeclaresMtp(config));
  if (!declared) {
    return absl::NotFoundError(
        absl::StrCat(checkpoint.name(), " has no MTP layer: it lacks mtp_num_hidden_layers"));
  }
  opened.weights = RandomDrafterWeights(opened.spec);
  return opened;
}

absl::StatusOr<Opened> OpenFolder(const Checkpoint& checkpoint, const ModelSpec& target,
                                  bool random) {
  Opened opened;
  ASSIGN_OR_RETURN(const JsonNode config, checkpoint.Config());
  ASSIGN_OR_RETURN(opened.spec, ReadDrafterSpec(config, target));
  ASSIGN_OR_RETURN(opened.weights, random ? RandomDrafterWeights(opened.spec)
                                          : checkpoint.OpenDrafterWeights(opened.spec));
  return opened;
}

// Whether two matrices are copies of one, as far as a sample of their rows tells. Most drafters
// that store an embedding froze the target's, though one of the two may have been quantized since.
bool AreCopies(const MatrixSource& a, const MatrixSource& b) {
  constexpr int kSampledRows = 256;
  const int rows = a.shape.rows, columns = a.shape.columns;
  if (a.random || b.random || rows != b.shape.rows || columns != b.shape.columns) return false;
  const std::vector<int32_t> a_order = a.ColumnOrder(), b_order = b.ColumnOrder();
  std::vector<float> a_row(columns), b_row(columns);
  double squares = 0, squared_errors = 0;
  for (int row = 0; row < rows; row += CeilDiv(rows, kSampledRows)) {
    DequantizeRow(a, a_order, row, a_row);
    DequantizeRow(b, b_order, row, b_row);
    for (int i = 0; i < columns; ++i) {
      squares += a_row[i] * a_row[i];
      squared_errors += (a_row[i] - b_row[i]) * (a_row[i] - b_row[i]);
    }
  }
  // Rounding to 4 bits errs by about a tenth, and the drafter's copy would be rounded so too.
  const double tolerance = a.shape.format.bits > 0 || b.shape.format.bits > 0 ? 0.15 : 0.01;
  return squared_errors <= tolerance * tolerance * squares;
}

}  // namespace

struct DraftModel::Parts {
  absl::Status ChooseMatrices(const ModelSpec& target, bool headers_only);
  bool is_chain() const { return std::holds_alternative<ChainSpec>(spec.method); }

  DrafterSpec spec;
  std::unique_ptr<DrafterWeights> weights;
  const Weights* target_weights = nullptr;
  DrafterNeeds needs;
  std::vector<LayerSpec> cached_layers;

  bool own_embedding = false;
  // The head is `head` of these weights, in 4 bits. If they are null, the target's serves as it is.
  const Weights* head_weights = nullptr;
  MatrixSpec head;
};

absl::Status DraftModel::Parts::ChooseMatrices(const ModelSpec& target, bool headers_only) {
  own_embedding = weights->has_embedding();
  if (own_embedding && !headers_only) {
    ASSIGN_OR_RETURN(const MatrixSource own, weights->Matrix(spec.decoder.embedding));
    ASSIGN_OR_RETURN(const MatrixSource theirs, target_weights->Matrix(target.embedding));
    own_embedding = !AreCopies(own, theirs);
  }
  if (weights->has_head()) {
    head_weights = weights.get();
    head = spec.decoder.head;
    return absl::OkStatus();
  }
  head = target_weights->head_is_embedding() ? target.embedding : target.head;
  ASSIGN_OR_RETURN(const MatrixSource theirs, target_weights->Matrix(head));
  if (FourBitWeights::ShapeOf(theirs, head.role) != theirs.loaded_shape()) {
    head_weights = target_weights;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<DraftModel>> DraftModel::Open(const BackendOptions& options,
                                                             const Checkpoint& target_checkpoint,
                                                             const ModelSpec& target,
                                                             const Weights& target_weights,
                                                             bool headers_only) {
  const bool random = options.random_weights;
  ASSIGN_OR_RETURN(
      Opened opened,
      options.draft.source == DraftOptions::Source::kFolder
          ? OpenFolder(*OpenCheckpoint(options.draft.folder, headers_only), target, random)
          : OpenOwnMtp(target_checkpoint, target, random));
  auto parts = std::make_unique<Parts>(
      Parts{std::move(opened.spec), std::move(opened.weights), &target_weights});
  const DrafterSpec& spec = parts->spec;
  parts->needs = {.taps = spec.taps,
                  .last_residual = spec.taps.empty(),
                  .pass_advance = spec.has_cache() ? 1 : 0};
  if (spec.has_cache()) parts->cached_layers = spec.decoder.layers;
  RETURN_IF_ERROR(parts->ChooseMatrices(target, headers_only));
  return std::unique_ptr<DraftModel>(new DraftModel(std::move(parts)));
}

DraftModel::DraftModel(std::unique_ptr<Parts> parts) : parts_(std::move(parts)) {}
DraftModel::~DraftModel() = default;

std::string DraftModel::name() const { return parts_->spec.kind; }
const DrafterNeeds& DraftModel::needs() const { return parts_->needs; }
const std::vector<LayerSpec>& DraftModel::cached_layers() const { return parts_->cached_layers; }
bool DraftModel::looks_back() const { return parts_->is_chain(); }
absl::Status DraftModel::CheckUnchanged() const { return parts_->weights->CheckUnchanged(); }

int DraftModel::max_drafts() const {
  const auto* block = std::get_if<BlockSpec>(&parts_->spec.method);
  return block != nullptr ? std::min(block->size - 1, kMaxDrafts) : kMaxDrafts;
}

absl::StatusOr<size_t> DraftModel::WeightBytes(size_t (*bytes_of)(const MatrixShape&)) const {
  const DrafterSpec& spec = parts_->spec;
  const Weights& weights = *parts_->weights;
  size_t bytes = 0;
  const auto add = [&](const Weights& from, const MatrixSpec& matrix) {
    const absl::StatusOr<MatrixSource> source = from.Matrix(matrix);
    if (source.ok()) bytes += bytes_of(FourBitWeights::ShapeOf(*source, matrix.role));
    return source.status();
  };
  for (const MatrixSpec& matrix : spec.Matrices()) RETURN_IF_ERROR(add(weights, matrix));
  if (parts_->own_embedding) RETURN_IF_ERROR(add(weights, spec.decoder.embedding));
  if (parts_->head_weights) RETURN_IF_ERROR(add(*parts_->head_weights, parts_->head));
  for (const BankSpec& bank : spec.decoder.Banks()) {
    ASSIGN_OR_RETURN(const BankSource source, weights.Bank(bank));
    for (const std::vector<MatrixSource>* part : {&source.experts, &source.up}) {
      for (const MatrixSource& expert : *part) {
        bytes += bytes_of(FourBitWeights::ShapeOf(expert, MatrixSpec::Role::kProjection));
      }
    }
  }
  if (const std::vector<MatrixSpec> stack = KeyValueMatrices(spec); !stack.empty()) {
    const auto rows = static_cast<int>(stack.size()) * stack[0].rows;
    bytes += bytes_of(FourBitWeights::StackedShape(rows, stack[0].columns));
  }
  return bytes;
}

const ModelSpec& DraftModel::decoder() const { return parts_->spec.decoder; }

size_t DraftModel::WorkspaceBytes(const Limits& limits) const {
  Allocator count;
  DrafterBuffers().Allocate(count, parts_->spec, limits).IgnoreError();
  (parts_->is_chain() ? CountChainBuffers : CountBlockBuffers)(count, parts_->spec, limits);
  return count.bytes;
}

absl::StatusOr<LoadedDrafter> DraftModel::Load(Device& device, const Model& target,
                                               const Limits& limits,
                                               const LayerBuilder& build_layers) const {
  const Parts& parts = *parts_;
  const FourBitWeights weights(*parts.weights);
  Loader loader(device, weights, DrafterLimits(limits).max_batch_tokens);
  DrafterSource source{.spec = parts.spec,
                       .needs = parts.needs,
                       .limits = limits,
                       .build_layers = build_layers,
                       .stored = *parts.weights,
                       .weights = weights,
                       .loader = loader,
                       .embedding = target.embedding_matrix,
                       .head = target.head_matrix,
                       .target_layers = static_cast<int>(target.spec.layers.size())};
  if (parts.own_embedding) {
    ASSIGN_OR_RETURN(source.embedding, loader.LoadMatrix(parts.spec.decoder.embedding));
  }
  if (parts.head_weights != nullptr) {
    const FourBitWeights head_weights(*parts.head_weights);
    ASSIGN_OR_RETURN(source.head, Loader(device, head_weights).LoadMatrix(parts.head));
    loader.Account({}, source.head->bytes());
  }
  if (parts.needs.last_residual) {
    Loader target_loader(device, *parts.target_weights);
    ASSIGN_OR_RETURN(source.target_norm, Norm::Load(target.spec.final_norm, target_loader));
  }
  LoadedDrafter loaded;
  ASSIGN_OR_RETURN(loaded.drafter,
                   parts.is_chain() ? LoadChainDrafter(source) : LoadBlockDrafter(source));
  loaded.weight_bytes = loader.weight_bytes();
  loaded.experts = loader.experts();
  return loaded;
}

}  // namespace nibble
