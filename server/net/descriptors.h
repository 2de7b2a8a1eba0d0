// How the process's file descriptors are shared out, so that connections can take neither those
// that probes need nor those that reloading a key or loading the model needs.
//
// The kernel hands out the lowest free number, so a new descriptor's number is a lower bound on how
// many are open. Each use may have only the numbers below a ceiling of its own. That needs no count
// of the open connections, which gRPC does not report.
//
//   0                          limit - reserve                                    limit
//   |---- gRPC connections ----|                                                  |
//   |---- HTTP connections that generate ---------------|                         |
//   |---- HTTP connections that are idle, or probes -----------------|            |
//   |---- files ------------------------------------------------------------------|
//
// The reserve is a quarter of the limit, and at most 512.
#pragma once

namespace nibble {

enum class DescriptorUse { kGrpcConnection, kHttpCall, kHttpConnection };

// Whether `descriptor` lies below the ceiling for `use`.
bool IsWithinShare(int descriptor, DescriptorUse use);

// Raises the soft limit on open files to the hard one. The usual soft limit, 1,024, is below the
// number of callers that the queue takes.
void RaiseDescriptorLimit();

}  // namespace nibble
