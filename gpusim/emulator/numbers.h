// PTX's types, and how their values sit in a 64-bit register.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <type_traits>

#include "emulator/fault.h"

namespace gpusim {

using Bits = uint64_t;

// Reads ignore the bits above their type, so a register needs no width of its own.
template <class T>
T as(Bits bits) {
  if constexpr (std::is_same_v<T, float>)
    return std::bit_cast<float>(uint32_t(bits));
  else if constexpr (std::is_same_v<T, double>)
    return std::bit_cast<double>(bits);
  else
    return T(bits);
}

template <class T>
Bits bits_of(T value) {
  if constexpr (std::is_same_v<T, float>)
    return std::bit_cast<uint32_t>(value);
  else if constexpr (std::is_same_v<T, double>)
    return std::bit_cast<uint64_t>(value);
  else
    return Bits(value);
}

inline Bits low_mask(int bits) { return bits >= 64 ? ~Bits(0) : (Bits(1) << bits) - 1; }

// A float narrower than fp32. Without infinities, as in e4m3, only the last code is NaN.
template <int EXPONENT, int MANTISSA, bool HAS_INFINITY = true>
struct NarrowFloat {
  static constexpr int WIDTH = 1 + EXPONENT + MANTISSA;
  static constexpr int BIAS = (1 << (EXPONENT - 1)) - 1;
  static constexpr int DROPPED = 23 - MANTISSA;
  static constexpr uint32_t SIGN = 1u << (WIDTH - 1), NOT_A_NUMBER = SIGN - 1;
  static constexpr uint32_t LARGEST = HAS_INFINITY ? SIGN - (1u << MANTISSA) - 1 : SIGN - 2;
  static constexpr uint32_t REBIAS = uint32_t(127 - BIAS) << MANTISSA;
  static constexpr double SMALLEST = std::bit_cast<double>(Bits(1024 - BIAS - MANTISSA) << 52);

  static float decode(Bits code) {
    if constexpr (EXPONENT == 8) return as<float>(code << DROPPED);
    uint32_t magnitude = code & (SIGN - 1);
    float value = magnitude >> MANTISSA ? as<float>((magnitude + REBIAS) << DROPPED)
                                        : float(magnitude) * float(SMALLEST);
    if (magnitude > LARGEST) value = HAS_INFINITY && magnitude == LARGEST + 1 ? INFINITY : NAN;
    return code & SIGN ? -value : value;
  }

  // To the nearest value, ties to even, unless it `truncates`.
  static Bits encode(float value, bool saturates = false, bool truncates = false) {
    if (std::isnan(value)) return NOT_A_NUMBER;
    uint32_t wide = bits_of(std::abs(value)), code;
    if (wide >> DROPPED < REBIAS + (1u << MANTISSA)) {
      double steps = std::abs(value) / SMALLEST;
      code = truncates ? steps : std::nearbyint(steps);
    } else {
      uint32_t carry = truncates ? 0 : (1u << (DROPPED - 1)) - 1 + (wide >> DROPPED & 1);
      code = ((wide + carry) >> DROPPED) - REBIAS;
    }
    bool stays_finite = saturates || (truncates && !std::isinf(value));
    return std::min(code, LARGEST + !stays_finite) | (std::signbit(value) ? SIGN : 0);
  }
};

using Half = NarrowFloat<5, 10>;
using BFloat = NarrowFloat<8, 7>;
using E4M3 = NarrowFloat<4, 3, false>;
using E5M2 = NarrowFloat<5, 2>;

inline float flush_subnormal(float value) {
  return std::abs(value) < 0x1p-126f ? std::copysign(0.0f, value) : value;
}

inline float truncate_to_tf32(Bits bits) { return as<float>(bits & 0xffffe000); }

enum class Kind { Predicate, Untyped, Unsigned, Signed, Float, BFloat, TF32, E4M3, E5M2, E2M1 };

struct Type {
  Kind kind;
  int bits;       // of one element
  int count = 1;  // 2 for a packed pair, such as bf16x2

  int bytes() const { return bits * count / 8; }
  bool is_float() const { return kind >= Kind::Float; }
  bool is_narrow_float() const { return is_float() && bits < 32; }
  bool operator==(const Type&) const = default;
};

inline constexpr Type B32{Kind::Untyped, 32}, B64{Kind::Untyped, 64}, S32{Kind::Signed, 32},
    F32{Kind::Float, 32}, F64{Kind::Float, 64}, PREDICATE{Kind::Predicate, 1};

std::optional<Type> parse_type(std::string name);

// These call `function` with a value of the C++ type that stands for `type`.
template <class Function>
auto with_integer_type(Type type, Function function) {
  bool is_signed = type.kind == Kind::Signed;
  if (type.bits == 16) return is_signed ? function(int16_t()) : function(uint16_t());
  if (type.bits == 32) return is_signed ? function(int32_t()) : function(uint32_t());
  if (type.bits == 64) return is_signed ? function(int64_t()) : function(uint64_t());
  fail("there is no arithmetic on ", type.bits, " bits");
}

template <class Function>
auto with_narrow_float(Type type, Function function) {
  if (type.kind == Kind::E2M1) fail("only mma takes e2m1");
  if (type.kind == Kind::BFloat) return function(BFloat());
  if (type.kind == Kind::E4M3) return function(E4M3());
  if (type.kind == Kind::E5M2) return function(E5M2());
  return function(Half());
}

// An integer of this type, widened to 64 bits.
inline Bits extend(Bits bits, Type type) {
  int spare = 64 - type.bits * type.count;
  return type.kind == Kind::Signed ? Bits(int64_t(bits << spare) >> spare) : bits << spare >> spare;
}

}  // namespace gpusim
