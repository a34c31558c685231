// Moves, logic, shifts and bit fields.
#include "emulator/decoder.h"

namespace gpusim {
namespace {

// `mov.b64 a, {b, c}` packs, and `mov.b64 {a, b}, c` unpacks.
Handler decode_mov(Decoder& decoder) {
  Type type = decoder.take_type();
  std::vector<Slot> sources = decoder.sources(1, type), targets = decoder.targets(0);
  int part_bits = type.bits / std::max(sources.size(), targets.size());
  if (sources.size() > 1 && targets.size() > 1) fail("it moves a vector to a vector");
  if (part_bits == type.bits) return lanewise([](Bits a) { return a; }, targets[0], sources[0]);
  return [=](Warp& warp, Mask active) {
    Register whole{}, part;
    Bits mask = low_mask(type.bits / sources.size());
    for (size_t index = 0; index < sources.size(); ++index)
      for (int lane = 0; lane < LANES; ++lane)
        whole[lane] |= (warp[sources[index]][lane] & mask) << index * part_bits;
    for (size_t index = 0; index < targets.size(); ++index) {
      for (int lane = 0; lane < LANES; ++lane) part[lane] = whole[lane] >> index * part_bits;
      warp.assign(targets[index], part, active);
    }
    return Flow::Next;
  };
}

template <auto function>
Handler decode_logic(Decoder& decoder) {
  return elementwise(decoder, decoder.take_type(), function);
}

Handler decode_lop3(Decoder& decoder) {
  decoder.require({"b32"});
  auto function = [table = decoder.literal(4)](Bits a, Bits b, Bits c) {
    Bits result = 0;
    for (int row = 0; row < 8; ++row)
      result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c) & -(table >> row & 1);
    return result;
  };
  return lanewise(function, decoder.target(0), decoder.source(1), decoder.source(2),
                  decoder.source(3));
}

Handler decode_shl(Decoder& decoder) {
  return elementwise(decoder, decoder.take_type(), [](Bits a, Bits count) {
    return uint32_t(count) < 64 ? a << (count & 63) : 0;
  });
}

Handler decode_shr(Decoder& decoder) {
  Type type = decoder.take_type();
  if (type.kind == Kind::Signed)
    return elementwise(decoder, type, [=](Bits a, Bits count) {
      return int64_t(extend(a, type)) >> std::min<uint32_t>(count, 63);
    });
  return elementwise(decoder, type, [mask = low_mask(type.bits)](Bits a, Bits count) {
    return uint32_t(count) < 64 ? (a & mask) >> (count & 63) : 0;
  });
}

Handler decode_funnel_shift(Decoder& decoder) {
  bool is_left = decoder.take_one_of({"l", "r"}) == "l";
  bool wraps = decoder.take_one_of({"wrap", "clamp"}) == "wrap";
  return elementwise<uint32_t>(decoder, decoder.take_type(), [=](Bits low, Bits high, Bits count) {
    count = wraps ? count % 32 : std::min<Bits>(count, 32);
    return (high << 32 | low) >> (is_left ? 32 - count : count);
  });
}

Handler decode_bfe(Decoder& decoder) {
  Type type = decoder.take_type();
  return elementwise(decoder, type, [=](Bits a, Bits position, Bits length) -> Bits {
    int start = uint8_t(position), bits = std::min<int>(uint8_t(length), type.bits - start);
    if (bits > 0) return extend(a >> start, {type.kind, bits});
    return type.kind == Kind::Signed && uint8_t(length) ? -(a >> (type.bits - 1) & 1) : 0;
  });
}

Handler decode_bfi(Decoder& decoder) {
  decoder.take_type();
  auto function = [](Bits field, Bits base, Bits position, Bits length) {
    if (uint8_t(position) >= 64) return base;
    Bits mask = low_mask(uint8_t(length)) << uint8_t(position);
    return (base & ~mask) | (field << uint8_t(position) & mask);
  };
  return lanewise(function, decoder.target(0), decoder.source(1), decoder.source(2),
                  decoder.source(3), decoder.source(4));
}

Handler decode_prmt(Decoder& decoder) {
  return elementwise<uint32_t>(
      decoder, decoder.take_type(), [](Bits low, Bits high, Bits selectors) {
        Bits result = 0;
#pragma GCC unroll 4
        for (int byte = 0; byte < 4; ++byte) {
          Bits selector = selectors >> 4 * byte,
               chosen = (high << 32 | low) >> 8 * (selector & 7) & 255;
          result |= (selector & 8 ? -(chosen >> 7) & 255 : chosen) << 8 * byte;
        }
        return result;
      });
}

Handler decode_count(Decoder& decoder) {
  Type type = decoder.take_type();
  bool counts_ones = decoder.name() == "popc";
  return elementwise(decoder, type, [=](Bits a) {
    a &= low_mask(type.bits);
    return counts_ones ? std::popcount(a) : type.bits - int(std::bit_width(a));
  });
}

// Sums the products of four pairs of bytes.
Handler decode_dp4a(Decoder& decoder) {
  Type left{decoder.take_type().kind, 8}, right{decoder.take_type().kind, 8};
  return elementwise(decoder, B32, [=](Bits a, Bits b, Bits sum) {
    for (int shift = 0; shift < 32; shift += 8)
      sum += extend(a >> shift, left) * extend(b >> shift, right);
    return sum;
  });
}

}  // namespace

InstructionSet bit_instructions() {
  return {{"mov", decode_mov},
          {"and", decode_logic<[](Bits a, Bits b) { return a & b; }>},
          {"or", decode_logic<[](Bits a, Bits b) { return a | b; }>},
          {"xor", decode_logic<[](Bits a, Bits b) { return a ^ b; }>},
          {"not", decode_logic<[](Bits a) { return ~a; }>},
          {"lop3", decode_lop3},
          {"shl", decode_shl},
          {"shr", decode_shr},
          {"shf", decode_funnel_shift},
          {"bfe", decode_bfe},
          {"bfi", decode_bfi},
          {"prmt", decode_prmt},
          {"popc", decode_count},
          {"clz", decode_count},
          {"dp4a", decode_dp4a}};
}

}  // namespace gpusim
