// cvt between number types, and cvta between address spaces.
#include "emulator/decoder.h"

namespace gpusim {
namespace {

// One element of any float type. A double holds each of them exactly.
double read_float(Bits bits, Type type) {
  if (type.bits == 64) return as<double>(bits);
  if (type.bits == 32) return as<float>(bits);
  return with_narrow_float(type, [&]<class Format>(Format) { return Format::decode(bits); });
}

long double read_integer(Bits bits, Type type) {
  bits = extend(bits, type);
  return type.kind == Kind::Signed ? static_cast<long double>(int64_t(bits)) : bits;
}

Bits saturate_to_integer(long double value, Type type) {
  if (std::isnan(value)) return 0;
  bool is_signed = type.kind == Kind::Signed;
  long double most = low_mask(type.bits - is_signed);
  value = std::clamp(value, is_signed ? -most - 1 : 0, most);
  return is_signed ? Bits(int64_t(value)) : Bits(value);
}

using RoundToInteger = double (*)(double);

RoundToInteger take_integer_rounding(Decoder& decoder) {
  if (decoder.take("rni")) return std::nearbyint;
  if (decoder.take("rzi")) return std::trunc;
  if (decoder.take("rmi")) return std::floor;
  if (decoder.take("rpi")) return std::ceil;
  return [](double value) { return value; };
}

Handler convert_to_integer(Decoder& decoder, Type to, Type from) {
  bool saturates = decoder.take("sat");
  if (from.is_float()) {
    bool flushes = decoder.take("ftz");
    return elementwise(decoder, from, [=, round = take_integer_rounding(decoder)](Bits a) {
      double value = read_float(a, from);
      return saturate_to_integer(round(flushes ? flush_subnormal(value) : value), to);
    });
  }
  if (saturates)
    return elementwise(decoder, from,
                       [=](Bits a) { return saturate_to_integer(read_integer(a, from), to); });
  return elementwise(decoder, from, [=](Bits a) { return extend(extend(a, from), to); });
}

Handler convert_to_tf32(Decoder& decoder) {
  bool ties_away = decoder.take_one_of({"rna", "rn"}) == "rna";
  return elementwise(decoder, F32, [=](Bits a) {
    if (!std::isfinite(as<float>(a))) return a;
    return bits_of(truncate_to_tf32(a + 0xfff + (ties_away || a >> 13 & 1)));
  });
}

Handler convert_to_wide_float(Decoder& decoder, Type to, Type from) {
  std::string rounding = decoder.take_one_of({"rn", "rz", "rm", "rp"});
  auto bind = [&](auto value_of) {
    auto function = [=](Bits a) {
      return to.bits == 32 ? bits_of(float(value_of(a))) : bits_of(double(value_of(a)));
    };
    return with_rounding(rounding, elementwise(decoder, from, function));
  };
  if (from == S32) return bind([](Bits a) { return int32_t(a); });
  if (!from.is_float()) return bind([=](Bits a) { return read_integer(a, from); });
  if (from.is_narrow_float())
    return with_narrow_float(
        from, [&]<class Format>(Format) { return bind([](Bits a) { return Format::decode(a); }); });
  bool flushes = decoder.take("ftz"), saturates = decoder.take("sat");
  return bind([=, round = take_integer_rounding(decoder)](Bits a) {
    double value = read_float(a, from);
    value = round(flushes ? flush_subnormal(value) : value);
    return saturates ? (value > 0 ? std::min(value, 1.0) : 0.0) : value;
  });
}

template <class Format>
Handler convert_to_narrow_float(Decoder& decoder, Type to, Type from) {
  bool truncates = decoder.take_one_of({"rn", "rz"}) == "rz", saturates = decoder.take("satfinite");
  auto convert = [=](Bits a) {
    float value = from == F32       ? as<float>(a)
                  : from.is_float() ? float(read_float(a, from))
                                    : float(read_integer(a, from));
    return Format::encode(value, saturates, truncates);
  };
  auto pack = [=](Bits high, Bits low) { return convert(high) << Format::WIDTH | convert(low); };
  if (to.count == 1) return elementwise(decoder, from, convert);
  if (from.count == 1) return elementwise(decoder, from, pack);
  return elementwise(decoder, from, [=](Bits pair) { return pack(pair >> from.bits, pair); });
}

Handler decode_cvt(Decoder& decoder) {
  Type to = decoder.take_type(), from = decoder.take_type();
  if (!to.is_float()) return convert_to_integer(decoder, to, from);
  if (to.kind == Kind::TF32) return convert_to_tf32(decoder);
  if (!to.is_narrow_float()) return convert_to_wide_float(decoder, to, from);
  return with_narrow_float(
      to, [&]<class Format>(Format) { return convert_to_narrow_float<Format>(decoder, to, from); });
}

// A generic address is a host address. So one into shared or local memory faults if it is used as
// it is, and works once it is converted back.
Handler decode_cvta(Decoder& decoder) {
  decoder.ignore({"to", "global", "local", "u64"});
  decoder.take_shared();
  if (!decoder.take("param")) return elementwise(decoder, B64, [](Bits a) { return a; });
  return [source = decoder.source(1), target = decoder.target(0)](Warp& warp, Mask active) {
    auto parameters = reinterpret_cast<Bits>(warp.program->launch->parameters.get());
    for_each_lane(active, [&](int lane) { warp[target][lane] = parameters + warp[source][lane]; });
    return Flow::Next;
  };
}

}  // namespace

InstructionSet conversion_instructions() { return {{"cvt", decode_cvt}, {"cvta", decode_cvta}}; }

}  // namespace gpusim
