// The state of a running launch: its programs (CTAs), and their warps.
#pragma once

#include <span>

#include "emulator/global_memory.h"
#include "emulator/kernel.h"
#include "emulator/shared_memory.h"

namespace gpusim {

using Dim3 = std::array<uint32_t, 3>;

struct Launch {
  std::shared_ptr<const Kernel> kernel;
  Dim3 grid;
  uint32_t threads, shared_bytes;
  size_t max_resident;  // how many programs the card holds at once
  std::shared_ptr<void> parameters;
  GlobalMemory memory;

  size_t num_programs() const { return size_t(grid[0]) * grid[1] * grid[2]; }
};

// Counts what could end another program's wait: writes to global memory, and programs that finish.
inline uint64_t global_changes = 0;

struct Program;

// Finds a loop that comes back to the same registers while nothing else changes, so never ends.
class SpinDetector {
 public:
  void note_iteration(int pc, std::span<const Register> registers);
  bool is_spinning() const { return has_repeated_ && changes_ == global_changes; }

 private:
  uint64_t changes_ = 0, iterations_ = 0, snapshot_ = 0;
  bool has_repeated_ = false;
};

struct Warp {
  // Lanes that are at the same instruction. There are several while a branch has split the warp.
  struct Strand {
    int pc;
    Mask lanes;
    bool is_blocked = false;
  };

  Program* program;
  uint32_t index;
  std::vector<Register> registers;
  std::vector<uint8_t> local_memory;
  std::vector<Strand> strands;
  int pc;  // of the instruction that is running

  Knowledge knowledge;
  AsyncQueue cp_async, tma_stores, wgmma;
  std::vector<uint32_t> wgmma_writing;  // for each slot, the time of the wgmma that last wrote it
  enum { Running, Arrived, Released } rendezvous;
  SpinDetector spin;

  Register& operator[](Slot slot) { return registers[slot]; }
  const Register& operator[](Slot slot) const { return registers[slot]; }
  void assign(Slot slot, const Register& value, Mask active) {
    if (active == ALL_LANES)
      registers[slot] = value;
    else
      for (int lane = 0; lane < LANES; ++lane)
        if (active >> lane & 1) registers[slot][lane] = value[lane];
  }

  Access now() const { return {index, knowledge.seen.times[index]}; }
  // Passes on what this warp knows. Its later accesses are no part of that.
  void publish(Knowledge& to) {
    to.join(knowledge);
    ++knowledge.seen.times[index];
  }

  void start(Program& owner, uint32_t warp_index, bool is_same_kernel);
  void jump(int target, Mask lanes);
  bool is_finished() const { return strands.empty(); }

  struct Slice {
    bool has_advanced = false, has_yielded = false;
  };
  // Runs until it blocks or yields, or for about `budget` instructions.
  Slice run(int budget);
  std::string describe() const;

 private:
  Flow run_strand(Strand strand, int& budget);
  void check_wgmma_registers(const Instruction& instruction);
};

// bar.sync, or the meeting of four warps at a wgmma.
struct Barrier {
  uint32_t arrived_threads = 0, waiting_warps = 0;
  Knowledge knowledge;
};

struct MBarrier {
  Agent tma_agent;
  uint32_t tma_loads = 0;
  bool is_valid = false, parity = false;
  int64_t expected = 0, pending = 0, pending_bytes = 0;
  Knowledge gathered, completed;  // by the phase that is open, and by the last one

  void update(int64_t arrivals, int64_t bytes);
};

struct Program {
  Launch* launch;
  std::shared_ptr<const Kernel> kernel;
  Dim3 id;
  std::vector<Warp> warps;
  SharedMemory shared;
  std::array<Barrier, 16> barriers;
  std::array<uint32_t, 8> warps_at_wgmma;
  std::map<uint32_t, MBarrier> mbarriers;  // by address

  // A program's buffers are used again for the next one.
  void start(Launch& owner, size_t index);
  bool is_finished() const { return std::ranges::all_of(warps, &Warp::is_finished); }
  MBarrier& mbarrier_at(uint32_t address, Warp& user);
  std::string describe() const;
};

}  // namespace gpusim
