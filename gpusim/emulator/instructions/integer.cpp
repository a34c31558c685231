// Integer arithmetic. It wraps around, which the build's -fwrapv makes true of C++ as well.
#include "emulator/decoder.h"

namespace gpusim {
namespace {

template <class T>
Handler decode_multiply(Decoder& decoder, Type type) {
  using Wide =
      std::conditional_t<sizeof(T) == 8,
                         std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>,
                         std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>>;
  std::string part = decoder.take_one_of({"lo", "hi", "wide"});
  Slot a = decoder.source(1, type), b = decoder.source(2, type);
  Slot addend = decoder.name() == "mad" ? decoder.source(3) : decoder.constant(0);
  auto multiply = [&](auto product) {
    auto function = [=](Bits a, Bits b, Bits c) { return Bits(product(as<T>(a), as<T>(b))) + c; };
    return lanewise(function, decoder.target(0), a, b, addend);
  };
  if (part == "lo") return multiply([](T a, T b) { return T(a * b); });
  if (part == "wide") return multiply([](T a, T b) { return Wide(a) * b; });
  if (part == "hi") return multiply([](T a, T b) { return Wide(a) * b >> 8 * sizeof(T); });
  fail("it needs .lo, .hi or .wide");
}

// Calls `bind` with the operation on T that the instruction names.
template <class T, class Bind>
Handler with_operation(Decoder& decoder, Bind bind) {
  const std::string& name = decoder.name();
  T floor = decoder.take("relu") ? 0 : std::numeric_limits<T>::min();
  if (name == "add") return bind([](T a, T b) { return T(a + b); });
  if (name == "sub") return bind([](T a, T b) { return T(a - b); });
  if (name == "min") return bind([=](T a, T b) { return std::max(std::min(a, b), floor); });
  if (name == "max") return bind([=](T a, T b) { return std::max(std::max(a, b), floor); });
  fail("it is not implemented for this type");
}

template <class T>
Handler decode_scalar(Decoder& decoder, Type type) {
  const std::string& name = decoder.name();
  auto bind = [&](auto function) { return elementwise<T>(decoder, type, function); };
  // A card doesn't trap on x / 0 or on an overflow, and inactive lanes hold any value.
  auto is_minus_one = [](T b) { return std::is_signed_v<T> && b == T(-1); };
  if (name == "div")
    return bind([=](T a, T b) { return T(!b ? -1 : is_minus_one(b) ? -a : a / b); });
  if (name == "rem")
    return bind([=](T a, T b) { return T(!b ? -1 : is_minus_one(b) ? 0 : a % b); });
  if (name == "mul" || name == "mad") return decode_multiply<T>(decoder, type);
  if (name == "neg") return bind([](T a) { return T(-a); });
  if (name == "abs") return bind([](T a) { return T(a < 0 ? -a : a); });
  return with_operation<T>(decoder, bind);
}

template <class T>
Handler decode_pair(Decoder& decoder, Type type) {
  return with_operation<T>(decoder, [&](auto function) {
    return elementwise(decoder, type, [=](Bits a, Bits b) {
      return uint16_t(function(T(a), T(b))) | Bits(function(T(a >> 16), T(b >> 16))) << 16;
    });
  });
}

}  // namespace

Handler decode_integer_arithmetic(Decoder& decoder, Type type) {
  if (type.count == 2)
    return (type.kind == Kind::Signed ? decode_pair<int16_t> : decode_pair<uint16_t>)(decoder,
                                                                                      type);
  return with_integer_type(type, [&]<class T>(T) { return decode_scalar<T>(decoder, type); });
}

}  // namespace gpusim
