#include "tests/kernels/support/random.h"

#include <cstring>
#include <numeric>

#include "base/math.h"
#include "kernels/spec/quantize.h"
#include "kernels/spec/stored.h"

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

bool IsBytes(Layout layout) { return layout == Layout::kBytes || layout == Layout::kBytesE8m0; }

// Where a GGUF block has its d and its m, which is -1 if it has none.
std::pair<int, int> HalvesOf(GgufType type) {
  if (type == GgufType::kQ2K) return {80, 82};
  if (type == GgufType::kQ3K) return {108, -1};
  if (type == GgufType::kQ6K) return {208, -1};
  const bool has_m = type == GgufType::kQ41 || type == GgufType::kQ51 || type == GgufType::kQ4K ||
                     type == GgufType::kQ5K;
  return {0, has_m ? 2 : -1};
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

Storage Storage::Gguf(GgufType type) {
  return {.format = TraitsOf(type).format, .layout = Layout::kGguf, .gguf_type = type};
}

Storage Storage::Bytes(WeightFormat format, int scale_rows) {
  return {.format = format, .layout = Layout::kBytes, .scale_rows = scale_rows};
}

std::string Storage::name() const {
  if (layout == Layout::kGguf) return TraitsOf(gguf_type).name;
  if (IsBytes(layout)) {
    return absl::StrCat(format.kind == Kind::kFp8 ? "fp8" : "int8", " in blocks of ", scale_rows,
                        " x ", format.group);
  }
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
  if (layout == Layout::kGguf) return RoundUp(least, TraitsOf(gguf_type).block_weights);
  if (IsBytes(layout)) return RoundUp(least, 16);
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
  storages.push_back({.format = WeightFormat::Table(32), .layout = Layout::kMxfp4});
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
          {.format = WeightFormat::Table(32), .layout = Layout::kMxfp4},
          Storage::Bytes(WeightFormat::Fp8(0)),
          Storage::Bytes(WeightFormat::Fp8(128), 128),
          Storage::Nvfp4(),
          Storage::Gguf(GgufType::kQ4K),
          Storage::Gguf(GgufType::kQ6K)};
}

std::vector<Storage> ByteAndNvfp4Storages() {
  return {Storage::Bytes(WeightFormat::Fp8(0)),
          Storage::Bytes(WeightFormat::Fp8(0, FloatType::kBf16), 0),
          Storage::Bytes(WeightFormat::Fp8(128), 128),
          Storage::Bytes(WeightFormat::Fp8(64, FloatType::kBf16), 8),
          {.format = WeightFormat::Fp8(32), .layout = Layout::kBytesE8m0},
          Storage::Bytes(WeightFormat::Symmetric(8, 0, FloatType::kF16)),
          Storage::Bytes(WeightFormat::Symmetric(8, 0), 0),
          Storage::Nvfp4()};
}

std::vector<Storage> GgufStorages() {
  std::vector<Storage> storages;
  for (const GgufTraits& traits : GgufTypes()) storages.push_back(Storage::Gguf(traits.type));
  return storages;
}

std::vector<Storage> QuantizedAtLoadStorages() {
  std::vector<Storage> storages;
  for (const Quantize quantize :
       {Quantize::kNf4, Quantize::kAffine4, Quantize::kFp8, Quantize::kNvfp4}) {
    for (Storage storage : DenseStorages()) {
      storage.quantize = quantize;
      storages.push_back(storage);
    }
  }
  return storages;
}

std::vector<Storage> AllStorages() {
  std::vector<Storage> storages;
  for (const auto list : {DenseStorages, TableStorages, AffineStorages, ZeroPointStorages,
                          ByteAndNvfp4Storages, GgufStorages, QuantizedAtLoadStorages}) {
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
  } else if (storage.layout == Layout::kGguf) {
    MakeGguf(storage.gguf_type, random);
  } else if (IsBytes(storage.layout)) {
    MakeBytes(storage, random);
  } else if (storage.layout == Layout::kNvfp4) {
    MakeNvfp4(random);
  } else if (storage.format.kind == Kind::kZeroPoint) {
    MakeZeroPoints(storage, random);
  } else {
    source_.data = KeepNoise(source_.shape.data_bytes(), random);
    storage.format.kind == Kind::kTable ? MakeTable(storage, random) : MakeAffine(random);
  }
  source_.stored_rows = storage.stored_rows;
  source_.stored_columns = storage.stored_columns;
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

std::span<std::byte> RandomMatrix::KeepNoise(size_t bytes, Random& random) {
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

void RandomMatrix::MakeBytes(const Storage& storage, Random& random) {
  WeightFormat& format = source_.shape.format;
  if (format.group == 0) format.group = source_.shape.columns;
  source_.scale_rows = storage.scale_rows > 0 ? storage.scale_rows : source_.shape.rows;
  const std::span<std::byte> codes = KeepNoise(source_.shape.data_bytes(), random);
  for (std::byte& code : codes) {
    if (format.kind == Kind::kFp8 && IsNanE4M3(static_cast<uint32_t>(code))) code = std::byte{0};
  }
  source_.data = codes;
  if (storage.layout == Layout::kBytesE8m0) {
    const std::span<std::byte> exponents = Allocate(source_.scale_bytes());
    for (std::byte& exponent : exponents) exponent = static_cast<std::byte>(119 + random.Below(4));
    source_.scales = exponents;
    return;
  }
  const size_t count = source_.scale_bytes() / BytesOf(format.type);
  source_.scales = Keep(Uniforms(random, count, 0.003f, 0.02f), format.type);
}

// The scales include zero, subnormal and negative ones.
void RandomMatrix::MakeNvfp4(Random& random) {
  source_.data = KeepNoise(source_.shape.data_bytes(), random);
  const std::span<std::byte> scales = KeepNoise(source_.scale_bytes(), random);
  for (std::byte& scale : scales) {
    if (IsNanE4M3(static_cast<uint32_t>(scale))) scale = std::byte{0};
  }
  source_.scales = scales;
  source_.global_scale = random.Uniform(0.001f, 0.006f);
}

// A block is noise, but for the floats, which are chosen from what the rest then comes to.
void RandomMatrix::MakeGguf(GgufType type, Random& random) {
  const GgufTraits& traits = TraitsOf(type);
  const auto [rows, columns, format] = source_.shape;
  const size_t count = static_cast<size_t>(rows) * (columns / traits.block_weights);
  const std::span<std::byte> blocks = KeepNoise(count * traits.block_bytes, random);
  source_ = GgufMatrix(type, rows, columns, blocks);
  const auto [d_at, m_at] = HalvesOf(type);
  for (size_t index = 0; index < count; ++index) {
    std::byte* const block = &blocks[index * traits.block_bytes];
    if (type == GgufType::kMxfp4) {
      *block = static_cast<std::byte>(124 + random.Below(4));
      continue;
    }
    const auto put = [&](int at, float value) {
      const F16 half = ToF16(value);
      if (at >= 0) std::memcpy(block + at, &half, sizeof half);
    };
    put(d_at, 1);
    put(m_at, 0);
    const StoredMatrix stored = StoredMatrix::Of(source_);
    float largest = 1;
    for (size_t i = 0; i < traits.block_weights; i += 7) {
      largest = std::max(largest,
                         std::fabs(stored.Weight(index * traits.block_weights + i, source_.table)));
    }
    const float d = random.Uniform(1, 4) / largest * (random.Below(2) ? 1.0f : -1.0f);
    put(d_at, d);
    put(m_at,
        d * static_cast<float>(1 << format.bits) * (traits.block_weights == 32 ? -0.5f : 0.5f));
  }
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
