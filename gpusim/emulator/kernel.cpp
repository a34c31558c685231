#include "emulator/kernel.h"

#include <cstring>

#include "emulator/decoder.h"

namespace gpusim {
namespace {

Handler decode_arithmetic(Decoder& decoder) {
  Type type = decoder.take_type();
  return (type.is_float() ? decode_float_arithmetic : decode_integer_arithmetic)(decoder, type);
}

const InstructionSet& all_instructions() {
  static const InstructionSet ALL = [] {
    InstructionSet all;
    for (auto family :
         {bit_instructions, comparison_instructions, conversion_instructions, memory_instructions,
          atomic_instructions, copy_instructions, tensor_map_instructions, matrix_instructions,
          warp_instructions, control_instructions, barrier_instructions})
      all.merge(family());
    for (const char* name :
         {"add", "sub",      "mul", "mad",  "fma",   "div", "rem", "neg", "abs", "min",
          "max", "copysign", "rcp", "sqrt", "rsqrt", "ex2", "lg2", "sin", "cos", "tanh"})
      all[name] = decode_arithmetic;
    return all;
  }();
  return ALL;
}

bool begins_with(const Statement& statement, const std::string& prefix) {
  size_t opcode = statement.guard.empty() ? 0 : statement.text.find(' ') + 1;
  return !prefix.empty() && statement.text.compare(opcode, prefix.size(), prefix) == 0;
}

}  // namespace

Kernel::Kernel(Ptx parsed, const std::string& omitted) : ptx(std::move(parsed)) {
  globals = allocate(ptx.globals.bytes, Space::PinnedHost);
  std::ranges::copy(ptx.initial_globals, static_cast<uint8_t*>(globals.get()));
  SlotAllocator slots(*this);
  for (const Statement& statement : ptx.statements) {
    Instruction& instruction = instructions.emplace_back(Instruction{.statement = &statement});
    try {
      auto decode = all_instructions().find(statement.name);
      if (decode == all_instructions().end()) fail(statement.name, " is not implemented");
      Decoder decoder(*this, slots, instruction);
      instruction.execute = decode->second(decoder);
      decoder.check_all_taken();
    } catch (const Fault& fault) {
      fail("unknown instruction `", statement.text.substr(0, 200), "`: ", fault.what());
    }
    if (begins_with(statement, omitted)) instruction.execute = do_nothing;
    slots.release_after(instructions.size() - 1);
  }
}

}  // namespace gpusim
