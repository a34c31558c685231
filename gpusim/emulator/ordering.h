// Which accesses to shared memory are known to come before which, kept as vector clocks.
//
// An agent is a warp, or a queue of asynchronous work. Each stamps its accesses with its own time.
// A barrier or a wait tells a warp how far other agents have got. Two accesses race if neither
// knew of the other, whatever order they happened to run in.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <deque>
#include <string>

namespace gpusim {

using Agent = uint32_t;

// The first agent of each kind. There are 32 warps at most, in 8 warp groups.
inline constexpr Agent WARPS = 0, CP_ASYNC_QUEUES = 32, TMA_STORE_QUEUES = 64, WGMMA_QUEUES = 96,
                       TMA_LOADS_BY_MBARRIER = 104, NUM_AGENTS = 192;

struct Access {
  Agent agent = 0;
  uint32_t time = 0;  // 0 comes before everything
  bool operator==(const Access&) const = default;
};

struct VectorClock {
  std::array<uint32_t, NUM_AGENTS> times{};

  bool covers(Access access) const { return access.time <= times[access.agent]; }
  void learn(Access access) { times[access.agent] = std::max(times[access.agent], access.time); }
};

// What a warp knows to be over.
struct Knowledge {
  VectorClock seen;
  VectorClock fenced;  // the part that a fence.proxy.async has made visible to wgmma and TMA

  void join(const Knowledge& other) {
    combine(other, [](uint32_t a, uint32_t b) { return std::max(a, b); });
  }
  void intersect(const Knowledge& other) {
    combine(other, [](uint32_t a, uint32_t b) { return std::min(a, b); });
  }

 private:
  template <class Choose>
  void combine(const Knowledge& other, Choose choose) {
    for (Agent agent = 0; agent < NUM_AGENTS; ++agent) {
      seen.times[agent] = choose(seen.times[agent], other.seen.times[agent]);
      fenced.times[agent] = choose(fenced.times[agent], other.fenced.times[agent]);
    }
  }
};

// Work that is issued, committed in groups, and waited for. It takes effect at once, but nothing
// is ordered after it until a wait covers it.
struct AsyncQueue {
  Agent agent = 0;
  uint32_t issued = 0;
  std::deque<uint32_t> groups;  // `issued` at each commit that no wait has covered

  Access issue() { return {agent, ++issued}; }
  void commit() { groups.push_back(issued); }
  void wait(size_t may_remain, Knowledge& knowledge) {
    for (; groups.size() > may_remain; groups.pop_front())
      knowledge.seen.learn({agent, groups.front()});
  }
};

}  // namespace gpusim
