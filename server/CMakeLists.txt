add_subdirectory(text)
add_subdirectory(log)
add_subdirectory(net)
add_subdirectory(guard)
add_subdirectory(grammar)
add_subdirectory(hub)
add_subdirectory(scheduler)
add_subdirectory(engine)
add_subdirectory(metrics)
add_subdirectory(jinja)
add_subdirectory(template)
add_subdirectory(parse)
add_subdirectory(generation)
add_subdirectory(http)
add_subdirectory(openai)
add_subdirectory(rpc)

nibble_library(nibble_server
  SOURCES flags.cc server.cc variables.cc
  DEPS nibble_rpc nibble_openai CLI11::CLI11)
target_compile_definitions(nibble_server PUBLIC NIBBLE_VERSION="${PROJECT_VERSION}")
set_source_files_properties(flags.cc PROPERTIES
  # It runs once, and optimizing CLI11 takes longer than compiling the rest of this folder.
  COMPILE_OPTIONS -O0)

# Apart, so that the service's tests need no real back end.
nibble_library(nibble_load_model
  SOURCES check_model.cc find_checkpoints.cc load_model.cc
  DEPS nibble_generation nibble_backend nibble_checkpoint nibble_model nibble_hub)

nibble_library(nibble_run SOURCES run.cc DEPS nibble_server nibble_load_model)
nibble_program(nibble-server SOURCES main.cc DEPS nibble_run)
