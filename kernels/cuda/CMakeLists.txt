# Layouts and launch plans are plain C++, and are tested without a CUDA compiler too.
nibble_library(nibble_kernels_cuda_host SOURCES gemm_plan.cc gemv_plan.cc packing.cc qmm_plan.cc
               DEPS nibble_kernels_spec)

if(NOT NIBBLE_HAS_CUDA)
  nibble_library(nibble_kernels_cuda SOURCES absent.cc DEPS nibble_kernels_spec)
  return()
endif()

nibble_library(nibble_kernels_cuda
  SOURCES gemm_affine.cu gemm_affine4.cu gemm_dense.cu gemm_table.cu gemm_zero_point.cu gemv.cu
          qmm_affine.cu qmm_affine4.cu qmm_dense.cu qmm_table.cu qmm_zero_point.cu
          attention_decode.cu attention_prefill.cu attention_wgmma.cu elementwise.cu low_rank.cu
          recurrence_decode.cu recurrence_prefill.cu reorder.cu repack.cu routing.cu sampling.cu
          tensor_map.cc attention.cc cuda_device.cc experts.cc fused.cc gemm.cc load_weights.cc open.cc
  DEPS nibble_kernels_cuda_host)
target_include_directories(nibble_kernels_cuda SYSTEM PUBLIC
                           ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
# A spill is a warning, and so an error in CI. Without --fmad, a formula rounds alike in every kernel.
target_compile_options(nibble_kernels_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--fmad=false;-Xptxas=--warn-on-spills>")
