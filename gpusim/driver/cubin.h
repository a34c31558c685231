#pragma once

#include <string>

namespace gpusim {

// What the driver needs from a compiled module.
struct Cubin {
  std::string ptx;  // which ptxas embeds when it is asked for line numbers, as Triton does
  int registers = 0, stack_bytes = 0;

  explicit Cubin(const void* image);
};

}  // namespace gpusim
