nibble_library(nibble_command
  SOURCES bench.cc command.cc
  DEPS nibble_client CLI11::CLI11 PkgConfig::UTF8PROC)
target_compile_definitions(nibble_command PRIVATE NIBBLE_VERSION="${PROJECT_VERSION}")

nibble_program(nibble SOURCES main.cc DEPS nibble_command)
