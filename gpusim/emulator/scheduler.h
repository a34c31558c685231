// Decides which program, and which of its warps, runs next.
#pragma once

#include <random>

#include "emulator/program.h"

namespace gpusim {

struct Schedule {
  // Without it, programs start in order, and each runs until it ends or polls global memory.
  std::optional<std::mt19937_64> random;
  size_t max_resident = SIZE_MAX;  // in each launch, if fewer than the card holds
};

// Each stream's launches run one after another, and the streams run at the same time.
void run_streams(const std::vector<std::vector<Launch*>>& streams, Schedule& schedule);

}  // namespace gpusim
