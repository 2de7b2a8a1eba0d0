# Layouts and launch plans are plain C++, and are tested without a CUDA compiler too.
nibble_library(nibble_kernels_cuda_host
  SOURCES matmul/gemm_plan.cc
          matmul/gemv/gemv_plan.cc
          matmul/sm90/qmm_plan.cc
          weights/packing.cc
  DEPS nibble_kernels_spec)

if(NOT NIBBLE_HAS_CUDA)
  nibble_library(nibble_kernels_cuda
  SOURCES device/absent.cc
  DEPS nibble_kernels_spec)
  return()
endif()

nibble_library(nibble_kernels_cuda
  SOURCES arch/probe.cu
          attention/attention.cc
          attention/decode.cu
          attention/head_preparation.cu
          attention/prefill_sm80.cu
          attention/prefill_sm90.cu
          deltanet/decode.cu
          deltanet/prefill.cu
          device/cuda_device.cc
          device/load_weights.cc
          device/open.cc
          elementwise/elementwise.cu
          fused/fused.cc
          lora/low_rank.cu
          matmul/gemm.cc
          matmul/gemv/gemv.cu
          matmul/reorder.cu
          matmul/sm80/gemm_affine.cu
          matmul/sm80/gemm_affine4.cu
          matmul/sm80/gemm_dense.cu
          matmul/sm80/gemm_table.cu
          matmul/sm80/gemm_zero_point.cu
          matmul/sm90/qmm_affine.cu
          matmul/sm90/qmm_affine4.cu
          matmul/sm90/qmm_dense.cu
          matmul/sm90/qmm_table.cu
          matmul/sm90/qmm_zero_point.cu
          matmul/sm90/tensor_map.cc
          moe/experts.cc
          moe/routing.cu
          sampling/sample.cu
          sampling/score.cu
          weights/repack.cu
  DEPS nibble_kernels_cuda_host)
target_include_directories(nibble_kernels_cuda SYSTEM PUBLIC
                           ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
# A spill is a warning, and so an error in CI. Without --fmad, a formula rounds alike in every kernel.
target_compile_options(nibble_kernels_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--fmad=false;-Xptxas=--warn-on-spills>")
