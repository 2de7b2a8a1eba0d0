nibble_test_library(nibble_kernels_test_support
  SOURCES support/attention_step.cc support/buffer.cc support/compare.cc support/devices.cc
          support/experts.cc support/random.cc
  DEPS nibble_kernels_cpu nibble_kernels_cuda nibble_kernels_reference)
# These loop over every element of every test, so they repay being optimized.
set_source_files_properties(
  support/attention_step.cc support/buffer.cc support/compare.cc support/experts.cc
  support/random.cc
  PROPERTIES COMPILE_OPTIONS -O2)

nibble_test(kernels_test
  SOURCES spec_test.cc device_test.cc elementwise_test.cc linear_test.cc attention_test.cc
          sampling_test.cc score_test.cc
          routing_test.cc experts_test.cc adapters_test.cc recurrence_test.cc
          cpu_test.cc drafting_test.cc sm_sharing_test.cc speculation_test.cc vision_test.cc
  DEPS nibble_kernels_test_support)
if(NIBBLE_HAS_CUDA)
  target_sources(kernels_test PRIVATE support/kernel_log.cc)
endif()
