#include "emulator/global_memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>

#include "emulator/fault.h"

namespace gpusim {
namespace {

constexpr size_t ALIGNMENT = 512;
constexpr size_t GAP = 4096;  // after each allocation, so that an overrun doesn't land in the next
// Larger allocations, such as a KV cache that fills the card, take memory only where written.
constexpr size_t MOST_POISONED = 16 << 20;

struct Registry {
  std::mutex mutex;
  std::map<uintptr_t, Extent> extents;
  MemoryUse use;
};

// Never destroyed, since tensors are still freed while the process exits.
Registry& registry = *new Registry;

std::shared_ptr<void> record(std::shared_ptr<void> memory, size_t bytes, Space space) {
  auto begin = reinterpret_cast<uintptr_t>(memory.get());
  size_t counted = space == Space::Device ? bytes : 0;
  std::lock_guard lock(registry.mutex);
  registry.extents[begin] = {begin, bytes, space};
  registry.use.peak = std::max(registry.use.peak, registry.use.current += counted);
  auto forget = [memory, begin, counted](void*) {
    std::lock_guard lock(registry.mutex);
    registry.extents.erase(begin);
    registry.use.current -= counted;
  };
  return {memory.get(), forget};
}

}  // namespace

std::shared_ptr<void> allocate(size_t bytes, Space space) {
  size_t padded = (bytes + GAP) / ALIGNMENT * ALIGNMENT;
  if (bytes <= MOST_POISONED) {
    void* data = std::aligned_alloc(ALIGNMENT, padded);
    if (!data) return nullptr;
    std::memset(data, 0xff, bytes);  // NaN in every float type
    return record({data, std::free}, bytes, space);
  }
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* data = mmap(nullptr, padded, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (data == MAP_FAILED) return nullptr;
  return record({data, [padded](void* data) { munmap(data, padded); }}, bytes, space);
}

std::shared_ptr<void> expose(void* data, size_t bytes, Space space) {
  return record({data, [](void*) {}}, bytes, space);
}

Extent extent_below(uintptr_t address) {
  std::lock_guard lock(registry.mutex);
  auto above = registry.extents.upper_bound(address);
  return above == registry.extents.begin() ? Extent() : std::prev(above)->second;
}

MemoryUse device_memory_use(bool resets_peak) {
  std::lock_guard lock(registry.mutex);
  if (resets_peak) registry.use.peak = registry.use.current;
  return registry.use;
}

void GlobalMemory::search(uintptr_t address, size_t bytes, bool is_aligned) {
  if (!is_aligned) fail("misaligned global memory access of ", bytes, " bytes");
  for (Traffic& known : traffic_) {
    latest_ = &known;
    if (known.extent.holds(address, bytes)) return;
  }
  Extent extent = extent_below(address);
  if (extent.holds(address, bytes)) {
    latest_ = &traffic_.emplace_back(extent);
  } else if (extent.bytes && address - extent.begin < extent.bytes + GAP) {
    fail("global memory access out of bounds: ", bytes, " bytes at ", address - extent.begin,
         ", in an allocation of ", extent.bytes);
  } else {
    fail("global memory access out of bounds: no allocation holds ", (void*)address);
  }
}

bool GlobalMemory::has_touched_a_peer() const {
  return std::ranges::any_of(traffic_, [](auto& each) { return each.extent.space == Space::Peer; });
}

}  // namespace gpusim
