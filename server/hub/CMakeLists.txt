nibble_library(nibble_hub
  SOURCES cache.cc files.cc headers.cc http_client.cc hub_client.cc names.cc partial_blob.cc
          progress.cc resolve.cc settings.cc
  DEPS nibble_checkpoint nibble_json absl::function_ref CURL::libcurl OpenSSL::Crypto
       spdlog::spdlog)
