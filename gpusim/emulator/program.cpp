#include "emulator/program.h"

namespace gpusim {

void SpinDetector::note_iteration(int pc, std::span<const Register> registers) {
  if (changes_ != global_changes) *this = {};
  changes_ = global_changes;
  // Hashing is slow, so it is done for a few iterations after each power of two.
  uint64_t since_snapshot = ++iterations_ - std::bit_floor(iterations_);
  if (iterations_ < 1024 || since_snapshot > 8) return;
  uint64_t hash = pc;
  for (const Register& each : registers)
    for (Bits value : each) hash = std::rotl(hash ^ value, 23) * 0x9e3779b97f4a7c15;
  if (since_snapshot == 0)
    snapshot_ = hash;
  else
    has_repeated_ |= hash == snapshot_;
}

void Warp::start(Program& owner, uint32_t warp_index, bool is_same_kernel) {
  program = &owner;
  index = warp_index;
  const Kernel& kernel = *owner.kernel;
  if (!is_same_kernel) {
    Register poison;
    poison.fill(~Bits(0));
    registers.assign(kernel.num_slots, poison);
    for (auto [value, slot] : kernel.constants) registers[slot].fill(value);
  }
  for (int lane = 0; lane < LANES; ++lane) {
    registers[LANE_INDEX][lane] = lane;
    registers[THREAD_INDEX][lane] = index * LANES + lane;
  }
  registers[WARP_INDEX].fill(index);
  registers[NUM_THREADS].fill(owner.launch->threads);
  for (int axis = 0; axis < 3; ++axis) {
    registers[PROGRAM_X + axis].fill(owner.id[axis]);
    registers[GRID_X + axis].fill(owner.launch->grid[axis]);
  }
  local_memory.assign(kernel.ptx.locals.bytes * LANES, 0xff);
  strands = {{0, ALL_LANES}};
  knowledge = {};
  knowledge.seen.learn({index, 1});
  cp_async = {CP_ASYNC_QUEUES + index};
  tma_stores = {TMA_STORE_QUEUES + index};
  wgmma = {WGMMA_QUEUES + index / 4};
  wgmma_writing.assign(kernel.num_slots, 0);
  rendezvous = Running;
  spin = {};
}

void Warp::jump(int target, Mask lanes) {
  if (!lanes) return;
  auto same = std::ranges::find(strands, target, &Strand::pc);
  if (same == strands.end())
    strands.push_back({target, lanes});
  else
    *same = {target, same->lanes | lanes};
}

Warp::Slice Warp::run(int budget) {
  Slice slice;
  for (Strand& strand : strands) strand.is_blocked = false;
  while (budget > 0 && !slice.has_yielded && !strands.empty()) {
    // The strand that is furthest behind goes first, so that it catches up with the others.
    auto next = std::ranges::min_element(
        strands, {}, [](Strand strand) { return std::pair(strand.is_blocked, strand.pc); });
    if (next->is_blocked) break;
    Strand strand = *next;
    strands.erase(next);
    int budget_before = budget;
    auto rendezvous_before = rendezvous;
    try {
      slice.has_yielded = run_strand(strand, budget) == Flow::Yield;
    } catch (const Fault& fault) {
      fail(fault.what(), "\n  in ", program->describe(), ", ", describe());
    }
    slice.has_advanced |= budget < budget_before || rendezvous != rendezvous_before;
  }
  return slice;
}

Flow Warp::run_strand(Strand strand, int& budget) {
  const std::vector<Instruction>& code = program->kernel->instructions;
  bool is_split = !strands.empty();
  for (pc = strand.pc; pc < int(code.size()); ++pc) {
    const Instruction& instruction = code[pc];
    Mask active = strand.lanes;
    if (instruction.guard) {
      Mask set = 0;
      for (int lane = 0; lane < LANES; ++lane)
        set |= (registers[*instruction.guard][lane] & 1) << lane;
      active &= instruction.is_guard_negated ? ~set : set;
    }
    Flow flow = Flow::Next;
    if (active && instruction.needs_whole_warp && active != ALL_LANES) {
      if (!is_split) fail("only some lanes of the warp reach an instruction that needs them all");
      flow = Flow::Blocked;
    } else if (active) {
      if (!knowledge.seen.covers({wgmma.agent, wgmma.issued})) check_wgmma_registers(instruction);
      flow = instruction.execute(*this, active);
    }
    if (flow == Flow::Blocked) {
      strands.push_back({pc, strand.lanes, true});
      return flow;
    }
    --budget;
    if (flow != Flow::Next || is_split || budget <= 0) {
      jump(pc + 1, flow == Flow::Jumped ? strand.lanes & ~active : strand.lanes);
      return flow;
    }
  }
  --budget;
  return Flow::Next;
}

void Warp::check_wgmma_registers(const Instruction& instruction) {
  const std::string& name = instruction.statement->name;
  if (name == "wgmma") return;  // one may add to the accumulator of the one before
  uint32_t latest = 0;
  for (Slot slot : instruction.reads) latest = std::max(latest, wgmma_writing[slot]);
  // A move only renames the accumulator, and ptxas removes it.
  if (name != "mov" && !knowledge.seen.covers({wgmma.agent, latest}))
    fail("this reads the accumulator of a wgmma, with no wgmma.wait_group in between");
  for (Slot slot : instruction.writes) wgmma_writing[slot] = latest;
}

std::string Warp::describe() const {
  const Instruction& instruction = program->kernel->instructions.at(pc);
  return text_of("warp ", index, ", at `", instruction.statement->text.substr(0, 100), "`");
}

void MBarrier::update(int64_t arrivals, int64_t bytes) {
  pending -= arrivals;
  pending_bytes += bytes;
  if (pending < 0) fail("an mbarrier gets more arrivals than it expects");
  if (pending || pending_bytes) return;
  parity = !parity;
  pending = expected;
  completed = gathered;
}

void Program::start(Launch& owner, size_t index) {
  bool is_same_kernel = kernel == owner.kernel && warps.size() * LANES == owner.threads;
  launch = &owner;
  kernel = owner.kernel;
  for (int axis = 0; axis < 3; index /= owner.grid[axis++]) id[axis] = index % owner.grid[axis];
  warps.resize(owner.threads / LANES);
  for (uint32_t warp = 0; warp < warps.size(); ++warp)
    warps[warp].start(*this, warp, is_same_kernel);
  shared.reset(owner.shared_bytes);
  barriers = {};
  warps_at_wgmma = {};
  mbarriers.clear();
}

MBarrier& Program::mbarrier_at(uint32_t address, Warp& user) {
  shared.read(address, 8, user.now(), user.knowledge);  // it must be ordered after the init
  auto found = mbarriers.find(address);
  if (found == mbarriers.end() || !found->second.is_valid) fail("the mbarrier is not initialized");
  return found->second;
}

std::string Program::describe() const {
  return text_of(kernel->ptx.name, ", program (", id[0], ", ", id[1], ", ", id[2], ")");
}

}  // namespace gpusim
