#include "client/command/interrupt.h"

#include <semaphore.h>

namespace nibble {
namespace {

// A signal's handler may post a semaphore, and do little else.
sem_t wakeups;

}  // namespace

Interrupt::Interrupt() {
  sem_init(&wakeups, 0, 0);
  watcher_ = std::jthread([this] {
    while (sem_wait(&wakeups) != 0) continue;
    source_.request_stop();
  });
  struct sigaction action {};
  action.sa_handler = [](int) { sem_post(&wakeups); };
  action.sa_flags = SA_RESTART;
  sigaction(SIGINT, &action, &previous_);
}

Interrupt::~Interrupt() {
  sigaction(SIGINT, &previous_, nullptr);
  sem_post(&wakeups);
}

}  // namespace nibble
