#include "tests/kernels/support/random.h"

#include <cstring>
#include <numeric>

#include "base/math.h"
#include "kernels/spec/quantize.h"

namespace nibble::test {
namespace {

using Kind = WeightFormat::Kind;
using Quantize = MatrixSource::Quantize;

constexpr FloatType kFloatTypes[] = {FloatType::kBf16, FloatType::kF16, FloatType::kF32};

float Fp4Value(int code) {
  constexpr float kTwelfths[] = {0, 0.0625f, 8, 12, 4, 6, 2, 3};
  return kTwelfths[code % 8] / (code < 8 ? 12.0f : -12.0f);
}

std::vector<float> Uniforms(Random& random, size_t count, float low, float high) {
  std::vector<float> values(count);
  for (float& value : values) value = random.Uniform(low, high);
  return values;
}

}  // namespace

Random::Random(uint64_t seed) : key_(Mix(seed)) {}

uint64_t Random::Word() { return RandomWord(key_, index_++); }

int Random::Below(int limit) { return static_cast<int>(Word() % limit); }

float Random::Uniform(float low, float high) {
  return low + (high - low) * static_cast<float>(Word() >> 40) * 0x1p-24f;
}

std::vector<float> Random::Floats(size_t count, float deviation) {
  std::vector<float> values(count);
  for (float& value : values) {
    for (int i = 0; i < 3; ++i) value += Uniform(-deviation, deviation);
  }
  return values;
}

std::vector<Bf16> Random::Bf16s(size_t count, float deviation) {
  const std::vector<float> wide = Floats(count, deviation);
  std::vector<Bf16> values(count);
  for (size_t i = 0; i < count; ++i) values[i] = ToBf16(wide[i]);
  return values;
}

std::vector<int32_t> Random::Permutation(int count) {
  std::vector<int32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int i = count - 1; i > 0; --i) std::swap(order[i], order[Below(i + 1)]);
  return order;
}

std::string Storage::name() const {
  if (layout != Layout::kBitsandbytesOrMlx) {
    return absl::StrCat(MatrixSource{.shape = {.format = format}, .layout = layout}.format_name(),
                        layout == Layout::kGptqV2 ? ", v2" : "", symmetric ? ", symmetric" : "",
                        columns == Columns::kInOrder ? "" : ", shuffled");
  }
  if (format.kind == Kind::kTable) {
    return absl::StrCat(fp4 ? "fp4" : "nf4", " in blocks of ", format.group,
                        nested ? ", nested" : "");
  }
  const MatrixSource floats{.shape = {.format = WeightFormat::Dense(format.type)}};
  const MatrixSource loaded{.shape = {.format = format}, .quantize = quantize};
  return absl::StrCat(loaded.format_name(), " from ", generated ? "random " : "",
                      floats.format_name());
}

int Storage::FitColumns(int least) const {
  if (quantize != Quantize::kNo) return RoundUp(least, kQuantizeGroup);
  if (format.kind == Kind::kDense) return least;
  return RoundUp(least, format.kind == Kind::kTable && layout == Layout::kBitsandbytesOrMlx
                            ? 16
                            : format.group);
}

std::vector<Storage> DenseStorages() {
  std::vector<Storage> storages = {{.generated = true}};
  for (const FloatType type : kFloatTypes) storages.push_back({WeightFormat::Dense(type)});
  return storages;
}

std::vector<Storage> TableStorages() {
  std::vector<Storage> storages;
  for (const bool nested : {false, true}) {
    for (int block = 32; block <= 4096; block *= 2) {
      storages.push_back({.format = WeightFormat::Table(block), .nested = nested});
    }
    storages.push_back({.format = WeightFormat::Table(), .nested = nested, .fp4 = true});
  }
  storages.push_back(ImportedStorages().back());
  return storages;
}

std::vector<Storage> AffineStorages() {
  std::vector<Storage> storages;
  for (const int bits : {2, 3, 4, 5, 6, 8}) {
    for (const int group : {32, 64, 128}) {
      for (const FloatType type : kFloatTypes) {
        storages.push_back({WeightFormat::Affine(bits, group, type)});
      }
    }
  }
  return storages;
}

std::vector<Storage> ZeroPointStorages() {
  std::vector<Storage> storages;
  for (const Layout layout : {Layout::kAwq, Layout::kGptq, Layout::kGptqV2, Layout::kCompressed}) {
    for (const int bits : {4, 8}) {
      if (layout == Layout::kAwq && bits == 8) continue;
      storages.push_back(
          {.format = WeightFormat::ZeroPoint(bits, 32, FloatType::kBf16), .layout = layout});
      storages.push_back({.format = WeightFormat::ZeroPoint(bits, 128), .layout = layout});
    }
  }
  for (const int bits : {4, 8}) {
    storages.push_back({.format = WeightFormat::ZeroPoint(bits, 64),
                        .layout = Layout::kCompressed,
                        .symmetric = true});
  }
  return storages;
}

std::vector<Storage> ShuffledStorages() {
  using enum Storage::Columns;
  return {{.format = WeightFormat::ZeroPoint(4, 64), .layout = Layout::kGptq, .columns = kShuffled},
          {.format = WeightFormat::ZeroPoint(4, 64),
           .layout = Layout::kGptqV2,
           .columns = kShuffledAlike},
          {.format = WeightFormat::ZeroPoint(8, 32),
           .layout = Layout::kCompressed,
           .columns = kShuffled}};
}

std::vector<Storage> ImportedStorages() {
  return {{.format = WeightFormat::ZeroPoint(4, 64), .layout = Layout::kAwq},
          {.format = WeightFormat::Table(32), .layout = Layout::kMxfp4}};
}

std::vector<Storage> QuantizedAtLoadStorages() {
  std::vector<Storage> storages;
  for (const Quantize quantize : {Quantize::kNf4, Quantize::kAffine4}) {
    for (Storage storage : DenseStorages()) {
      storage.quantize = quantize;
      storages.push_back(storage);
    }
  }
  return storages;
}

std::vector<Storage> AllStorages() {
  std::vector<Storage> storages;
  for (const auto list :
       {DenseStorages, TableStorages, AffineStorages, ZeroPointStorages, QuantizedAtLoadStorages}) {
    for (const Storage& storage : list()) storages.push_back(storage);
  }
  return storages;
}

std::vector<Storage> CommonStorages() {
  return {{WeightFormat::Dense()},
          {.format = WeightFormat::Table(), .nested = true},
          {WeightFormat::Affine()},
          {WeightFormat::Affine(3, 32, FloatType::kF16)},
          {WeightFormat::Affine(8, 128)}};
}

RandomMatrix::RandomMatrix(const Storage& storage, int rows, int columns, Random& random)
    : source_{.shape = {rows, columns, storage.format},
              .quantize = storage.quantize,
              .layout = storage.layout} {
  if (storage.generated) {
    source_.random = {random.Word(), 1};
  } else if (storage.format.kind == Kind::kDense) {
    source_.data = Keep(random.Floats(static_cast<size_t>(rows) * columns), storage.format.type);
  } else if (storage.format.kind == Kind::kZeroPoint) {
    MakeZeroPoints(storage, random);
  } else {
    source_.data = KeepNoise(source_.shape.data_bytes(), random);
    storage.format.kind == Kind::kTable ? MakeTable(storage, random) : MakeAffine(random);
  }
}

std::span<std::byte> RandomMatrix::Allocate(size_t bytes) {
  return std::span(blocks_.emplace_back(bytes + 1)).subspan(1);
}

std::span<const std::byte> RandomMatrix::Keep(const std::vector<float>& values, FloatType type) {
  const size_t size = BytesOf(type);
  const std::span<std::byte> bytes = Allocate(values.size() * size);
  for (size_t i = 0; i < values.size(); ++i) {
    auto bits = BitCast<uint32_t>(values[i]);
    if (type == FloatType::kBf16) bits = ToBf16(values[i]).bits;
    if (type == FloatType::kF16) bits = ToF16(values[i]).bits;
    std::memcpy(&bytes[i * size], &bits, size);
  }
  return bytes;
}

std::span<const std::byte> RandomMatrix::KeepNoise(size_t bytes, Random& random) {
  const std::span<std::byte> noise = Allocate(bytes);
  for (std::byte& byte : noise) byte = static_cast<std::byte>(random.Word());
  return noise;
}

void RandomMatrix::MakeTable(const Storage& storage, Random& random) {
  for (int code = 0; code < 16; ++code) {
    source_.table[code] = storage.fp4 ? Fp4Value(code) : Nf4Value(code);
  }
  const size_t blocks = source_.shape.scale_count();
  if (storage.layout == Layout::kMxfp4) {
    source_.table = kE2M1;
    const std::span<std::byte> exponents = Allocate(blocks);
    for (std::byte& exponent : exponents) exponent = static_cast<std::byte>(124 + random.Below(4));
    source_.scales = exponents;
    return;
  }
  if (!storage.nested) {
    source_.scales = Keep(Uniforms(random, blocks, 0.5f, 3.5f), FloatType::kF32);
    return;
  }
  source_.scales = KeepNoise(blocks, random);
  source_.nested = MatrixSource::Nested{
      .absmax = Keep(Uniforms(random, CeilDiv<size_t>(blocks, 256), 0.5f, 1.5f), FloatType::kF32),
      .table = Keep(Uniforms(random, 256, -1, 1), FloatType::kF32),
      .offset = 2};
}

void RandomMatrix::MakeZeroPoints(const Storage& storage, Random& random) {
  MatrixShape shape = source_.shape;
  const auto steps = static_cast<float>(1 << shape.format.bits);
  source_.scales =
      Keep(Uniforms(random, shape.scale_count(), 0.5f / steps, 4 / steps), shape.format.type);
  if (storage.layout == Layout::kAwq) shape.rows = RoundUp(shape.rows, 8);
  source_.data = KeepNoise(shape.data_bytes(), random);
  if (!storage.symmetric) source_.zeros = KeepNoise(source_.zero_bytes(), random);
  if (storage.columns == Storage::Columns::kInOrder) return;
  Random same;
  std::vector<int32_t> groups =
      (storage.columns == Storage::Columns::kShuffled ? random : same).Permutation(shape.columns);
  for (int32_t& group : groups) group /= shape.format.group;
  const std::span<std::byte> bytes = Allocate(groups.size() * sizeof(int32_t));
  std::memcpy(bytes.data(), groups.data(), bytes.size());
  source_.column_groups = bytes;
}

void RandomMatrix::MakeAffine(Random& random) {
  const WeightFormat& format = source_.shape.format;
  const auto steps = static_cast<float>((1 << format.bits) - 1);
  std::vector<float> scales, biases;
  for (size_t group = 0; group < source_.shape.scale_count(); ++group) {
    const float range = random.Uniform(1, 6) * (random.Below(2) ? 1.0f : -1.0f);
    scales.push_back(range / steps);
    biases.push_back(-range * random.Uniform(0.35f, 0.65f));
  }
  source_.scales = Keep(scales, format.type);
  source_.biases = Keep(biases, format.type);
}

}  // namespace nibble::test
