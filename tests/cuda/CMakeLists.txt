set(sources epilogue_test.cc packing_test.cc plan_test.cc)
if(NIBBLE_HAS_CUDA)
  list(APPEND sources every_kernel_test.cc fp8_inputs_test.cc fused_test.cc join_test.cc geometry_test.cc
                      ../kernels/support/kernel_log.cc)
endif()
# This one loops over every element of thousands of tests, so it repays being optimized.
set_source_files_properties(fused_test.cc PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)
nibble_test(cuda_test SOURCES ${sources}
  DEPS nibble_runtime nibble_kernels_test_support nibble_kernels_cuda_host)
