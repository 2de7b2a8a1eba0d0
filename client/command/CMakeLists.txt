nibble_library(nibble_command
  SOURCES bench.cc chat.cc command.cc connection.cc interrupt.cc user_text.cc
  DEPS nibble_base nibble_client CLI11::CLI11 PkgConfig::UTF8PROC)
target_compile_definitions(nibble_command PRIVATE NIBBLE_VERSION="${PROJECT_VERSION}")
# It runs once, and optimizing CLI11 takes longer than compiling the rest of the client.
set_source_files_properties(command.cc PROPERTIES COMPILE_OPTIONS -O0)

nibble_program(nibble SOURCES main.cc DEPS nibble_command)
