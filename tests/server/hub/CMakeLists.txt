nibble_test(hub_test
  SOURCES download_test.cc gguf_test.cc load_model_test.cc mock_hub.cc resolve_test.cc
          settings_test.cc
  DEPS nibble_load_model)
