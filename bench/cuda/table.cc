#include "bench/cuda/table.h"

#include <algorithm>
#include <cstdio>

#include "bench/cuda/layer.h"
#include "bench/cuda/roof.h"

namespace nibble::cuda {
namespace {

constexpr int kTokenCounts[] = {1, 8, 32, 128, 512, 2048, 8192};
// The clock falls under a long load of arithmetic, and this is enough for it to settle.
constexpr double kSustainedSeconds = 0.3;

struct NamedFormat {
  const char* name;
  TileFormat format;
};
constexpr NamedFormat kFormats[] = {
    {"affine4", {Scheme::kAffine, 4, 1}},  {"nf4, fp4", {Scheme::kTable, 4, 1}},
    {"affine2", {Scheme::kAffine, 2, 1}},  {"affine3", {Scheme::kAffine, 3, 1}},
    {"affine5", {Scheme::kAffine, 5, 1}},  {"affine6", {Scheme::kAffine, 6, 1}},
    {"affine8", {Scheme::kAffine, 8, 1}},  {"AWQ, GPTQ, W4A16", {Scheme::kZeroPoint, 4, 1}},
    {"W8A16", {Scheme::kZeroPoint, 8, 1}}, {"MXFP4", {Scheme::kTable, 4, 2}},
    {"16-bit", {Scheme::kDense, 16, 0}}};

// The products of several layers, laid over memory that is full of random bf16 values. Those are
// valid codes and scales of every format.
std::vector<TiledMatrix> MatricesIn(const Array<Bf16>& memory, TileFormat format) {
  std::vector<TiledMatrix> matrices;
  for (size_t used = 0; used < kDistinctBytes;) {
    for (const Product& product : kProducts) {
      TiledMatrix matrix{reinterpret_cast<const std::byte*>(memory.data()) + used, format,
                         product.rows, product.columns};
      for (int i = 0; i < 16; ++i) matrix.table[i] = ToBf16(std::sin(static_cast<float>(i)));
      used += matrices.emplace_back(matrix).bytes();
    }
  }
  return matrices;
}

}  // namespace

absl::StatusOr<Roof> MeasureRoof(CudaDevice& device) {
  constexpr size_t kBytes = size_t{2} << 30;
  ASSIGN_OR_RETURN(const auto data, RandomActivations(device, kBytes / sizeof(Bf16)));
  ASSIGN_OR_RETURN(const double read_us, Microseconds(device, 4, [&](int) {
                     return ToStatus(LaunchRead(device.queue(), data.data(), kBytes), "launch");
                   }));
  double operations = 0;
  const auto multiply = [&](int) {
    return ToStatus(LaunchProducts(device.queue(), data.data(), operations), "launch");
  };
  ASSIGN_OR_RETURN(const double product_us, Microseconds(device, 4, multiply, 1));
  return Roof{kBytes / read_us * 1e6, operations / product_us * 1e6};
}

absl::Status PrintTable(CudaDevice& device) {
  ASSIGN_OR_RETURN(const Roof roof, MeasureRoof(device));
  std::printf("| Format |");
  for (const int tokens : kTokenCounts) std::printf(" %d |", tokens);
  std::printf("\n|---|");
  for (size_t i = 0; i < std::size(kTokenCounts); ++i) std::printf("---:|");

  ASSIGN_OR_RETURN(const auto weights, RandomActivations(device, 2 * kDistinctBytes));
  ASSIGN_OR_RETURN(const auto buffers, LayerBuffers::For(device, std::ranges::max(kTokenCounts)));
  for (const auto& [name, format] : kFormats) {
    std::printf("\n| %s |", name);
    const std::vector<TiledMatrix> matrices = MatricesIn(weights, format);
    const auto count = static_cast<int>(matrices.size());
    for (const int tokens : kTokenCounts) {
      double bytes = 0, operations = 0;
      for (const TiledMatrix& matrix : matrices) {
        bytes += static_cast<double>(matrix.bytes());
        operations += 2.0 * tokens * matrix.rows * matrix.columns;
      }
      const double reading = bytes / roof.bytes_per_second;
      const double multiplying = operations / roof.flops_per_second;
      const auto launch = [&](int i) {
        return device.Multiply(
            buffers.GemmOf(kProducts[i % std::size(kProducts)], matrices[i], tokens));
      };
      ASSIGN_OR_RETURN(const double us,
                       Microseconds(device, count, launch,
                                    reading > multiplying ? kBriefSeconds : kSustainedSeconds));
      const double seconds = us * count / 1e6;
      if (reading > multiplying) {
        std::printf(" %.0f GB/s, %.0f%% |", bytes / seconds / 1e9, 100 * reading / seconds);
      } else {
        std::printf(" %.0f TFLOP/s, %.0f%% |", operations / seconds / 1e12,
                    100 * multiplying / seconds);
      }
    }
  }
  std::printf("\n\nShares are of %.0f GB/s or %.0f TFLOP/s, measured in the same run on %s.\n",
              roof.bytes_per_second / 1e9, roof.flops_per_second / 1e12, device.name().c_str());
  return absl::OkStatus();
}

}  // namespace nibble::cuda
