#include "bench/cuda/table.h"

#include <algorithm>
#include <cstdio>
#include <optional>

#include "bench/cuda/layer.h"
#include "bench/cuda/roof.h"

namespace nibble::cuda {
namespace {

constexpr int kTokenCounts[] = {1, 8, 32, 128, 512, 2048, 8192};

struct NamedFormat {
  const char* name;
  TileFormat format;
  std::optional<TileFormat> last;  // That of the values and the ups, if it differs.
  const char* quantize = nullptr;  // Random bytes are no weights of such a format, so it is loaded.
};
constexpr TileFormat kQ4K{Scheme::kAffine, 4, 2}, kQ6K{Scheme::kSymmetric, 6, 4};
constexpr NamedFormat kFormats[] = {{"affine4", {Scheme::kAffine, 4, 1}},
                                    {"nf4, fp4", {Scheme::kTable, 4, 1}},
                                    {"affine2", {Scheme::kAffine, 2, 1}},
                                    {"affine3", {Scheme::kAffine, 3, 1}},
                                    {"affine5", {Scheme::kAffine, 5, 1}},
                                    {"affine6", {Scheme::kAffine, 6, 1}},
                                    {"affine8", {Scheme::kAffine, 8, 1}},
                                    {"AWQ, GPTQ, W4A16", {Scheme::kZeroPoint, 4, 1}},
                                    {"W8A16", {Scheme::kZeroPoint, 8, 1}},
                                    {"IQ4", {Scheme::kTable, 4, 2}},
                                    {.name = "FP8 by row", .quantize = "fp8"},
                                    {.name = "NVFP4, MXFP4", .quantize = "nvfp4"},
                                    {"Q4_K, Q4_0", kQ4K},
                                    {"Q5_K", {Scheme::kAffine, 5, 2}},
                                    {"Q6_K", kQ6K},
                                    {"Q8_0", {Scheme::kSymmetric, 8, 2}},
                                    {"Q4_K, with v and up in Q6_K", kQ4K, kQ6K},
                                    {"16-bit", {Scheme::kDense, 16, 0}}};

TiledMatrix LayOut(const NamedFormat& named, const Product& product) {
  if (!named.last || product.epilogue == Epilogue::Kind::kResidual) {
    return TiledMatrix::Of(named.format, product.rows, product.columns);
  }
  using Bands = std::vector<TiledMatrix::BandShape>;
  const bool crossed = product.epilogue == Epilogue::Kind::kGated;
  const int values = product.rows / 6;
  return TiledMatrix::OfBands(crossed ? Bands{{product.rows, named.format, *named.last}}
                                      : Bands{{product.rows - values, named.format, named.format},
                                              {values, *named.last, *named.last}},
                              product.columns, crossed);
}

// The products of several layers. Most are laid over memory that is full of random bf16 values,
// which are valid codes and scales of their formats. The others are kept in `loaded`.
absl::StatusOr<std::vector<TiledMatrix>> MatricesOf(CudaDevice& device, const NamedFormat& named,
                                                    const Array<Bf16>& memory,
                                                    std::vector<std::unique_ptr<Matrix>>& loaded) {
  std::vector<TiledMatrix> matrices;
  for (size_t used = 0; used < kDistinctBytes;) {
    for (const Product& product : kProducts) {
      if (named.quantize != nullptr) {
        ASSIGN_OR_RETURN(loaded.emplace_back(),
                         device.Load({.shape = {product.rows, product.columns},
                                      .random = {{used, 0.01f}},
                                      .quantize = QuantizeOf(named.quantize)}));
        matrices.push_back(CudaMatrix::TilesOf(*loaded.back()));
      } else {
        TiledMatrix& matrix = matrices.emplace_back(LayOut(named, product));
        matrix.data = reinterpret_cast<const std::byte*>(memory.data()) + used;
        for (int i = 0; i < 16; ++i) matrix.table[i] = ToBf16(std::sin(static_cast<float>(i)));
      }
      used += matrices.back().bytes();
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
  for (const NamedFormat& format : kFormats) {
    std::printf("\n| %s |", format.name);
    std::vector<std::unique_ptr<Matrix>> loaded;
    ASSIGN_OR_RETURN(const auto matrices, MatricesOf(device, format, weights, loaded));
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
