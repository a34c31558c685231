// A kernel in the form that the emulator runs: one closure for each instruction.
#pragma once

#include <array>
#include <functional>
#include <memory>

#include "emulator/ptx.h"

namespace gpusim {

struct Warp;

inline constexpr int LANES = 32;
using Mask = uint32_t;  // a bit for each lane
inline constexpr Mask ALL_LANES = ~Mask(0);

// An index into a warp's registers. Constants and special registers have slots too.
using Slot = uint32_t;
struct alignas(64) Register : std::array<Bits, LANES> {};

// What the warp does after an instruction.
enum class Flow {
  Next,
  Jumped,   // the instruction has moved its lanes elsewhere
  Blocked,  // try the same instruction again later
  Yield,    // go on, but let other programs run first: this one may be waiting for them
};

using Handler = std::function<Flow(Warp&, Mask active)>;

struct Instruction {
  Handler execute;
  std::optional<Slot> guard;
  bool is_guard_negated = false;
  bool needs_whole_warp = false;
  std::vector<Slot> reads, writes;
  const Statement* statement;
};

// The slots that are filled when a warp starts.
enum SpecialSlot : Slot {
  THREAD_INDEX,
  LANE_INDEX,
  WARP_INDEX,
  NUM_THREADS,
  PROGRAM_X,
  PROGRAM_Y,
  PROGRAM_Z,
  GRID_X,
  GRID_Y,
  GRID_Z,
  DISCARDED,
  NUM_SPECIAL_SLOTS
};

struct Kernel {
  // Instructions whose opcode begins with `omitted` are left out, to plant a fault.
  Kernel(Ptx ptx, const std::string& omitted);

  Ptx ptx;
  std::vector<Instruction> instructions;
  std::map<Bits, Slot> constants;
  Slot num_slots = NUM_SPECIAL_SLOTS;
  std::shared_ptr<void> globals;
};

}  // namespace gpusim
