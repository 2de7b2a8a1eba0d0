// The NIBBLE_ environment variables that do not simply stand for a flag.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "base/status.h"
#include "server/app/server.h"

namespace nibble {

// Reads NIBBLE_API_KEY into `options`, whose flags have been parsed, and returns a warning for each
// variable that has no effect. A warning never holds a value, since that may be a key.
// `flag_variables` are the names that stand for flags.
//
// An empty variable counts as unset. But `NIBBLE_API_KEY=$TYPO` must not leave a server open to the
// network, so an empty variable for a key or for TLS is an error if a port is beyond loopback.
absl::StatusOr<std::vector<std::string>> ReadVariables(const std::set<std::string>& flag_variables,
                                                       ServerOptions& options);

}  // namespace nibble
