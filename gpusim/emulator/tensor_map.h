// A TMA descriptor. NVIDIA's 128 bytes are opaque, so their layout here is our own.
#pragma once

#include <cstdint>

namespace gpusim {

// Dimension 0 is the innermost. Codes are those of PTX's tensormap.replace.
struct TensorMap {
  uint64_t global_address;
  uint64_t global_stride[4];  // of dimensions 1 and up, in bytes
  uint32_t global_dim[5], box_dim[5], element_stride[5];
  uint32_t rank;  // less one
  uint32_t elemtype, swizzle_mode, interleave_layout, fill_mode;

  uint32_t element_bytes() const;
  uint32_t swizzle_bytes() const { return swizzle_mode ? 16 << swizzle_mode : 0; }
  // Faults if it breaks one of the rules of cuTensorMapEncodeTiled.
  void check() const;
};
static_assert(sizeof(TensorMap) <= 128);

// Where a byte of shared memory lies, once 16-byte chunks are shuffled within rows of `width`
// bytes.
inline uint32_t swizzle(uint32_t address, uint32_t width) {
  return width ? address ^ (address >> 7 & (width / 16 - 1)) << 4 : address;
}

}  // namespace gpusim
