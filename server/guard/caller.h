#pragma once

#include <optional>
#include <string>

namespace nibble {

// Who sent a request, as far as its transport can tell. All of it may be logged.
struct Caller {
  const char* protocol = "none";
  std::string address;
  bool encrypted = false;
  std::optional<std::string> certificate;  // The common name of one that was verified.
  int key_line = 0;                        // Of its key in the file, from 1.
  std::string x_request_id;
  std::string traceparent;
};

}  // namespace nibble
