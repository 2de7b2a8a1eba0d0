nibble_library(nibble_command
  SOURCES batch.cc batch_files.cc bench.cc chat.cc command.cc connection.cc flags.cc http_posts.cc
          interrupt.cc line_editor.cc user_text.cc
  DEPS nibble_base nibble_client CLI11::CLI11 CURL::libcurl nlohmann_json::nlohmann_json
       OpenSSL::Crypto PkgConfig::LIBEDIT PkgConfig::UTF8PROC)
target_compile_definitions(nibble_command PRIVATE NIBBLE_VERSION="${PROJECT_VERSION}")

nibble_program(nibble SOURCES main.cc DEPS nibble_command)
