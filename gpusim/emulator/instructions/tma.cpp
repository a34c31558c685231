// TMA copies of tiles, and the instructions that build their descriptors on the device.
#include "emulator/instructions/memory.h"
#include "emulator/tensor_map.h"

namespace gpusim {

uint32_t TensorMap::element_bytes() const {
  // u8, u16, u32, s32, u64, s64, f16, f32, f32.ftz, f64, bf16
  static constexpr uint32_t BYTES[] = {1, 2, 4, 4, 8, 8, 2, 4, 4, 8, 2};
  if (elemtype >= std::size(BYTES)) fail("TMA element type ", elemtype, " is not implemented");
  return BYTES[elemtype];
}

void TensorMap::check() const {
  auto require = [](bool holds, const char* rule) {
    if (!holds) fail("invalid TMA descriptor: ", rule);
  };
  require(rank < 5, "it must have 1 to 5 dimensions");
  require(global_address % 16 == 0, "its address must be a multiple of 16");
  require(swizzle_mode <= 3, "its swizzle must be of 32, 64 or 128 bytes");
  uint32_t row_bytes = box_dim[0] * element_bytes();
  require(row_bytes % 16 == 0, "a row of its box must be a multiple of 16 bytes");
  require(!swizzle_mode || row_bytes <= swizzle_bytes(), "a row of its box must fit the swizzle");
  for (uint32_t dim = 0; dim <= rank; ++dim) {
    require(global_dim[dim] > 0, "its tensor must not be empty");
    require(box_dim[dim] > 0 && box_dim[dim] <= 256, "its box must have sides of 1 to 256");
    require(!dim || (global_stride[dim - 1] % 16 == 0 && global_stride[dim - 1] >> 40 == 0),
            "its strides must be multiples of 16 bytes, below 2 ** 40");
    if (element_stride[dim] != 1) fail("TMA element strides are not implemented");
  }
  if (interleave_layout || fill_mode) fail("TMA interleaving and NaN padding are not implemented");
}

namespace {

// Calls visit(shared address, global address, bytes inside the tensor) for each 16 bytes of a box.
template <class Visit>
void for_each_chunk(const TensorMap& map, const int32_t* corner, uint32_t tile, Visit visit) {
  int64_t element_bytes = map.element_bytes(), row_bytes = map.box_dim[0] * element_bytes, rows = 1;
  int64_t first_byte = corner[0] * element_bytes, end_byte = map.global_dim[0] * element_bytes;
  if (tile % 128) fail("a TMA tile in shared memory must be aligned to 128 bytes");
  if (first_byte % 16) fail("a TMA box must start at a multiple of 16 bytes");
  for (uint32_t dim = 1; dim <= map.rank; ++dim) rows *= map.box_dim[dim];
  for (int64_t row = 0; row < rows; ++row) {
    uint64_t start = map.global_address;
    bool is_inside = true;
    for (int64_t dim = 1, rest = row; dim <= map.rank; rest /= map.box_dim[dim++]) {
      int64_t index = corner[dim] + rest % map.box_dim[dim];
      is_inside &= index >= 0 && index < map.global_dim[dim];
      start += index * map.global_stride[dim - 1];
    }
    for (int64_t byte = first_byte; byte < first_byte + row_bytes; byte += 16, tile += 16) {
      int64_t real = is_inside && byte >= 0 ? std::clamp<int64_t>(end_byte - byte, 0, 16) : 0;
      visit(swizzle(tile, map.swizzle_bytes()), start + byte, real);
    }
  }
}

void load_box(Warp& warp, const TensorMap& map, const int32_t* corner, uint32_t tile,
              MBarrier& barrier) {
  Program& program = *warp.program;
  Access access{barrier.tma_agent, ++barrier.tma_loads};
  int64_t bytes = 0;
  for_each_chunk(map, corner, tile, [&](uint32_t shared, uint64_t global, size_t real) {
    uint8_t data[16] = {};
    if (real) std::memcpy(data, program.launch->memory.read(global, real, 16), real);
    program.shared.write(shared, data, 16, access, warp.knowledge);
    bytes += 16;
  });
  barrier.gathered.seen.learn(access);
  barrier.update(0, -bytes);
}

void store_box(Warp& warp, const TensorMap& map, const int32_t* corner, uint32_t tile) {
  Program& program = *warp.program;
  Access access = warp.tma_stores.issue();
  for_each_chunk(map, corner, tile, [&](uint32_t shared, uint64_t global, size_t real) {
    const uint8_t* data = program.shared.read(shared, 16, access, warp.knowledge);
    if (real) std::memcpy(program.launch->memory.write(global, real, 16), data, real);
  });
  ++global_changes;
}

Handler decode_replace(Decoder& decoder) {
  static const std::map<std::string, size_t> FIELDS{
#define FIELD(name) {#name, offsetof(TensorMap, name)}
      FIELD(global_address),    FIELD(global_stride), FIELD(global_dim), FIELD(box_dim),
      FIELD(element_stride),    FIELD(rank),          FIELD(elemtype),   FIELD(swizzle_mode),
      FIELD(interleave_layout), FIELD(fill_mode)};
#undef FIELD
  decoder.require({"tile", "shared::cta", "b1024"});
  auto field =
      std::ranges::find_if(FIELDS, [&](auto& each) { return decoder.take(each.first.c_str()); });
  if (field == FIELDS.end()) fail("its field is not implemented");
  uint32_t bytes = decoder.take_type().bytes();
  Address address = decoder.address(0);
  address.offset += field->second + (decoder.num_operands() == 3 ? decoder.literal(1) * bytes : 0);
  return [=, value = decoder.source(decoder.num_operands() - 1)](Warp& warp, Mask active) {
    for_each_lane(active, [&](int lane) {
      warp.program->shared.write(address.shared(warp, lane), &warp[value][lane], bytes, warp.now(),
                                 warp.knowledge);
    });
    return Flow::Next;
  };
}

// Copies a finished descriptor from shared to global memory.
Handler decode_publish(Decoder& decoder) {
  decoder.require({"global", "shared::cta", "tensormap::generic", "release", "sync", "aligned"});
  ignore_scope(decoder);
  decoder.need_whole_warp();
  return [to = decoder.address(0), from = decoder.address(1)](Warp& warp, Mask) {
    uint8_t* target = warp.program->launch->memory.write(to.global(warp, 0), 128);
    for (int at = 0; at < 128; at += 16) {
      uint32_t source = from.shared(warp, 0) + at;
      std::memcpy(target + at, warp.program->shared.read(source, 16, warp.now(), warp.knowledge),
                  16);
    }
    return Flow::Next;
  };
}

Handler decode_tensormap(Decoder& decoder) {
  if (decoder.take("replace")) return decode_replace(decoder);
  decoder.require({"cp_fenceproxy"});
  return decode_publish(decoder);
}

}  // namespace

Handler decode_tma(Decoder& decoder) {
  decoder.require({"tensor", "global"});
  decoder.ignore({"1d", "2d", "3d", "4d", "5d", "tile", "bulk_group"});
  decoder.take_shared();
  ignore_cache_hints(decoder);
  bool is_load = decoder.take("mbarrier::complete_tx::bytes");
  Address tile = decoder.address(is_load ? 0 : 1), barrier = is_load ? decoder.address(2) : tile;
  std::vector<Slot> tensor = decoder.sources(is_load ? 1 : 0);  // the descriptor, then coordinates
  return [=](Warp& warp, Mask active) {
    for_each_lane(active, [&](int lane) {
      TensorMap map;
      std::memcpy(&map, warp.program->launch->memory.read(warp[tensor[0]][lane], 128, 64),
                  sizeof map);
      map.check();
      if (map.rank + 2 != tensor.size())
        fail("the TMA descriptor has ", map.rank + 1, " dimensions");
      int32_t corner[5];
      for (uint32_t dim = 0; dim <= map.rank; ++dim) corner[dim] = warp[tensor[1 + dim]][lane];
      if (!is_load) return store_box(warp, map, corner, tile.shared(warp, lane));
      load_box(warp, map, corner, tile.shared(warp, lane),
               warp.program->mbarrier_at(barrier.shared(warp, lane), warp));
    });
    return Flow::Next;
  };
}

InstructionSet tensor_map_instructions() { return {{"tensormap", decode_tensormap}}; }

}  // namespace gpusim
