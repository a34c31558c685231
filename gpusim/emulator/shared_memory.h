// One program's shared memory, which checks each access for bounds and races.
#pragma once

#include <vector>

#include "emulator/ordering.h"

namespace gpusim {

class SharedMemory {
 public:
  static constexpr uint32_t BASE = 1024;  // as on a card, which keeps the first KiB for itself

  void reset(size_t bytes);

  // An access is of 1 to 16 bytes, and aligned to its size.
  const uint8_t* read(uint32_t address, uint32_t bytes, Access access, const Knowledge& knowledge);
  void write(uint32_t address, const void* data, uint32_t bytes, Access access,
             const Knowledge& knowledge);
  // The bytes for an atomic to change. It races with reads and writes, but not with other atomics.
  uint8_t* update(uint32_t address, uint32_t bytes, Access access, const Knowledge& knowledge);

 private:
  static constexpr uint32_t LINE_BYTES = 16;

  struct History {
    Access write;
    uint32_t rewriters = 0;              // a bit for each warp that raced `write` with its value
    std::vector<Access> reads, atomics;  // since `write`; an agent's latest only
  };

  // Its cells are as wide as its narrowest access, so that wide accesses are checked once.
  struct Line {
    uint32_t generation = 0, cell_bytes = LINE_BYTES;
    std::vector<History> cells;
  };

  Line& line_for(uint32_t address, uint32_t bytes);

  std::vector<uint8_t> data_;
  std::vector<Line> lines_;
  uint32_t generation_ = 0;  // a line from an earlier program is cleared when it is next used
};

}  // namespace gpusim
