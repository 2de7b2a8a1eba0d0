// Inputs that are the same on every platform.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/float16.h"
#include "kernels/spec/gguf_blocks.h"
#include "kernels/spec/weights.h"

namespace nibble::test {

class Random {
 public:
  explicit Random(uint64_t seed = 1);

  uint64_t Word();
  int Below(int limit);
  float Uniform(float low, float high);
  // Bell-shaped, with a mean of zero.
  std::vector<float> Floats(size_t count, float deviation = 1);
  std::vector<Bf16> Bf16s(size_t count, float deviation = 1);
  std::vector<int32_t> Permutation(int count);

 private:
  uint64_t key_, index_ = 0;
};

// One way of storing a matrix.
struct Storage {
  WeightFormat format;
  bool nested = false, fp4 = false;  // Of a table format.
  bool generated = false;            // MatrixSource::random
  MatrixSource::Quantize quantize = MatrixSource::Quantize::kNo;

  Layout layout = Layout::kBitsandbytesOrMlx;
  bool symmetric = false;  // Without stored zero points.
  enum class Columns { kInOrder, kShuffled, kShuffledAlike } columns = Columns::kInOrder;
  // For FP8 and int8, a group of 0 is a whole row, and `scale_rows` of 0 all the rows.
  int scale_rows = 1;
  GgufType gguf_type{};
  Transposition stored_rows, stored_columns;

  static Storage Gguf(GgufType type);
  static Storage Bytes(WeightFormat format, int scale_rows = 1);
  static Storage Nvfp4() { return {.format = WeightFormat::Nvfp4(), .layout = Layout::kNvfp4}; }

  std::string name() const;
  // The least number of columns from `columns` on that it can store.
  int FitColumns(int least) const;
};

// Every variant of each kind, and a few of all kinds that stand for the rest.
std::vector<Storage> DenseStorages();
std::vector<Storage> TableStorages();
std::vector<Storage> AffineStorages();
std::vector<Storage> ZeroPointStorages();
std::vector<Storage> ByteAndNvfp4Storages();
std::vector<Storage> GgufStorages();
std::vector<Storage> QuantizedAtLoadStorages();
std::vector<Storage> AllStorages();
std::vector<Storage> CommonStorages();
// No embedding can have these, so AllStorages leaves them out.
std::vector<Storage> ShuffledStorages();
// Those of other producers that have kernels of their own.
std::vector<Storage> ImportedStorages();

// A source and the bytes behind it, which all lie at odd addresses. Weights are near 1 in size,
// and scales differ widely from group to group; half of the affine ones are negative.
class RandomMatrix {
 public:
  RandomMatrix(const Storage& storage, int rows, int columns, Random& random);
  RandomMatrix(const RandomMatrix&) = delete;
  RandomMatrix(RandomMatrix&&) = default;

  const MatrixSource& source() const { return source_; }

 private:
  std::span<std::byte> Allocate(size_t bytes);
  std::span<const std::byte> Keep(const std::vector<float>& values, FloatType type);
  std::span<std::byte> KeepNoise(size_t bytes, Random& random);
  void MakeTable(const Storage& storage, Random& random);
  void MakeAffine(Random& random);
  void MakeZeroPoints(const Storage& storage, Random& random);
  void MakeBytes(const Storage& storage, Random& random);
  void MakeNvfp4(Random& random);
  void MakeGguf(GgufType type, Random& random);

  std::vector<std::vector<std::byte>> blocks_;
  MatrixSource source_;
};

}  // namespace nibble::test
