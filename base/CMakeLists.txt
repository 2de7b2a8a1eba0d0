nibble_library(nibble_base
  SOURCES check.cc host_limits.cc nearest_name.cc periodic.cc progress_bar.cc task_pool.cc
          thread_pool.cc
  DEPS absl::function_ref absl::status absl::statusor absl::strings absl::str_format absl::time
       Threads::Threads)

nibble_library(nibble_json
  SOURCES json_file.cc
  DEPS nibble_base nlohmann_json::nlohmann_json)
