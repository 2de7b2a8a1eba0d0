nibble_library(nibble_template
  SOURCES chat_template.cc renderer.cc repairs.cc tool_text.cc variables.cc
  DEPS nibble_base nibble_checkpoint nibble_jinja nibble_log nibble_parse nibble_text)
