# Layouts and launch plans are plain C++, and are tested without a CUDA compiler too.
nibble_library(nibble_kernels_cuda_host
  SOURCES matmul/epilogue.cc
          matmul/gemv/plan.cc
          matmul/plan.cc
          matmul/sm80/plan.cc
          matmul/sm90/plan.cc
          weights/packing.cc
          weights/tiles.cc
  DEPS nibble_base nibble_kernels_spec)

if(NOT NIBBLE_HAS_CUDA)
  nibble_library(nibble_kernels_cuda SOURCES device/absent.cc DEPS nibble_base nibble_kernels_spec)
  return()
endif()

# Each matrix kernel is compiled in several translation units, which share out the weight formats.
set(shards 4)
set(folders sm90 sm80 gemv)
set(plans WgmmaPlan MmaPlan GemvPlan)
foreach(folder plan IN ZIP_LISTS folders plans)
  foreach(number RANGE 1 ${shards})
    math(EXPR shard "${number} - 1")
    configure_file(matmul/shard.cu.in ${folder}_shard${shard}.cu @ONLY)
    list(APPEND shard_sources ${CMAKE_CURRENT_BINARY_DIR}/${folder}_shard${shard}.cu)
  endforeach()
endforeach()

nibble_library(nibble_kernels_cuda
  SOURCES arch/probe.cu
          attention/attention.cc
          attention/decode.cu
          attention/head_preparation.cu
          attention/prefill_sm80.cu
          attention/prefill_sm90.cu
          deltanet/decode.cu
          deltanet/prefill.cu
          deltanet/verify.cu
          device/cuda_device.cc
          device/fence_and_graph.cc
          device/load_weights.cc
          device/open.cc
          device/operations.cc
          drafting/drafting.cu
          elementwise/elementwise.cu
          fused/attention.cc
          fused/join.cu
          fused/mixture.cc
          fused/projection.cc
          fused/residual.cc
          lora/low_rank.cu
          matmul/copy_input.cu
          matmul/gemm.cc
          matmul/norm_kernels.cu
          matmul/round_input.cu
          matmul/sm90/fp8_inputs.cu
          matmul/sm90/launch.cc
          moe/combine.cu
          moe/experts.cc
          moe/few_tokens.cc
          moe/routing.cu
          sampling/sample.cu
          sampling/score.cu
          speculation/speculation.cu
          vision/vision.cu
          weights/repack.cu
          ${shard_sources}
  DEPS nibble_base nibble_kernels_cuda_host nibble_kernels_spec)
target_include_directories(nibble_kernels_cuda SYSTEM PUBLIC
                           ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
# A spill is a warning, and so an error in CI. Without --fmad, a formula rounds alike in every kernel.
target_compile_options(nibble_kernels_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--fmad=false;-Xptxas=--warn-on-spills>")
