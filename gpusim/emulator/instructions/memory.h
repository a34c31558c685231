// What loads, stores, atomics and copies have in common.
#pragma once

#include <cstring>

#include "emulator/decoder.h"

namespace gpusim {

// Memory is sequentially consistent here, and has no caches.
inline void ignore_scope(Decoder& decoder) { decoder.ignore({"cta", "cluster", "gpu", "sys"}); }

inline void ignore_cache_hints(Decoder& decoder) {
  decoder.ignore({"ca", "cg", "cs", "cv", "lu", "nc", "wb", "wt"});
  while (!decoder.take_with_prefix("L1::").empty() || !decoder.take_with_prefix("L2::").empty()) {
  }
}

// With a size known at compile time, so that each is a single move.
inline Bits load_bits(const uint8_t* data, int bytes) {
  auto load = [&]<class T>(T value) {
    return std::memcpy(&value, data, sizeof value), Bits(value);
  };
  return bytes == 4   ? load(uint32_t())
         : bytes == 2 ? load(uint16_t())
         : bytes == 8 ? load(uint64_t())
                      : load(uint8_t());
}

inline void store_bits(uint8_t* data, Bits bits, int bytes) {
  auto store = [&]<class T>(T value) { std::memcpy(data, &value, sizeof value); };
  bytes == 4   ? store(uint32_t(bits))
  : bytes == 2 ? store(uint16_t(bits))
  : bytes == 8 ? store(bits)
               : store(uint8_t(bits));
}

}  // namespace gpusim
