// The matrix products of the benchmark shapes, with what is fused to them.
#pragma once

#include <vector>

#include "bench/cuda/timing.h"

namespace nibble::cuda {

struct Product {
  const char* name;
  int rows, columns;
  Epilogue::Kind epilogue;
};

// A layer of Llama-3.1-8B.
inline constexpr Product kProducts[] = {{"qkv", 6144, 4096, Epilogue::Kind::kBf16},
                                        {"output", 4096, 4096, Epilogue::Kind::kResidual},
                                        {"gate/up", 28672, 4096, Epilogue::Kind::kGated},
                                        {"down", 4096, 14336, Epilogue::Kind::kResidual}};
// Those of Qwen3-30B-A3B that are not its experts.
inline constexpr Product kMixtureProducts[] = {{"qkv", 5120, 2048, Epilogue::Kind::kBf16},
                                               {"output", 2048, 4096, Epilogue::Kind::kResidual},
                                               {"router", 128, 2048, Epilogue::Kind::kF32}};

// Room for any of those. The input is never an output, so it stays random.
struct LayerBuffers {
  static absl::StatusOr<LayerBuffers> For(CudaDevice& device, size_t tokens) {
    constexpr size_t kWidest = 14336, kHidden = 4096;
    LayerBuffers buffers;
    for (Array<Bf16>* array : {&buffers.x, &buffers.y, &buffers.scaled, &buffers.rounded}) {
      ASSIGN_OR_RETURN(*array, RandomActivations(device, tokens * kWidest));
    }
    const std::vector<float> ones(kHidden + tokens * kHidden / kColumnsPerSquare, 1);
    ASSIGN_OR_RETURN(buffers.weight, device.CopyOf<float>(ones));
    ASSIGN_OR_RETURN(buffers.squares, device.CopyOf<float>(ones));
    return buffers;
  }

  Gemm GemmOf(const Product& product, const TiledMatrix& matrix, int tokens) const {
    Gemm gemm = Gemm::Of(matrix, x.data(), tokens, EpilogueOf(product));
    if (product.epilogue != Epilogue::Kind::kResidual) gemm.norm = {squares.data(), 1e-5f};
    return gemm;
  }

  Epilogue EpilogueOf(const Product& product) const {
    switch (product.epilogue) {
      case Epilogue::Kind::kResidual:
        return Epilogue::Residual(y.data(), {weight.data(), scaled.data(), squares.data()});
      case Epilogue::Kind::kGated:
        return Epilogue::Gated(y.data(), Activation::kSilu);
      case Epilogue::Kind::kF32:
        return Epilogue::Store(reinterpret_cast<float*>(y.data()));
      case Epilogue::Kind::kBf16:
      case Epilogue::Kind::kQkv:  // These buffers have no cache, so no product here asks for it.
        break;
    }
    return Epilogue::Store(y.data());
  }

  Array<Bf16> x, y, scaled, rounded;
  Array<float> weight, squares;
};

}  // namespace nibble::cuda
