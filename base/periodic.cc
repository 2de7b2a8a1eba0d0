#include "base/periodic.h"

#include <condition_variable>
#include <mutex>
#include <utility>

namespace nibble {

Periodic::Periodic(std::chrono::milliseconds pause, std::function<void()> task)
    : thread_([pause, task = std::move(task)](const std::stop_token& stop) {
        std::mutex mutex;
        std::condition_variable_any never;
        std::unique_lock lock(mutex);
        while (!never.wait_for(lock, stop, pause, [&] { return stop.stop_requested(); })) task();
      }) {}

}  // namespace nibble
