// Device memory, which is host memory with a record of every allocation.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

namespace gpusim {

enum class Space { Device, PinnedHost, Peer };  // other processes can write a peer's memory

struct Extent {
  uintptr_t begin = 0;
  size_t bytes = 0;
  Space space = Space::Device;

  bool holds(uintptr_t address, size_t size) const {
    return address - begin < bytes && address - begin + size <= bytes;
  }
};

// The memory lives as long as its pointer. Null if the host has none left.
std::shared_ptr<void> allocate(size_t bytes, Space space);
// Lets kernels use memory that the caller owns, until the result is dropped.
std::shared_ptr<void> expose(void* data, size_t bytes, Space space);
// The allocation that starts nearest below `address`, which may lie past its end.
Extent extent_below(uintptr_t address);

struct MemoryUse {
  size_t current = 0, peak = 0;
};
MemoryUse device_memory_use(bool resets_peak = false);

// One launch's accesses, which it checks and counts.
class GlobalMemory {
 public:
  struct Traffic {
    Extent extent;
    size_t loaded = 0, stored = 0;
  };

  // The address must be a multiple of `alignment`, or else of `bytes`.
  const uint8_t* read(uintptr_t address, size_t bytes, size_t alignment = 0) {
    locate(address, bytes, alignment).loaded += bytes;
    return reinterpret_cast<const uint8_t*>(address);
  }
  uint8_t* write(uintptr_t address, size_t bytes, size_t alignment = 0) {
    locate(address, bytes, alignment).stored += bytes;
    return reinterpret_cast<uint8_t*>(address);
  }

  bool has_touched_a_peer() const;
  const std::vector<Traffic>& traffic() const { return traffic_; }

 private:
  Traffic& locate(uintptr_t address, size_t bytes, size_t alignment) {
    bool is_aligned = !(address & ((alignment ? alignment : bytes) - 1));
    if (!is_aligned || !latest_ || !latest_->extent.holds(address, bytes))
      search(address, bytes, is_aligned);
    return *latest_;
  }
  void search(uintptr_t address, size_t bytes, bool is_aligned);

  std::vector<Traffic> traffic_;
  Traffic* latest_ = nullptr;
};

}  // namespace gpusim
