#include "emulator/decoder.h"

#include <cfenv>

namespace gpusim {
namespace {

const std::map<std::string, Slot> SPECIAL_REGISTERS{
    {"%tid.x", THREAD_INDEX}, {"%laneid", LANE_INDEX}, {"%warpid", WARP_INDEX},
    {"%ntid.x", NUM_THREADS}, {"%ctaid.x", PROGRAM_X}, {"%ctaid.y", PROGRAM_Y},
    {"%ctaid.z", PROGRAM_Z},  {"%nctaid.x", GRID_X},   {"%nctaid.y", GRID_Y},
    {"%nctaid.z", GRID_Z}};

// Programs are one-dimensional, and each is a cluster of its own.
const std::map<std::string, Bits> FIXED_VALUES{
    {"%tid.y", 0}, {"%tid.z", 0}, {"%cluster_ctarank", 0}, {"global_smem", SharedMemory::BASE}};

bool is_literal(const std::string& item) { return std::isdigit(item[0]) || item[0] == '-'; }

Bits parse_literal(const std::string& item, Type type) {
  if (item.starts_with("0f") || item.starts_with("0d")) return std::stoull(item.substr(2), 0, 16);
  if (type.is_float() && item.find('.') != item.npos)
    return type == F64 ? bits_of(std::stod(item)) : bits_of(std::stof(item));
  Bits value = std::stoull(item, nullptr, 0);
  return type == PREDICATE ? value != 0 : value;
}

std::optional<size_t> offset_in(const Layout& layout, const std::string& name) {
  auto found = std::ranges::find(layout.variables, name, &Variable::name);
  return found == layout.variables.end() ? std::nullopt : std::optional(found->offset);
}

}  // namespace

SlotAllocator::SlotAllocator(Kernel& kernel) : kernel_(kernel) {
  const std::vector<Statement>& statements = kernel.ptx.statements;
  for (size_t index = 0; index < statements.size(); ++index) {
    const Statement& statement = statements[index];
    auto mention = [&](const std::string& name) {
      if (name.empty()) return;
      auto [entry, is_new] = lifetimes_.try_emplace(name.substr(name[0] == '!'), index, index);
      Lifetime& lifetime = entry->second;
      lifetime.last = index;
      bool is_own_source = !is_new && lifetime.first == index;
      bool leaves_block = statements[lifetime.first].basic_block != statement.basic_block;
      if (is_own_source || leaves_block) lifetime.is_temporary = false;
    };
    mention(statement.guard);
    for (const auto& operand : statement.operands) std::ranges::for_each(operand, mention);
  }
}

Slot SlotAllocator::constant(Bits value) {
  auto [entry, is_new] = kernel_.constants.try_emplace(value, kernel_.num_slots);
  kernel_.num_slots += is_new;
  return entry->second;
}

Slot SlotAllocator::named(const std::string& name, bool is_overwritten) {
  Lifetime& lifetime = lifetimes_.at(name);
  if (lifetime.slot) return *lifetime.slot;
  bool is_shared = lifetime.is_temporary && is_overwritten;
  if (is_shared && !free_.empty()) {
    lifetime.slot = free_.back();
    free_.pop_back();
  } else {
    lifetime.slot = kernel_.num_slots++;
  }
  if (is_shared) in_use_until_.emplace(lifetime.last, *lifetime.slot);
  return *lifetime.slot;
}

void SlotAllocator::release_after(size_t statement) {
  auto [first, last] = in_use_until_.equal_range(statement);
  for (auto each = first; each != last; ++each) free_.push_back(each->second);
}

Decoder::Decoder(Kernel& kernel, SlotAllocator& slots, Instruction& instruction)
    : kernel_(kernel),
      slots_(slots),
      instruction_(instruction),
      statement_(*instruction.statement),
      modifiers_(statement_.modifiers) {
  if (statement_.guard.empty()) return;
  instruction.is_guard_negated = statement_.guard[0] == '!';
  instruction.guard = read(statement_.guard.substr(instruction.is_guard_negated), PREDICATE);
}

void Decoder::check_all_taken() const {
  if (!modifiers_.empty()) fail(".", modifiers_[0], " is not implemented");
}

std::string Decoder::take_one_of(std::initializer_list<const char*> choices) {
  for (const char* choice : choices) {
    auto found = std::ranges::find(modifiers_, choice);
    if (found == modifiers_.end()) continue;
    modifiers_.erase(found);
    return choice;
  }
  return "";
}

void Decoder::require(std::initializer_list<const char*> modifiers) {
  for (const char* modifier : modifiers)
    if (!take(modifier)) fail("it is implemented only with .", modifier);
}

void Decoder::ignore(std::initializer_list<const char*> modifiers) {
  for (const char* modifier : modifiers) take(modifier);
}

std::string Decoder::take_with_prefix(const std::string& prefix) {
  for (std::string modifier : modifiers_)
    if (modifier.starts_with(prefix)) return take_one_of({modifier.c_str()});
  return "";
}

Type Decoder::take_type() {
  for (std::string modifier : modifiers_)
    if (auto type = parse_type(modifier); type && take(modifier.c_str())) return *type;
  fail("its type is not implemented");
}

const std::vector<std::string>& Decoder::items(size_t operand) const {
  if (operand >= num_operands()) fail("an operand is missing");
  return statement_.operands[operand];
}

Slot Decoder::read(const std::string& item, Type type) {
  if (is_literal(item)) return constant(parse_literal(item, type));
  if (SPECIAL_REGISTERS.contains(item)) return SPECIAL_REGISTERS.at(item);
  if (FIXED_VALUES.contains(item)) return constant(FIXED_VALUES.at(item));
  // LLVM's registers are %r1, %rd1, %p1 and so on, and %SP and %SPL for the stack.
  bool is_numbered = item.starts_with("%r") || item.starts_with("%p") || item.starts_with("%f");
  bool is_llvms = (is_numbered && std::isdigit(item.back())) || item.starts_with("%SP");
  if (is_llvms || (item[0] != '!' && item.find('#') != item.npos))
    return instruction_.reads.emplace_back(slots_.named(item, false));
  if (auto offset = offset_in(ptx().parameters, item)) return constant(*offset);
  if (auto offset = offset_in(ptx().locals, item)) return constant(*offset);
  if (auto offset = offset_in(ptx().globals, item))
    return constant(reinterpret_cast<Bits>(kernel_.globals.get()) + *offset);
  fail(item, " is not implemented");
}

std::vector<Slot> Decoder::sources(size_t operand, Type type) {
  std::vector<Slot> slots;
  for (const std::string& item : items(operand)) slots.push_back(read(item, type));
  return slots;
}

Slot Decoder::source(size_t operand, Type type) {
  if (items(operand).size() != 1) fail("expected one value as operand ", operand);
  return sources(operand, type)[0];
}

std::vector<Slot> Decoder::targets(size_t operand) {
  std::vector<Slot> slots;
  for (const std::string& item : items(operand))
    slots.push_back(item == "_" ? DISCARDED : slots_.named(item, !instruction_.guard));
  instruction_.writes.insert(instruction_.writes.end(), slots.begin(), slots.end());
  return slots;
}

Slot Decoder::target(size_t operand) {
  if (items(operand).size() != 1) fail("expected one register as operand ", operand);
  return targets(operand)[0];
}

Address Decoder::address(size_t operand) {
  const auto& parts = items(operand);
  return {read(parts[0], B64), parts.size() > 1 ? int64_t(parse_literal(parts[1], B64)) : 0};
}

int64_t Decoder::literal(size_t operand) const {
  if (!is_literal(items(operand)[0])) fail("expected a literal as operand ", operand);
  return parse_literal(items(operand)[0], B64);
}

Handler with_rounding(const std::string& mode, Handler handler) {
  if (mode.empty() || mode == "rn") return handler;
  int direction = mode == "rz" ? FE_TOWARDZERO : mode == "rm" ? FE_DOWNWARD : FE_UPWARD;
  return [=](Warp& warp, Mask active) {
    std::fesetround(direction);
    Flow flow = handler(warp, active);
    std::fesetround(FE_TONEAREST);
    return flow;
  };
}

}  // namespace gpusim
