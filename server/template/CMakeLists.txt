nibble_library(nibble_template
  SOURCES chat_template.cc template_files.cc variables.cc
  DEPS nibble_jinja nibble_log nibble_text)
