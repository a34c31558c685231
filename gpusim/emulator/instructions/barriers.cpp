// Barriers, mbarriers and fences: how one warp learns what the others have done.
#include "emulator/instructions/memory.h"

namespace gpusim {
namespace {

uint32_t live_threads(const Program& program) {
  return LANES * (program.warps.size() - std::ranges::count_if(program.warps, &Warp::is_finished));
}

void release(Program& program, Barrier& barrier) {
  for_each_lane(barrier.waiting_warps, [&](int index) {
    program.warps[index].knowledge.join(barrier.knowledge);
    program.warps[index].rendezvous = Warp::Released;
  });
  barrier = {};
}

Handler decode_bar(Decoder& decoder) {
  decoder.need_whole_warp();
  decoder.ignore({"cta", "aligned"});
  if (decoder.take("warp")) return decoder.require({"sync"}), do_nothing;
  bool waits = decoder.take_one_of({"sync", "arrive"}) == "sync",
       has_count = decoder.num_operands() > 1;
  Slot id = decoder.source(0), count = has_count ? decoder.source(1) : DISCARDED;
  return [=](Warp& warp, Mask) {
    Program& program = *warp.program;
    if (uint32_t(warp[id][0]) >= program.barriers.size()) fail("there are only 16 barriers");
    Barrier& barrier = program.barriers[uint32_t(warp[id][0])];
    if (warp.rendezvous == Warp::Running) {
      warp.publish(barrier.knowledge);
      barrier.arrived_threads += LANES;
      barrier.waiting_warps |= uint32_t(waits) << warp.index;
      if (waits) warp.rendezvous = Warp::Arrived;
    }
    // Without a count it is for all the warps that have not exited. This one, while it runs, has no
    // strand and so looks as if it had.
    uint32_t needed =
        has_count ? warp[count][0] : live_threads(program) + LANES * warp.is_finished();
    if (warp.rendezvous != Warp::Released && barrier.arrived_threads >= needed)
      release(program, barrier);
    if (warp.rendezvous == Warp::Arrived) return Flow::Blocked;
    warp.rendezvous = Warp::Running;
    return Flow::Next;
  };
}

Handler decode_init(Decoder& decoder) {
  return [address = decoder.address(0), count = decoder.source(1)](Warp& warp, Mask active) {
    Program& program = *warp.program;
    for_each_lane(active, [&](int lane) {
      uint32_t at = address.shared(warp, lane), expected = warp[count][lane];
      Bits contents = expected;
      program.shared.write(at, &contents, 8, warp.now(), warp.knowledge);
      Agent unused = TMA_LOADS_BY_MBARRIER + program.mbarriers.size();
      MBarrier& barrier = program.mbarriers.try_emplace(at, unused).first->second;
      if (barrier.tma_agent >= NUM_AGENTS) fail("so many mbarriers are not implemented");
      barrier = {barrier.tma_agent, barrier.tma_loads, true, false, expected, expected};
    });
    return Flow::Next;
  };
}

// Calls visit(warp, lane, mbarrier) for each active lane.
template <class Visit>
Handler on_mbarrier(Address address, Visit visit) {
  return [=](Warp& warp, Mask active) {
    for_each_lane(active, [&](int lane) {
      visit(warp, lane, warp.program->mbarrier_at(address.shared(warp, lane), warp));
    });
    return Flow::Next;
  };
}

Handler decode_arrive(Decoder& decoder) {
  if (decoder.items(0)[0] != "_")
    fail("an mbarrier's state is not implemented: wait on its parity");
  bool expects_bytes = decoder.take("expect_tx");
  Slot one = decoder.constant(1), amount = decoder.num_operands() > 2 ? decoder.source(2) : one;
  Slot arrivals = expects_bytes ? one : amount,
       bytes = expects_bytes ? amount : decoder.constant(0);
  return on_mbarrier(decoder.address(1), [=](Warp& warp, int lane, MBarrier& barrier) {
    warp.publish(barrier.gathered);
    barrier.update(uint32_t(warp[arrivals][lane]), uint32_t(warp[bytes][lane]));
  });
}

// try_wait may suspend the thread for a while. Here it does until the phase is over, so that a
// wait which never ends is reported.
Handler decode_wait(Decoder& decoder, bool blocks) {
  decoder.require({"parity"});
  Address address = decoder.address(1);
  return [=, parity = decoder.source(2), result = decoder.target(0)](Warp& warp, Mask active) {
    std::optional<std::pair<uint32_t, bool>> latest;
    bool is_over = false, are_all_over = true;
    for_each_lane(active, [&](int lane) {
      std::pair<uint32_t, bool> phase(address.shared(warp, lane), warp[parity][lane] & 1);
      if (phase != latest) {
        MBarrier& barrier = warp.program->mbarrier_at(phase.first, warp);
        is_over = barrier.parity != phase.second;
        if (is_over) warp.knowledge.join(barrier.completed);
      }
      latest = phase;
      warp[result][lane] = is_over;
      are_all_over &= is_over;
    });
    return blocks && !are_all_over ? Flow::Blocked : Flow::Next;
  };
}

Handler decode_mbarrier(Decoder& decoder) {
  decoder.take_shared();
  decoder.ignore({"b64", "acquire", "release"});
  ignore_scope(decoder);
  if (decoder.take("init")) return decode_init(decoder);
  if (decoder.take("arrive")) return decode_arrive(decoder);
  if (decoder.take("try_wait")) return decode_wait(decoder, true);
  if (decoder.take("test_wait")) return decode_wait(decoder, false);
  decoder.require({"inval"});
  return on_mbarrier(decoder.address(0),
                     [](Warp&, int, MBarrier& barrier) { barrier.is_valid = false; });
}

Handler decode_fence(Decoder& decoder) {
  ignore_scope(decoder);
  decoder.ignore(
      {"sc", "acq_rel", "acquire", "release", "gl", "mbarrier_init", "tensormap::generic"});
  if (!decoder.take("proxy") || !decoder.take("async") || decoder.take("global")) return do_nothing;
  decoder.take_shared();
  return [](Warp& warp, Mask) {
    warp.knowledge.fenced = warp.knowledge.seen;
    ++warp.knowledge.seen.times[warp.index];
    return Flow::Next;
  };
}

}  // namespace

InstructionSet barrier_instructions() {
  return {{"bar", decode_bar},
          {"barrier", decode_bar},
          {"mbarrier", decode_mbarrier},
          {"fence", decode_fence},
          {"membar", decode_fence}};
}

}  // namespace gpusim
