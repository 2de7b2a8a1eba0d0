// What the benchmarks of the CPU kernels share.
#pragma once

#include <benchmark/benchmark.h>

#include <cstdlib>
#include <iostream>
#include <string>
#include <utility>
#include <vector>

#include "base/host_limits.h"
#include "kernels/cpu/open.h"
#include "kernels/spec/quantize.h"

namespace nibble {

inline void Must(const absl::Status& status) {
  if (status.ok()) return;
  std::cerr << status << "\n";
  std::abort();
}

template <class T>
T Must(absl::StatusOr<T> result) {
  Must(result.status());
  return *std::move(result);
}

inline std::vector<Bf16> RandomValues(size_t count) {
  std::vector<Bf16> values(count);
  for (size_t i = 0; i < count; ++i) values[i] = RandomWeight(1, 1, i);
  return values;
}

// Any bytes make valid codes, and pairs of bf16 make valid floats.
inline MatrixSource SourceOver(std::span<const std::byte> bytes, const MatrixShape& shape) {
  MatrixSource source{.shape = shape, .data = bytes.first(shape.data_bytes())};
  source.scales = bytes.first(shape.scale_count() * BytesOf(shape.format.type));
  if (shape.format.kind == WeightFormat::Kind::kAffine) source.biases = source.scales;
  for (int code = 0; code < 16; ++code) source.table[code] = Nf4Value(code);
  return source;
}

inline benchmark::Counter Rate(double each_iteration) {
  return {each_iteration, benchmark::Counter::kIsIterationInvariantRate};
}

inline std::string NameOf(const WeightFormat& format) {
  MatrixSource named{.shape = {.format = format}};
  if (format == WeightFormat::Table()) named.quantize = MatrixSource::Quantize::kNf4;
  return named.format_name();
}

// One, and every core.
inline std::vector<int64_t> ThreadCounts() {
  const int cores = ReadHostLimits().cores;
  return cores > 1 ? std::vector<int64_t>{1, cores} : std::vector<int64_t>{1};
}

template <class Function, class... Arguments>
auto* AddBenchmark(const std::string& name, Function function, Arguments... arguments) {
  return benchmark::RegisterBenchmark(name.c_str(), function, arguments...)
      ->UseRealTime()
      ->Unit(benchmark::kMillisecond);
}

void RegisterExpertBenchmarks();

}  // namespace nibble
