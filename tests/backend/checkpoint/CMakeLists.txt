nibble_test(checkpoint_test
  SOURCES config_test.cc files_test.cc weights_test.cc
  DEPS nibble_checkpoint)
