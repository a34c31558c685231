// Comparisons and selection. A predicate is the lowest bit of its register.
#include "emulator/decoder.h"

namespace gpusim {
namespace {

// A comparison is the set of outcomes for which it holds.
enum Outcome : Bits { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };

Bits take_comparison(Decoder& decoder) {
  static const std::map<std::string, Bits> COMPARISONS{
      {"eq", EQUAL},      {"ne", LESS | GREATER},
      {"lt", LESS},       {"le", LESS | EQUAL},
      {"gt", GREATER},    {"ge", GREATER | EQUAL},
      {"lo", LESS},       {"ls", LESS | EQUAL},
      {"hi", GREATER},    {"hs", GREATER | EQUAL},
      {"nan", UNORDERED}, {"num", LESS | EQUAL | GREATER}};
  for (const auto& [name, outcomes] : COMPARISONS) {
    if (decoder.take(name.c_str())) return outcomes;
    if (decoder.take((name + 'u').c_str())) return outcomes | UNORDERED;
  }
  fail("its comparison is not implemented");
}

template <class T>
Bits holds(Bits outcomes, T a, T b) {
  return (outcomes & (a < b ? LESS : a == b ? EQUAL : a > b ? GREATER : UNORDERED)) != 0;
}

// A packed pair sets two predicates.
Handler compare_16_bit(Decoder& decoder, Type type, Bits outcomes) {
  Slot a = decoder.source(1), b = decoder.source(2);
  auto decode = type.kind == Kind::BFloat ? BFloat::decode : Half::decode;
  std::vector<Handler> halves;
  for (Slot target : decoder.targets(0)) {
    auto function = [=, shift = 16 * halves.size()](Bits a, Bits b) {
      return holds(outcomes, decode(a >> shift), decode(b >> shift));
    };
    halves.push_back(lanewise(function, target, a, b));
  }
  if (int(halves.size()) != type.count) fail("expected one predicate for each element");
  return [=](Warp& warp, Mask active) {
    for (const Handler& half : halves) half(warp, active);
    return Flow::Next;
  };
}

Handler decode_setp(Decoder& decoder) {
  Bits outcomes = take_comparison(decoder);
  Type type = decoder.take_type();
  auto compare = [&]<class T>(T) {
    return elementwise<T>(decoder, type, [=](T a, T b) { return holds(outcomes, a, b); });
  };
  if (type == F32 && decoder.take("ftz"))
    return elementwise<float>(decoder, type, [=](float a, float b) {
      return holds(outcomes, flush_subnormal(a), flush_subnormal(b));
    });
  if (type.is_narrow_float()) return compare_16_bit(decoder, type, outcomes);
  if (type.is_float()) return type == F32 ? compare(float()) : compare(double());
  return with_integer_type(type, compare);
}

Handler decode_selp(Decoder& decoder) {
  return elementwise(decoder, decoder.take_type(),
                     [](Bits a, Bits b, Bits predicate) { return predicate & 1 ? a : b; });
}

}  // namespace

InstructionSet comparison_instructions() { return {{"setp", decode_setp}, {"selp", decode_selp}}; }

}  // namespace gpusim
