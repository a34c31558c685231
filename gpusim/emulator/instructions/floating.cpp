// Float arithmetic. Approximate instructions, such as ex2.approx, give the exact result rounded.
#include "emulator/decoder.h"

namespace gpusim {
namespace {

template <class T>
T extreme(T a, T b, bool is_max) {
  if (std::isnan(a) || std::isnan(b)) return std::isnan(a) ? b : a;
  bool is_a_less = a < b || (a == b && std::signbit(a));
  return is_a_less == is_max ? b : a;
}

// Calls `bind` with the operation on T that the instruction names.
template <class T, class Bind>
Handler with_operation(Decoder& decoder, Bind bind) {
  const std::string& name = decoder.name();
  if (name == "add") return bind([](T a, T b) { return a + b; });
  if (name == "sub") return bind([](T a, T b) { return a - b; });
  if (name == "mul") return bind([](T a, T b) { return a * b; });
  if (name == "div") return bind([](T a, T b) { return a / b; });
  if (name == "fma" || name == "mad") return bind([](T a, T b, T c) { return std::fma(a, b, c); });
  if (name == "copysign") return bind([](T sign, T value) { return std::copysign(value, sign); });
  if (name == "min" || name == "max") {
    bool is_max = name == "max", keeps_nan = decoder.take("NaN");
    bool is_of_magnitudes = decoder.take("xorsign") && decoder.take("abs");
    auto of_two = [=](T a, T b) {
      if (keeps_nan && (std::isnan(a) || std::isnan(b))) return T(NAN);
      if (!is_of_magnitudes) return extreme(a, b, is_max);
      T magnitude = extreme(std::abs(a), std::abs(b), is_max);
      return std::signbit(a) == std::signbit(b) ? magnitude : -magnitude;
    };
    // Blackwell's takes a third input.
    if (decoder.num_operands() != 4) return bind(of_two);
    return bind([=](T a, T b, T c) { return of_two(of_two(a, b), c); });
  }
  static const std::map<std::string, T (*)(T)> UNARY{
      {"neg", [](T a) { return -a; }},
      {"abs", [](T a) { return std::abs(a); }},
      {"rcp", [](T a) { return 1 / a; }},
      {"sqrt", [](T a) { return std::sqrt(a); }},
      {"ex2", [](T a) { return std::exp2(a); }},
      {"lg2", [](T a) { return std::log2(a); }},
      {"sin", [](T a) { return std::sin(a); }},
      {"cos", [](T a) { return std::cos(a); }},
      {"tanh", [](T a) { return std::tanh(a); }},
      {"rsqrt", [](T a) { return T(1 / std::sqrt(double(a))); }}};
  if (!UNARY.contains(name)) fail("it is not implemented for floats");
  return bind(UNARY.at(name));
}

// `wrapper`, taking as many operands as the operation on T does.
template <class T, class Operation, class Operand, class Wrapper>
auto with_arity_of(Wrapper wrapper) {
  if constexpr (std::is_invocable_v<Operation, T>)
    return [=](Operand a) { return wrapper(a); };
  else if constexpr (std::is_invocable_v<Operation, T, T>)
    return [=](Operand a, Operand b) { return wrapper(a, b); };
  else
    return [=](Operand a, Operand b, Operand c) { return wrapper(a, b, c); };
}

Handler decode_fp32(Decoder& decoder) {
  bool flushes = decoder.take("ftz"), saturates = decoder.take("sat");
  auto flush = [=](float value) { return flushes ? flush_subnormal(value) : value; };
  auto finish = [=](float value) {
    return saturates ? (value > 0 ? std::min(flush(value), 1.0f) : 0.0f) : flush(value);
  };
  return with_operation<float>(decoder, [&](auto function) {
    if (!flushes && !saturates) return elementwise<float>(decoder, F32, function);
    auto modified = [=](auto... operands) { return finish(function(flush(operands)...)); };
    return elementwise<float>(decoder, F32,
                              with_arity_of<float, decltype(function), float>(modified));
  });
}

// Blackwell's f32x2, two floats in a 64-bit register.
Handler decode_fp32_pair(Decoder& decoder) {
  return with_operation<float>(decoder, [&](auto function) {
    auto packed = [=](auto... operands) {
      return bits_of(function(as<float>(operands)...)) |
             bits_of(function(as<float>(operands >> 32)...)) << 32;
    };
    return elementwise(decoder, B64, with_arity_of<float, decltype(function), Bits>(packed));
  });
}

// Blackwell's add, sub and fma, which widen every input but the last from 16 bits.
Handler decode_mixed_precision(Decoder& decoder, bool is_bf16) {
  auto widen = [=](Bits bits) -> float {
    return is_bf16 ? BFloat::decode(bits) : Half::decode(bits);
  };
  auto narrow = [&](int operand) {
    return decoder.source(operand, Type{is_bf16 ? Kind::BFloat : Kind::Float, 16, 1});
  };
  Slot target = decoder.target(0);
  if (decoder.name() == "fma") {
    auto fma = [=](Bits a, Bits b, Bits c) { return std::fma(widen(a), widen(b), as<float>(c)); };
    return lanewise(fma, target, narrow(1), narrow(2), decoder.source(3, F32));
  }
  bool subtracts = decoder.name() == "sub";
  if (!subtracts && decoder.name() != "add") fail("it has no mixed-precision form");
  auto add = [=](Bits a, Bits c) {
    return subtracts ? widen(a) - as<float>(c) : widen(a) + as<float>(c);
  };
  return lanewise(add, target, narrow(1), decoder.source(2, F32));
}

// The nearest odd float if `value` is none, so that rounding it further is one rounding in all.
float round_to_odd(double value) {
  float nearest = value;
  if (nearest == value || !std::isfinite(nearest)) return nearest;
  return as<float>((bits_of(nearest) - (std::abs(nearest) > std::abs(value))) | 1);
}

Handler decode_16_bit(Decoder& decoder, Type type) {
  bool is_bf16 = type.kind == Kind::BFloat, flushes = is_bf16 && decoder.take("ftz");
  auto decode = [=](Bits bits) -> double {
    float value = is_bf16 ? BFloat::decode(bits) : Half::decode(bits);
    return flushes ? flush_subnormal(value) : value;
  };
  auto encode = [=](double exact) {
    float value = flushes ? flush_subnormal(round_to_odd(exact)) : round_to_odd(exact);
    return is_bf16 ? BFloat::encode(value) : Half::encode(value);
  };
  return with_operation<double>(decoder, [&](auto function) {
    auto packed = [=](auto... operands) {
      Bits result = 0;
      for (int shift = 0; shift < 16 * type.count; shift += 16)
        result |= encode(function(decode(operands >> shift)...)) << shift;
      return result;
    };
    return elementwise(decoder, type, with_arity_of<double, decltype(function), Bits>(packed));
  });
}

}  // namespace

Handler decode_float_arithmetic(Decoder& decoder, Type type) {
  decoder.ignore({"approx", "full", "rn"});
  if (type.bits == 16) return decode_16_bit(decoder, type);
  std::string rounding = decoder.take_one_of({"rz", "rm", "rp"});
  if (type == F32) {
    std::string narrow = decoder.take_one_of({"f16", "bf16"});
    if (narrow.empty()) return with_rounding(rounding, decode_fp32(decoder));
    return with_rounding(rounding, decode_mixed_precision(decoder, narrow == "bf16"));
  }
  if (type == Type{Kind::Float, 32, 2}) return with_rounding(rounding, decode_fp32_pair(decoder));
  if (type != F64) fail("it is not implemented for this type");
  decoder.ignore({"ftz"});  // only the approximate instructions have it
  auto bind = [&](auto function) { return elementwise<double>(decoder, F64, function); };
  return with_rounding(rounding, with_operation<double>(decoder, bind));
}

}  // namespace gpusim
