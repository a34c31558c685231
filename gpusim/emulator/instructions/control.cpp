// Branches, exits, and hints that change no result.
#include "emulator/decoder.h"

namespace gpusim {
namespace {

Handler decode_bra(Decoder& decoder) {
  decoder.ignore({"uni"});
  return [target = decoder.ptx().labels.at(decoder.items(0)[0])](Warp& warp, Mask active) {
    if (target <= warp.pc) warp.spin.note_iteration(warp.pc, warp.registers);
    warp.jump(target, active);
    return Flow::Jumped;
  };
}

Handler decode_brx(Decoder& decoder) {
  decoder.ignore({"idx", "uni"});
  std::vector<int> targets;
  for (const std::string& label : decoder.ptx().branch_tables.at(decoder.items(1)[0]))
    targets.push_back(decoder.ptx().labels.at(label));
  return [=, index = decoder.source(0)](Warp& warp, Mask active) {
    for_each_lane(active, [&](int lane) {
      uint32_t choice = warp[index][lane];
      if (choice >= targets.size()) fail("the branch table has no entry ", choice);
      warp.jump(targets[choice], 1u << lane);
    });
    return Flow::Jumped;
  };
}

Handler decode_exit(Decoder&) {
  return [](Warp&, Mask) { return Flow::Jumped; };
}

Handler decode_trap(Decoder&) {
  return [](Warp&, Mask) -> Flow { fail("the kernel traps"); };
}

Handler decode_call(Decoder& decoder) {
  decoder.ignore({"uni"});
  if (decoder.items(0)[0] != "__assertfail") fail("calls are not implemented");
  return [](Warp&, Mask) -> Flow { fail("device-side assert triggered"); };
}

// Launches never overlap here, and registers never run out.
Handler decode_hint(Decoder& decoder) {
  decoder.ignore({"wait", "launch_dependents", "inc", "dec", "sync", "aligned", "u32"});
  return do_nothing;
}

Handler decode_nanosleep(Decoder& decoder) {
  decoder.require({"u32"});
  return [](Warp&, Mask) { return Flow::Yield; };
}

}  // namespace

InstructionSet control_instructions() {
  return {{"bra", decode_bra},
          {"brx", decode_brx},
          {"ret", decode_exit},
          {"exit", decode_exit},
          {"trap", decode_trap},
          {"call", decode_call},
          {"setmaxnreg", decode_hint},
          {"griddepcontrol", decode_hint},
          {"nanosleep", decode_nanosleep}};
}

}  // namespace gpusim
