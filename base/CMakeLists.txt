nibble_library(nibble_base
  SOURCES check.cc
  DEPS absl::status absl::statusor absl::strings absl::str_format absl::time Threads::Threads)
