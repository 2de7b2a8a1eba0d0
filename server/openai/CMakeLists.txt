nibble_library(nibble_openai
  SOURCES chat_request.cc choice.cc completion_writer.cc errors.cc request.cc response_input.cc
          response_request.cc response_store.cc response_tools.cc response_writer.cc routes.cc
          tokenize.cc
  DEPS nibble_api nibble_base nibble_generation nibble_guard nibble_http nibble_log nibble_parse
       nibble_text)
