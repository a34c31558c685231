// Tensor cores: mma.sync for one warp, and wgmma for four.
//
// Products are summed in fp32, in order. One instruction's integer sum is below 2 ** 24, so exact.
#include <cstdio>

#include "emulator/instructions/memory.h"
#include "emulator/tensor_map.h"

namespace gpusim {
namespace {

constexpr int ROWS = 16;  // of one warp
constexpr int MAX_N = 256, MAX_K = 64;

// Turns `words` 32-bit words into their elements.
using Unpack = void (*)(const uint8_t* data, int words, float* elements);

template <int BITS, auto decode>
void unpack(const uint8_t* data, int words, float* elements) {
  for (int word = 0; word < words; ++word) {
    Bits bits = load_bits(data + 4 * word, 4);
#pragma GCC unroll 8
    for (int shift = 0; shift < 32; shift += BITS)
      *elements++ = decode(bits >> shift & low_mask(BITS));
  }
}

template <Kind KIND, int BITS>
float decode_integer(Bits bits) {
  return int64_t(extend(bits, {KIND, BITS}));
}

template <class Format>
float decode_by_table(Bits code) {
  static const std::vector<float> TABLE = [] {
    std::vector<float> table(1 << Format::WIDTH);
    for (size_t each = 0; each < table.size(); ++each) table[each] = Format::decode(each);
    return table;
  }();
  return TABLE[code];
}

float decode_e2m1(Bits code) {
  constexpr float MAGNITUDES[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return code & 8 ? -MAGNITUDES[code & 7] : MAGNITUDES[code & 7];
}

Unpack unpacker_of(Type type) {
  if (type.kind == Kind::E2M1) return unpack<4, decode_e2m1>;
  if (type.kind == Kind::TF32) return unpack<32, truncate_to_tf32>;
  if (type.kind == Kind::BFloat) return unpack<16, BFloat::decode>;
  if (type.is_narrow_float())
    return with_narrow_float(type, []<class Format>(Format) -> Unpack {
      return unpack<Format::WIDTH, decode_by_table<Format>>;
    });
  if (type == Type{Kind::Signed, 8}) return unpack<8, decode_integer<Kind::Signed, 8>>;
  if (type == Type{Kind::Unsigned, 8}) return unpack<8, decode_integer<Kind::Unsigned, 8>>;
  if (type == Type{Kind::Signed, 4}) return unpack<4, decode_integer<Kind::Signed, 4>>;
  if (type == Type{Kind::Unsigned, 4}) return unpack<4, decode_integer<Kind::Unsigned, 4>>;
  fail("its operand type is not implemented");
}

// An operand in fp32: A as [M, K], or B as [K, N].
struct Tile {
  float* elements;
  int row_stride, k_stride;  // a row is along M in A, and along N in B

  float& at(int row, int k) const { return elements[row * row_stride + k * k_stride]; }
};

// D = A B + C, for 16 rows.
struct Gemm {
  int n, k, per_word;
  bool is_integer, saturates;
  Unpack unpack_a, unpack_b;

  Gemm(Decoder& decoder, int expected_m) {
    int m = 0;
    std::sscanf(decoder.take_with_prefix(text_of('m', expected_m, 'n')).c_str(), "m%dn%dk%d", &m,
                &n, &k);
    if (m != expected_m || k > MAX_K) fail("its shape is not implemented");
    Type acc = decoder.take_type(), a = decoder.take_type(), b = decoder.take_type();
    if (acc != F32 && acc != S32) fail("its accumulator type is not implemented");
    is_integer = acc == S32;
    saturates = decoder.take("satfinite");
    per_word = 32 / a.bits;
    unpack_a = unpacker_of(a);
    unpack_b = unpacker_of(b);
  }

  // A register holds four words of K for each of 8 rows. Registers go down the rows first.
  void read_fragments(const Warp& warp, const std::vector<Slot>& slots, int row_blocks,
                      Unpack unpack, Tile tile) const {
    for (size_t index = 0; index < slots.size(); ++index) {
      uint32_t words[LANES];
      float elements[LANES * 8];
      std::ranges::copy(warp[slots[index]], words);
      unpack(reinterpret_cast<uint8_t*>(words), LANES, elements);
      int span = 4 * per_word, first_row = index % row_blocks * 8,
          first_k = index / row_blocks * span;
      for (int row = 0; row < 8; ++row)
        for (int step = 0; step < span; ++step)
          tile.at(first_row + row, first_k + step) = elements[row * span + step];
    }
  }

  // Four registers hold each 8 columns of the result. A lane has 2 columns of 2 rows, 8 apart.
  void accumulate(Warp& warp, const float* a, const float* b, const std::vector<Slot>& targets,
                  const std::vector<Slot>* addends) const {
    using Columns = float __attribute__((vector_size(32)));
    for (int block = 0; block < n / 8; ++block) {
      for (int half = 0; half < 2; ++half) {
        Columns sums[8] = {};
        for (int step = 0; step < k; ++step) {
          Columns right;
          std::memcpy(&right, &b[step * n + 8 * block], sizeof right);
#pragma GCC unroll 8
          for (int row = 0; row < 8; ++row) sums[row] += a[(8 * half + row) * k + step] * right;
        }
        float products[LANES][2];
        std::memcpy(products, sums, sizeof products);
        for (int column = 0; column < 2; ++column) {
          int index = 4 * block + 2 * half + column;
          warp[targets[index]] =
              add(products, column, addends ? warp[(*addends)[index]] : Register{});
        }
      }
    }
  }

  Register add(const float (&products)[LANES][2], int column, Register acc) const {
    int64_t least = saturates ? INT32_MIN : INT64_MIN, most = saturates ? INT32_MAX : INT64_MAX;
    if (is_integer)
      for (int lane = 0; lane < LANES; ++lane)
        acc[lane] =
            std::clamp(int64_t(int32_t(acc[lane])) + int32_t(products[lane][column]), least, most);
    else
      for (int lane = 0; lane < LANES; ++lane)
        acc[lane] = bits_of(as<float>(acc[lane]) + products[lane][column]);
    return acc;
  }
};

// NVFP4's scales for one operand: a row has four unsigned e4m3 bytes, one for each 16 of K.
struct BlockScales {
  Slot bytes, selector;
  int rows;

  // The operand after the bytes is {byte, thread}, and with four scales the byte is always 0.
  BlockScales(Decoder& decoder, size_t operand, int rows)
      : bytes(decoder.source(operand)), selector(decoder.sources(operand + 1).at(1)), rows(rows) {}

  // Of each four lanes, the selected one holds a row of B. A selected pair holds two of A, 8 apart.
  void apply(const Warp& warp, Tile tile) const {
    for (int row = 0; row < rows; ++row) {
      int lane = row % 8 * 4 + (warp[selector][0] * (rows / 8) + row / 8) % 4;
      for (int k = 0; k < 64; ++k)
        tile.at(row, k) *= decode_by_table<E4M3>(warp[bytes][lane] >> k / 16 * 8 & 127);
    }
  }
};

Handler decode_mma(Decoder& decoder) {
  decoder.require({"sync", "aligned", "row", "col"});
  decoder.need_whole_warp();
  Gemm gemm(decoder, ROWS);
  Type acc = decoder.take_type();
  if (acc != (gemm.is_integer ? S32 : F32)) fail("its accumulator type is not implemented");
  std::vector<Slot> a = decoder.sources(1), b = decoder.sources(2), c = decoder.sources(3, acc);
  std::vector<BlockScales> scales;
  if (decoder.take("block_scale")) {
    decoder.require({"kind::mxf4nvf4", "scale_vec::4X", "ue4m3"});
    scales = {{decoder, 4, ROWS}, {decoder, 6, 8}};
  }
  return [=, d = decoder.targets(0)](Warp& warp, Mask) {
    float left[ROWS * MAX_K], right[MAX_K * 8];
    gemm.read_fragments(warp, a, 2, gemm.unpack_a, {left, gemm.k, 1});
    gemm.read_fragments(warp, b, 1, gemm.unpack_b, {right, 1, 8});
    if (!scales.empty()) {
      scales[0].apply(warp, {left, gemm.k, 1});
      scales[1].apply(warp, {right, 1, 8});
    }
    gemm.accumulate(warp, left, right, d, &c);
    return Flow::Next;
  };
}

// A wgmma operand in shared memory, as its 64-bit descriptor gives it.
struct SharedMatrix {
  uint32_t start, leading_offset, stride_offset, swizzle_bytes;

  explicit SharedMatrix(Bits descriptor)
      : start((descriptor & 0x3fff) << 4),
        leading_offset((descriptor >> 16 & 0x3fff) << 4),
        stride_offset((descriptor >> 32 & 0x3fff) << 4),
        swizzle_bytes(descriptor >> 62 ? 256 >> (descriptor >> 62) : 0) {
    if (descriptor >> 49 & 7) fail("a wgmma descriptor's base offset is not implemented");
  }

  // Of the 16 bytes that run along K from `chunk` (0 or 1) in `row`.
  uint32_t k_major_address(uint32_t row, uint32_t chunk) const {
    uint32_t within = swizzle_bytes ? row % 8 * swizzle_bytes + 16 * chunk
                                    : row % 8 * 16 + chunk * leading_offset;
    return swizzle(start + row / 8 * stride_offset + within, swizzle_bytes);
  }

  // Of the 16 bytes that hold rows 8 * chunk to 8 * chunk + 7 at `k`.
  uint32_t transposed_address(uint32_t chunk, uint32_t k) const {
    if (!swizzle_bytes) return start + chunk * stride_offset + k % 8 * 16 + k / 8 * leading_offset;
    uint32_t along_rows = 16 * chunk % swizzle_bytes + 16 * chunk / swizzle_bytes * leading_offset;
    return swizzle(start + along_rows + k % 8 * swizzle_bytes + k / 8 * stride_offset,
                   swizzle_bytes);
  }
};

struct Wgmma {
  Gemm gemm;
  std::vector<Slot> acc, a;  // `a` is one descriptor, or four registers
  Slot b, keeps_acc;
  bool transposes_a = false, transposes_b = false;

  Flow operator()(Warp& warp, Mask) const {
    if (warp.rendezvous == Warp::Running) arrive(warp);
    if (warp.rendezvous != Warp::Released) return Flow::Blocked;
    warp.rendezvous = Warp::Running;
    return Flow::Next;
  }

  // The last of the four warps to arrive multiplies for all of them.
  void arrive(Warp& warp) const {
    Program& program = *warp.program;
    warp.rendezvous = Warp::Arrived;
    if (++program.warps_at_wgmma[warp.index / 4] < 4) return;
    program.warps_at_wgmma[warp.index / 4] = 0;
    std::span<Warp> group(&program.warps[warp.index / 4 * 4], 4);
    Knowledge common = warp.knowledge;
    Access access;
    for (Warp& member : group) {
      if (member.pc != warp.pc) fail("the warps of a warp group are at different wgmmas");
      common.intersect(member.knowledge);
      access = member.wgmma.issue();
      member.rendezvous = Warp::Released;
      for (Slot slot : acc) member.wgmma_writing[slot] = access.time;
    }
    auto read = [&](uint32_t address) { return program.shared.read(address, 16, access, common); };
    float left[4 * ROWS * MAX_K], right[MAX_K * MAX_N];
    read_matrix(warp[b][0], gemm.n, transposes_b, gemm.unpack_b, {right, 1, gemm.n}, read);
    if (a.size() == 1)
      read_matrix(warp[a[0]][0], 4 * ROWS, transposes_a, gemm.unpack_a, {left, gemm.k, 1}, read);
    for (Warp& member : group) {
      float* rows = left + member.index % 4 * ROWS * gemm.k;
      if (a.size() > 1) gemm.read_fragments(member, a, 2, gemm.unpack_a, {rows, gemm.k, 1});
      gemm.accumulate(member, rows, right, acc, member[keeps_acc][0] & 1 ? &acc : nullptr);
    }
  }

  template <class Read>
  void read_matrix(Bits descriptor, int rows, bool is_transposed, Unpack unpack, Tile tile,
                   Read read) const {
    SharedMatrix matrix(descriptor);
    int per_chunk = gemm.k / 2;
    float elements[16];
    for (int chunk = 0; chunk < 2 * rows; ++chunk) {
      if (is_transposed) {
        unpack(read(matrix.transposed_address(chunk / 16, chunk % 16)), 4, elements);
        for (int row = 0; row < 8; ++row) tile.at(chunk / 16 * 8 + row, chunk % 16) = elements[row];
      } else {
        unpack(read(matrix.k_major_address(chunk / 2, chunk % 2)), 4, elements);
        for (int k = 0; k < per_chunk; ++k)
          tile.at(chunk / 2, chunk % 2 * per_chunk + k) = elements[k];
      }
    }
  }
};

Handler decode_wgmma(Decoder& decoder) {
  decoder.require({"sync", "aligned"});
  decoder.need_whole_warp();
  if (decoder.take("fence")) return do_nothing;
  if (decoder.take("commit_group"))
    return [](Warp& warp, Mask) { return warp.wgmma.commit(), Flow::Next; };
  if (decoder.take("wait_group"))
    return [may_remain = decoder.literal(0)](Warp& warp, Mask) {
      return warp.wgmma.wait(may_remain, warp.knowledge), Flow::Next;
    };
  decoder.require({"mma_async"});
  Wgmma wgmma{Gemm(decoder, 4 * ROWS), decoder.sources(0), decoder.sources(1), decoder.source(2),
              decoder.source(3, PREDICATE)};
  // Then come A's and B's signs, and for 16-bit types whether each is transposed.
  size_t count = decoder.num_operands();
  if (count > 4 && (decoder.literal(4) != 1 || decoder.literal(5) != 1))
    fail("negated operands are not implemented");
  wgmma.transposes_a = count == 8 && decoder.literal(6);
  wgmma.transposes_b = count > 6 && decoder.literal(count - 1);
  return wgmma;
}

}  // namespace

InstructionSet matrix_instructions() { return {{"mma", decode_mma}, {"wgmma", decode_wgmma}}; }

}  // namespace gpusim
