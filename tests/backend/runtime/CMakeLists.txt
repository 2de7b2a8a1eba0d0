nibble_test(runtime_test
  SOURCES blocks_test.cc cache_test.cc
          drafter_load_test.cc drafter_test.cc drafters.cc
          driver.cc host_test.cc load_test.cc model_test.cc models.cc
          non_finite_test.cc queued_device.cc state_test.cc step_test.cc
          early_read_check.cc early_read_test.cc speculation_test.cc step_sizes_test.cc
          tower_choice_test.cc
  DEPS nibble_backend nibble_kernels_test_support nibble_scheduler nlohmann_json::nlohmann_json)
if(NIBBLE_HAS_CUDA)
  set_source_files_properties(drafters.cc PROPERTIES COMPILE_DEFINITIONS NIBBLE_HAS_CUDA)
endif()
