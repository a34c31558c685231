// Loads and stores.
#include "emulator/instructions/memory.h"

namespace gpusim {
namespace {

enum class StateSpace { Global, Shared, Local, Parameter };

StateSpace take_space(Decoder& decoder) {
  if (decoder.take_shared()) return StateSpace::Shared;
  if (decoder.take("local")) return StateSpace::Local;
  if (decoder.take("param")) return StateSpace::Parameter;
  decoder.ignore({"global"});
  return StateSpace::Global;
}

uint8_t* local_bytes(Warp& warp, int lane, uint64_t offset, size_t bytes) {
  size_t frame = warp.local_memory.size() / LANES;
  if (offset > frame || offset + bytes > frame) fail("local memory access out of bounds");
  return &warp.local_memory[lane * frame + offset];
}

Handler decode_ld(Decoder& decoder) {
  StateSpace space = take_space(decoder);
  bool is_poll = !decoder.take_one_of({"volatile", "relaxed", "acquire"}).empty();
  ignore_scope(decoder);
  ignore_cache_hints(decoder);
  decoder.ignore({"v2", "v4", "v8"});
  Type type = decoder.take_type();
  Address address = decoder.address(1);
  std::vector<Slot> targets = decoder.targets(0);
  int element_bytes = type.bytes(), bytes = element_bytes * targets.size();
  return [=](Warp& warp, Mask active) {
    Program& program = *warp.program;
    auto locate = [&](int lane) -> const uint8_t* {
      uint64_t at = address.global(warp, lane);
      if (space == StateSpace::Global) return program.launch->memory.read(at, bytes);
      if (space == StateSpace::Shared)
        return program.shared.read(at, bytes, warp.now(), warp.knowledge);
      if (space == StateSpace::Local) return local_bytes(warp, lane, at, bytes);
      return static_cast<uint8_t*>(program.launch->parameters.get()) + at;
    };
    const uint8_t* data = nullptr;
    Bits latest_address = 0;
    for_each_lane(active, [&](int lane) {
      // Neighbours often read the same shared memory, and one check does for all of them.
      bool is_repeat =
          data && space == StateSpace::Shared && warp[address.base][lane] == latest_address;
      latest_address = warp[address.base][lane];
      if (!is_repeat) data = locate(lane);
      for (size_t index = 0; index < targets.size(); ++index)
        warp[targets[index]][lane] =
            extend(load_bits(data + index * element_bytes, element_bytes), type);
    });
    return is_poll && space == StateSpace::Global ? Flow::Yield : Flow::Next;
  };
}

Handler decode_st(Decoder& decoder) {
  StateSpace space = take_space(decoder);
  decoder.ignore({"volatile", "relaxed", "release", "v2", "v4", "v8"});
  ignore_scope(decoder);
  ignore_cache_hints(decoder);
  Type type = decoder.take_type();
  if (space == StateSpace::Parameter) return do_nothing;  // an argument of a failed assertion
  Address address = decoder.address(0);
  std::vector<Slot> sources = decoder.sources(1, type);
  int element_bytes = type.bytes(), bytes = element_bytes * sources.size();
  return [=](Warp& warp, Mask active) {
    Program& program = *warp.program;
    for_each_lane(active, [&](int lane) {
      uint64_t at = address.global(warp, lane);
      uint8_t staged[32];
      uint8_t* data = space == StateSpace::Global  ? program.launch->memory.write(at, bytes)
                      : space == StateSpace::Local ? local_bytes(warp, lane, at, bytes)
                                                   : staged;
      for (size_t index = 0; index < sources.size(); ++index)
        store_bits(data + index * element_bytes, warp[sources[index]][lane], element_bytes);
      if (data == staged) program.shared.write(at, staged, bytes, warp.now(), warp.knowledge);
    });
    global_changes += space == StateSpace::Global;
    return Flow::Next;
  };
}

// Lanes 8m to 8m + 7 give the addresses of matrix m's rows. A lane holds two neighbouring elements
// of each matrix, or of its transpose.
Handler decode_matrix_move(Decoder& decoder) {
  decoder.require({"sync", "aligned", "m8n8", "b16"});
  decoder.ignore({"x1", "x2", "x4"});
  decoder.take_shared();
  decoder.need_whole_warp();
  bool is_load = decoder.name() == "ldmatrix", transposes = decoder.take("trans");
  Address address = decoder.address(is_load ? 1 : 0);
  std::vector<Slot> slots = is_load ? decoder.targets(0) : decoder.sources(1);
  return [=](Warp& warp, Mask) {
    SharedMemory& shared = warp.program->shared;
    uint16_t matrices[4][8][8];
    auto element = [&](int matrix, int lane, int half) -> uint16_t& {
      int row = lane / 4, column = lane % 4 * 2 + half;
      return transposes ? matrices[matrix][column][row] : matrices[matrix][row][column];
    };
    int rows = 8 * slots.size();
    for (int row = 0; is_load && row < rows; ++row) {
      const uint8_t* data = shared.read(address.shared(warp, row), 16, warp.now(), warp.knowledge);
      std::memcpy(matrices[row / 8][row % 8], data, 16);
    }
    for (size_t matrix = 0; matrix < slots.size(); ++matrix) {
      for (int lane = 0; lane < LANES; ++lane) {
        uint16_t &low = element(matrix, lane, 0), &high = element(matrix, lane, 1);
        Bits& pair = warp[slots[matrix]][lane];
        if (is_load)
          pair = Bits(high) << 16 | low;
        else
          low = pair, high = pair >> 16;
      }
    }
    for (int row = 0; !is_load && row < rows; ++row)
      shared.write(address.shared(warp, row), matrices[row / 8][row % 8], 16, warp.now(),
                   warp.knowledge);
    return Flow::Next;
  };
}

Handler decode_createpolicy(Decoder& decoder) {
  decoder.require({"fractional", "b64"});
  ignore_cache_hints(decoder);
  return lanewise([] { return 0; }, decoder.target(0));
}

Handler decode_prefetch(Decoder& decoder) {
  decoder.ignore({"global", "param", "tensormap", "L1", "L2"});
  ignore_cache_hints(decoder);
  return do_nothing;
}

}  // namespace

InstructionSet memory_instructions() {
  return {{"ld", decode_ld},
          {"st", decode_st},
          {"ldmatrix", decode_matrix_move},
          {"stmatrix", decode_matrix_move},
          {"createpolicy", decode_createpolicy},
          {"prefetch", decode_prefetch}};
}

}  // namespace gpusim
