nibble_library(nibble_server
  SOURCES flag_hints.cc flags.cc server.cc variables.cc
  DEPS nibble_anthropic nibble_api nibble_base nibble_generation nibble_guard nibble_http
       nibble_json nibble_log nibble_metrics nibble_net nibble_openai nibble_page nibble_parse
       nibble_rpc nibble_seam nibble_text CLI11::CLI11 spdlog::spdlog)
target_compile_definitions(nibble_server PUBLIC NIBBLE_VERSION="${PROJECT_VERSION}")

# Apart, so that the service's tests need no real back end.
nibble_library(nibble_load_model
  SOURCES check_model.cc find_checkpoints.cc load_model.cc model_reader.cc
  DEPS nibble_backend nibble_base nibble_checkpoint nibble_generation nibble_hub nibble_log
       nibble_model nibble_text spdlog::spdlog)

nibble_library(nibble_run
  SOURCES run.cc
  DEPS nibble_base nibble_generation nibble_hub nibble_load_model nibble_log nibble_server
       spdlog::spdlog)
nibble_program(nibble-server SOURCES main.cc DEPS nibble_run)
