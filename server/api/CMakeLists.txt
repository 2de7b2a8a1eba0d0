nibble_library(nibble_api
  SOURCES call.cc errors.cc fields.cc image_fields.cc json.cc json_writer.cc settings.cc
          text_call.cc transcript.cc
  DEPS nibble_base nibble_generation nibble_guard nibble_http nibble_json nibble_log nibble_parse
       nlohmann_json::nlohmann_json)
