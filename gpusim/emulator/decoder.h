// What the files in instructions/ use to turn a statement into a closure.
#pragma once

#include <initializer_list>
#include <unordered_map>

#include "emulator/program.h"

namespace gpusim {

// Gives each register a slot. PTX names thousands, and most live for a few instructions, so those
// that stay within one basic block share slots. A warp's registers then fit in the CPU's cache.
class SlotAllocator {
 public:
  explicit SlotAllocator(Kernel& kernel);
  Slot constant(Bits value);
  Slot named(const std::string& name, bool is_overwritten);
  void release_after(size_t statement);

 private:
  struct Lifetime {
    size_t first, last;
    bool is_temporary = true;
    std::optional<Slot> slot;
  };

  Kernel& kernel_;
  std::unordered_map<std::string, Lifetime> lifetimes_;
  std::multimap<size_t, Slot> in_use_until_;
  std::vector<Slot> free_;
};

struct Address {
  Slot base;
  int64_t offset;

  uint64_t global(const Warp& warp, int lane) const { return warp[base][lane] + offset; }
  uint32_t shared(const Warp& warp, int lane) const { return warp[base][lane] + offset; }
};

// One statement. Each modifier must be taken, so one that we don't implement is an error.
class Decoder {
 public:
  Decoder(Kernel& kernel, SlotAllocator& slots, Instruction& instruction);
  void check_all_taken() const;

  const std::string& name() const { return statement_.name; }
  const Ptx& ptx() const { return kernel_.ptx; }

  // The first of these modifiers that is there, or "".
  std::string take_one_of(std::initializer_list<const char*> choices);
  bool take(const char* modifier) { return !take_one_of({modifier}).empty(); }
  void require(std::initializer_list<const char*> modifiers);
  // For modifiers that change no result here, such as cache hints.
  void ignore(std::initializer_list<const char*> modifiers);
  std::string take_with_prefix(const std::string& prefix);
  bool take_shared() { return !take_one_of({"shared", "shared::cta", "shared::cluster"}).empty(); }
  Type take_type();

  size_t num_operands() const { return statement_.operands.size(); }
  const std::vector<std::string>& items(size_t operand) const;
  // `type` says how to read a literal.
  std::vector<Slot> sources(size_t operand, Type type = B64);
  Slot source(size_t operand, Type type = B64);
  std::vector<Slot> targets(size_t operand);
  Slot target(size_t operand);
  Address address(size_t operand);
  int64_t literal(size_t operand) const;
  Slot constant(Bits value) { return slots_.constant(value); }

  void need_whole_warp() { instruction_.needs_whole_warp = true; }

 private:
  Slot read(const std::string& item, Type type);

  Kernel& kernel_;
  SlotAllocator& slots_;
  Instruction& instruction_;
  const Statement& statement_;
  std::vector<std::string> modifiers_;
};

using Decode = Handler (*)(Decoder&);
using InstructionSet = std::map<std::string, Decode>;

// Integer and float arithmetic share names, and the type tells them apart.
Handler decode_integer_arithmetic(Decoder& decoder, Type type);
Handler decode_float_arithmetic(Decoder& decoder, Type type);
Handler decode_tma(Decoder& decoder);

InstructionSet bit_instructions();
InstructionSet comparison_instructions();
InstructionSet conversion_instructions();
InstructionSet memory_instructions();
InstructionSet atomic_instructions();
InstructionSet copy_instructions();
InstructionSet tensor_map_instructions();
InstructionSet matrix_instructions();
InstructionSet warp_instructions();
InstructionSet control_instructions();
InstructionSet barrier_instructions();

template <class Function>
void for_each_lane(Mask lanes, Function function) {
  for (; lanes; lanes &= lanes - 1) function(std::countr_zero(lanes));
}

// target = function(sources...) in each active lane, with every source read as a T.
template <class T = Bits, class Function, class... Slots>
Handler lanewise(Function function, Slot target, Slots... sources) {
  return [=](Warp& warp, Mask active) {
    Register result;
    for (int lane = 0; lane < LANES; ++lane)
      result[lane] = bits_of(function(as<T>(warp[sources][lane])...));
    warp.assign(target, result, active);
    return Flow::Next;
  };
}

// The same for an instruction whose operands are one target, and as many sources as `function` has.
template <class T = Bits, class Function>
Handler elementwise(Decoder& decoder, Type type, Function function) {
  auto source = [&](int operand) { return decoder.source(operand, type); };
  constexpr int ARITY = std::is_invocable_v<Function, T>      ? 1
                        : std::is_invocable_v<Function, T, T> ? 2
                                                              : 3;
  if (decoder.num_operands() != 1 + ARITY) fail("expected ", 1 + ARITY, " operands");
  Slot target = decoder.target(0);
  if constexpr (ARITY == 1)
    return lanewise<T>(function, target, source(1));
  else if constexpr (ARITY == 2)
    return lanewise<T>(function, target, source(1), source(2));
  else
    return lanewise<T>(function, target, source(1), source(2), source(3));
}

inline Flow do_nothing(Warp&, Mask) { return Flow::Next; }

// Runs `handler` in the rounding mode that .rn, .rz, .rm or .rp names.
Handler with_rounding(const std::string& mode, Handler handler);

}  // namespace gpusim
