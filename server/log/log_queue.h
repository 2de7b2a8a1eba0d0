// The queue between the threads that log and the one thread that writes to standard error. Logging
// never waits for the log's reader: when the queue is full, its oldest line is dropped and counted.
#pragma once

#include <cstdint>

namespace nibble {

// Starts the writing thread, and routes spdlog's default logger through the queue. Call it once.
void StartLogQueue();

// Waits up to a second for the queued lines to be written, and returns whether they were.
bool FlushLog();

// The lines that were lost so far, to a full queue or to a failed write.
int64_t DroppedLogLines();

}  // namespace nibble
