// Atomics. They are the host's own, so on global memory they also hold between processes.
#include <atomic>

#include "emulator/instructions/memory.h"

namespace gpusim {
namespace {

// The new value, from the old one and the instruction's one or two operands.
using Update = std::function<Bits(Bits old, Bits operand, Bits replacement)>;

Update float_addition(Type type) {
  if (type == F64)
    return [](Bits a, Bits b, Bits) { return bits_of(as<double>(a) + as<double>(b)); };
  if (type == F32)
    return [](Bits a, Bits b, Bits) {
      return bits_of(
          flush_subnormal(flush_subnormal(as<float>(a)) + flush_subnormal(as<float>(b))));
    };
  return with_narrow_float(type, [&]<class Format>(Format) -> Update {
    auto add = [](Bits a, Bits b) { return Format::encode(Format::decode(a) + Format::decode(b)); };
    return [=](Bits a, Bits b, Bits) { return add(a, b) | add(a >> 16, b >> 16) << 16; };
  });
}

Update take_update(Decoder& decoder, Type type) {
  if (decoder.take("exch")) return [](Bits, Bits b, Bits) { return b; };
  if (decoder.take("cas"))
    return [=](Bits a, Bits b, Bits c) { return extend(a, type) == extend(b, type) ? c : a; };
  if (decoder.take("add"))
    return type.is_float() ? float_addition(type) : [](Bits a, Bits b, Bits) { return a + b; };
  if (decoder.take("and")) return [](Bits a, Bits b, Bits) { return a & b; };
  if (decoder.take("or")) return [](Bits a, Bits b, Bits) { return a | b; };
  if (decoder.take("xor")) return [](Bits a, Bits b, Bits) { return a ^ b; };
  std::string name = decoder.take_one_of({"min", "max"});
  if (name.empty() || type.is_float()) fail("its operation is not implemented");
  return with_integer_type(type, [is_max = name == "max"]<class T>(T) -> Update {
    return [=](Bits a, Bits b, Bits) { return (T(a) < T(b)) == is_max ? b : a; };
  });
}

// Returns the old value, and whether it changed.
template <class T>
std::pair<Bits, bool> apply(uint8_t* data, const Update& update, Bits operand, Bits replacement) {
  std::atomic_ref<T> cell(*reinterpret_cast<T*>(data));
  T old = cell.load(), updated;
  do updated = update(old, operand, replacement);
  while (updated != old && !cell.compare_exchange_weak(old, updated));
  return {old, updated != old};
}

// `red` is `atom` without a result.
Handler decode_atomic(Decoder& decoder) {
  decoder.ignore({"global", "relaxed", "acquire", "release", "acq_rel", "noftz", "v2", "v4", "v8"});
  ignore_scope(decoder);
  bool is_shared = decoder.take_shared();
  Type type = decoder.take_type();
  Update update = take_update(decoder, type);
  size_t first = decoder.name() == "atom";
  Address address = decoder.address(first);
  std::vector<Slot> operands = decoder.sources(first + 1, type);
  Slot replacement =
      decoder.num_operands() > first + 2 ? decoder.source(first + 2, type) : DISCARDED;
  auto targets = first ? decoder.targets(0) : std::vector<Slot>(operands.size(), DISCARDED);
  int bytes = type.bytes();
  auto apply_one = bytes == 2 ? apply<uint16_t> : bytes == 4 ? apply<uint32_t> : apply<uint64_t>;
  return [=](Warp& warp, Mask active) {
    uint64_t changes_before = global_changes;
    for_each_lane(active, [&](int lane) {
      Program& program = *warp.program;
      size_t size = bytes * operands.size();
      uint8_t* data = is_shared ? program.shared.update(address.shared(warp, lane), size,
                                                        warp.now(), warp.knowledge)
                                : program.launch->memory.write(address.global(warp, lane), size);
      for (size_t index = 0; index < operands.size(); ++index) {
        auto [old, has_changed] = apply_one(data + index * bytes, update,
                                            warp[operands[index]][lane], warp[replacement][lane]);
        warp[targets[index]][lane] = old;
        global_changes += has_changed;
      }
    });
    return global_changes == changes_before ? Flow::Yield : Flow::Next;
  };
}

}  // namespace

InstructionSet atomic_instructions() { return {{"atom", decode_atomic}, {"red", decode_atomic}}; }

}  // namespace gpusim
