#include "backend/checkpoint/sigbus_guard.h"

#include <signal.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdint>
#include <mutex>

namespace nibble {

// A signal handler cannot take a lock, so the slots form a list that only grows, and are reused.
struct SigbusGuard::Slot {
  std::atomic<std::byte*> start = nullptr;  // Null while the slot is free.
  std::atomic<size_t> size = 0;
  std::atomic<bool> faulted = false;
  Slot* next = nullptr;
};

namespace {

std::atomic<SigbusGuard::Slot*> slots = nullptr;
struct sigaction previous_action;

bool ReplaceWithZeros(const void* address) {
  for (SigbusGuard::Slot* slot = slots; slot != nullptr; slot = slot->next) {
    std::byte* const start = slot->start;
    const size_t size = slot->size;
    const size_t offset = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(start);
    if (start == nullptr || offset >= size || slot->start != start) continue;
    slot->faulted = true;
    // On Linux mmap is a plain system call, and so is safe in a handler.
    return mmap(start, size, PROT_READ, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1,
                0) != MAP_FAILED;
  }
  return false;
}

void OnSigbus(int /*signal*/, siginfo_t* info, void* /*context*/) {
  if (info->si_code == BUS_ADRERR && ReplaceWithZeros(info->si_addr)) return;
  sigaction(SIGBUS, &previous_action, nullptr);
  raise(SIGBUS);
}

}  // namespace

SigbusGuard::SigbusGuard(std::span<std::byte> mapping) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (slots == nullptr) {
    struct sigaction action {};
    action.sa_sigaction = OnSigbus;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &action, &previous_action);
  }
  slot_ = slots;
  while (slot_ != nullptr && slot_->start != nullptr) slot_ = slot_->next;
  if (slot_ == nullptr) slots = slot_ = new Slot{.next = slots};
  slot_->faulted = false;
  slot_->size = mapping.size();
  slot_->start = mapping.data();
}

SigbusGuard::~SigbusGuard() { slot_->start = nullptr; }

bool SigbusGuard::faulted() const { return slot_->faulted; }

}  // namespace nibble
