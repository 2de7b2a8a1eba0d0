nibble_library(nibble_openai
  SOURCES answer_writer.cc call.cc chat_request.cc choice.cc errors.cc fields.cc json.cc
          json_writer.cc request.cc routes.cc
  DEPS nibble_base nibble_generation nibble_guard nibble_http nibble_log nibble_parse nibble_text
       nlohmann_json::nlohmann_json)
