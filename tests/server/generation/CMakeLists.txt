nibble_test(generation_test
  SOURCES adapter_places_test.cc churn_test.cc text_stage_test.cc
  DEPS nibble_generation nibble_fake_backend)
