nibble_test(checkpoint_test
  SOURCES banks_test.cc config_test.cc families_test.cc files_test.cc weights_test.cc
  DEPS nibble_checkpoint)
