#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <string>
#include <thread>

namespace nibble {

// Where the Hugging Face Hub and its cache are, and how patient to be with it.
struct HubSettings {
  // Reads HF_HOME, HF_TOKEN, HF_ENDPOINT, HF_HUB_OFFLINE and the others of docs/hub.md.
  static HubSettings FromEnvironment();

  std::filesystem::path cache;  // Empty when the environment names no home of any kind.
  std::string endpoint = "https://huggingface.co";
  std::string token;
  std::string token_source;  // The variable or the file that held the token, for messages.
  bool offline = false;
  std::string ca_file;  // Empty means the system's certificates.

  // How long a connection may stay silent.
  std::chrono::seconds metadata_timeout{10};
  std::chrono::seconds download_timeout{10};
  // Tries in a row that may fail without progress. The wait between them doubles.
  int attempts = 5;
  std::chrono::milliseconds first_retry_wait{1000};
  std::function<void(std::chrono::milliseconds)> sleep = [](std::chrono::milliseconds time) {
    std::this_thread::sleep_for(time);
  };
};

}  // namespace nibble
