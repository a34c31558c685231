// cp.async, and the groups that it and TMA stores are waited for in.
#include "emulator/instructions/memory.h"

namespace gpusim {
namespace {

// Copies `size` bytes, of which those past the optional source size are zeros.
Handler decode_copy(Decoder& decoder) {
  if (!decoder.take_shared() || !decoder.take("global")) fail("it must copy global to shared");
  ignore_cache_hints(decoder);
  Address to = decoder.address(0), from = decoder.address(1);
  uint32_t bytes = decoder.literal(2);
  Slot source_size = decoder.source(decoder.num_operands() > 3 ? 3 : 2);
  return [=](Warp& warp, Mask active) {
    Program& program = *warp.program;
    Access access = warp.cp_async.issue();
    for_each_lane(active, [&](int lane) {
      uint8_t data[16] = {};
      uint32_t real = warp[source_size][lane];
      if (real > bytes) fail("cp.async reads ", real, " bytes to copy ", bytes);
      if (real)
        std::memcpy(data, program.launch->memory.read(from.global(warp, lane), real, bytes), real);
      program.shared.write(to.shared(warp, lane), data, bytes, access, warp.knowledge);
    });
    return Flow::Next;
  };
}

// Arrives once this warp's copies so far are over.
Handler decode_arrival(Decoder& decoder) {
  decoder.require({"arrive", "b64"});
  decoder.take_shared();
  int arrivals = decoder.take("noinc");  // otherwise it first adds one to those that are pending
  return [=, address = decoder.address(0)](Warp& warp, Mask active) {
    for_each_lane(active, [&](int lane) {
      MBarrier& barrier = warp.program->mbarrier_at(address.shared(warp, lane), warp);
      barrier.gathered.seen.learn({warp.cp_async.agent, warp.cp_async.issued});
      barrier.update(arrivals, 0);
    });
    return Flow::Next;
  };
}

Handler decode_cp(Decoder& decoder) {
  decoder.require({"async"});
  bool is_bulk = decoder.take("bulk");
  AsyncQueue Warp::* queue = is_bulk ? &Warp::tma_stores : &Warp::cp_async;
  if (decoder.take("commit_group"))
    return [=](Warp& warp, Mask) { return (warp.*queue).commit(), Flow::Next; };
  if (std::string wait = decoder.take_one_of({"wait_group", "wait_all"}); !wait.empty()) {
    decoder.ignore({"read"});
    bool commits = wait == "wait_all";
    return [=, may_remain = commits ? 0 : decoder.literal(0)](Warp& warp, Mask) {
      if (commits) (warp.*queue).commit();
      (warp.*queue).wait(may_remain, warp.knowledge);
      return Flow::Next;
    };
  }
  if (is_bulk) return decode_tma(decoder);
  return decoder.take("mbarrier") ? decode_arrival(decoder) : decode_copy(decoder);
}

}  // namespace

InstructionSet copy_instructions() { return {{"cp", decode_cp}}; }

}  // namespace gpusim
