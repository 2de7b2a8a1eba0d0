#include "tests/kernels/support/buffer.h"

#include "tests/kernels/support/devices.h"

namespace nibble::test {
namespace {

constexpr size_t kGuardBytes = 4096;

// 0xffa5 is a signalling NaN in bf16, so no arithmetic writes it back unchanged.
std::byte PoisonAt(size_t offset) { return offset % 2 ? std::byte{0xff} : std::byte{0xa5}; }

}  // namespace

bool IsPoison(std::span<const std::byte> bytes) {
  for (size_t i = 0; i < bytes.size(); ++i) {
    if (bytes[i] != PoisonAt(i)) return false;
  }
  return true;
}

GuardedBytes::GuardedBytes(Device& device, size_t bytes, size_t offset_bytes)
    : device_(&device),
      offset_(kGuardBytes + offset_bytes),
      size_(bytes),
      memory_(Must(device.Allocate<std::byte>(offset_ + bytes + kGuardBytes))) {
  std::vector<std::byte> poison(memory_.size());
  for (size_t i = 0; i < kGuardBytes; ++i) poison[i] = PoisonAt(i);
  for (size_t done = kGuardBytes; done < poison.size(); done *= 2) {
    std::copy_n(poison.data(), std::min(done, poison.size() - done), &poison[done]);
  }
  Must(device.Upload(poison, memory_.span()));
}

std::span<std::byte> GuardedBytes::span() const { return memory_.span().subspan(offset_, size_); }

void GuardedBytes::Write(std::span<const std::byte> bytes) const {
  if (size_ > 0) Must(device_->Upload(bytes, span()));
}

void GuardedBytes::Read(std::span<std::byte> bytes) const {
  std::vector<std::byte> all(memory_.size());
  Must(device_->Download(memory_.span(), all));
  std::copy_n(&all[offset_], size_, bytes.begin());
  for (size_t i = 0; i < all.size(); ++i) {
    if (i == offset_) i += size_;
    ASSERT_TRUE(all[i] == PoisonAt(i)) << "byte " << static_cast<ptrdiff_t>(i - offset_)
                                       << " of a buffer of " << size_ << " bytes was written";
  }
}

}  // namespace nibble::test
