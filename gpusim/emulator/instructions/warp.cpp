// Instructions that exchange values between the lanes of a warp.
#include "emulator/decoder.h"

namespace gpusim {
namespace {

// `compute` gives one lane's result. It runs once all the lanes in the member mask are there.
template <class Compute>
Handler across_lanes(Decoder& decoder, Compute compute) {
  decoder.require({"sync"});
  Slot members = decoder.source(decoder.num_operands() - 1);
  return [=, targets = decoder.targets(0)](Warp& warp, Mask active) {
    if (Mask(warp[members][std::countr_zero(active)]) & ~active) return Flow::Blocked;
    Register values, flags;
    for_each_lane(active, [&](int lane) {
      std::tie(values[lane], flags[lane]) = compute(warp, lane, Mask(warp[members][lane]));
    });
    warp.assign(targets[0], values, active);
    if (targets.size() > 1) warp.assign(targets[1], flags, active);
    return Flow::Next;
  };
}

Handler decode_shfl(Decoder& decoder) {
  decoder.require({"b32"});
  char mode = decoder.take_one_of({"up", "down", "bfly", "idx"}).c_str()[0];
  Slot value = decoder.source(1), distance = decoder.source(2), limits = decoder.source(3);
  return across_lanes(decoder, [=](const Warp& warp, int lane, Mask) {
    int step = warp[distance][lane] & 31, segment = warp[limits][lane] >> 8 & 31;
    int bound = (lane & segment) | (warp[limits][lane] & 31 & ~segment);
    int source = mode == 'u'   ? lane - step
                 : mode == 'd' ? lane + step
                 : mode == 'b' ? lane ^ step
                               : (lane & segment) | (step & ~segment);
    bool is_in_range = mode == 'u' ? source >= bound : source <= bound;
    return std::pair(warp[value][is_in_range ? source : lane], is_in_range);
  });
}

Handler decode_redux(Decoder& decoder) {
  static const std::map<std::string, int64_t (*)(int64_t, int64_t)> OPERATIONS{
      {"add", [](int64_t a, int64_t b) { return a + b; }},
      {"min", [](int64_t a, int64_t b) { return std::min(a, b); }},
      {"max", [](int64_t a, int64_t b) { return std::max(a, b); }},
      {"and", [](int64_t a, int64_t b) { return a & b; }},
      {"or", [](int64_t a, int64_t b) { return a | b; }},
      {"xor", [](int64_t a, int64_t b) { return a ^ b; }}};
  auto combine = OPERATIONS.at(decoder.take_one_of({"add", "min", "max", "and", "or", "xor"}));
  Type type = decoder.take_type();
  if (type.is_float()) fail("it is not implemented for floats");
  return across_lanes(
      decoder, [=, value = decoder.source(1)](const Warp& warp, int lane, Mask members) {
        int64_t total = extend(warp[value][lane], type);
        for_each_lane(members & ~(1u << lane),
                      [&](int other) { total = combine(total, extend(warp[value][other], type)); });
        return std::pair(total, false);
      });
}

Handler decode_vote(Decoder& decoder) {
  std::string mode = decoder.take_one_of({"ballot", "all", "any"});
  decoder.take_type();
  Slot predicate = decoder.source(1, PREDICATE);
  return across_lanes(decoder, [=](const Warp& warp, int, Mask members) {
    Mask votes = 0;
    for_each_lane(members, [&](int other) { votes |= (warp[predicate][other] & 1) << other; });
    return std::pair(mode == "ballot" ? votes
                     : mode == "all"  ? votes == members
                                      : votes != 0,
                     false);
  });
}

Handler decode_elect(Decoder& decoder) {
  return across_lanes(decoder, [](const Warp&, int lane, Mask members) {
    int leader = std::countr_zero(members);
    return std::pair(leader, lane == leader);
  });
}

}  // namespace

InstructionSet warp_instructions() {
  return {{"shfl", decode_shfl},
          {"redux", decode_redux},
          {"vote", decode_vote},
          {"elect", decode_elect}};
}

}  // namespace gpusim
