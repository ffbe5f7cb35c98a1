// The tensor cores, for 16-bit or E4M3 operands and float32 sums, and the moves of their matrices.
//
// Each warp of a wgmma computes its own 16 rows, at once: NVRTC's PTX copies accumulators that are in flight,
// and leaves it to the assembler to remove the copies. The wait then checks that shared memory still holds
// the operands, since the hardware may read them until then.
#include <cstring>

#include "floats.hpp"
#include "instructions.hpp"

namespace foveal::simulator {
namespace {

constexpr int kDepth = 16;

using Quad = float __attribute__((vector_size(16)));
using HalfWarp = float __attribute__((vector_size(64)));

/// A 16 x 16 left operand. Element [h][k] holds column k of row 8 h + lane / 4, for each half of the lanes.
struct Left {
  HalfWarp at[2][kDepth][2];

  void set(int row, int k, float value) {
    const Quad quad = {value, value, value, value};
    std::memcpy(reinterpret_cast<std::byte*>(at[row / 8][k]) + row % 8 * sizeof quad, &quad, sizeof quad);
  }
};

/// A 16 x 8 right operand. Element [e][k] holds row k of column 2 (lane % 4) + e.
struct Right {
  Quad at[2][kDepth];

  void set(int column, int k, float value) { at[column % 2][k][column / 2] = value; }
};

/// Four registers of results. `from` is null where the product replaces them.
void multiply(Warp& warp, const Left& a, const Right& b, const Operand* to, const Operand* from) {
  HalfWarp sums[4][2] = {};
  for (int i = 0; from != nullptr && i < 4; ++i) std::memcpy(sums[i], &warp.row(from[i]), sizeof(Row));
  for (int k = 0; k < kDepth; ++k) {
    for (int i = 0; i < 4; ++i) {
      const Quad quad = b.at[i % 2][k];
      const HalfWarp columns =
          __builtin_shufflevector(quad, quad, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3);
      for (int half = 0; half < 2; ++half) sums[i][half] += a.at[i / 2][k][half] * columns;
    }
  }
  for (int i = 0; i < 4; ++i) std::memcpy(warp.row(to[i]).data(), sums[i], sizeof(Row));
}

/// Calls `set(i, k, value)` for an 8 x 8 matrix in a register, where k counts from `first_k`.
template <class Format, class Set>
void unpack(const Row& words, int first_k, Set set) {
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int e = 0; e < 2; ++e)
      set(lane / 4, first_k + lane % 4 * 2 + e, Format::decode(words[lane] >> 16 * e));
  }
}

template <class Format>
void read_left(Warp& warp, const std::vector<Operand>& registers, Left& a) {
  for (int r = 0; r < 4; ++r)
    unpack<Format>(warp.row(registers[r]), r / 2 * 8,
                   [&](int i, int k, float x) { a.set(r % 2 * 8 + i, k, x); });
}

/// Whether the whole warp has arrived at an instruction that needs every lane.
bool is_whole(Warp& warp, Mask lanes) {
  if (!warp.gather()) return false;
  if (lanes != kAllLanes) throw Fault("only part of a warp runs a matrix instruction");
  return true;
}

template <class Format>
Action mma(const Instruction& in) {
  return [arguments = in.arguments](Warp& warp, Mask lanes) {
    if (!is_whole(warp, lanes)) return;
    Left a;
    Right b;
    read_left<Format>(warp, arguments[1].items, a);
    for (int r = 0; r < 2; ++r)
      unpack<Format>(warp.row(arguments[2].items[r]), 8 * r, [&](int n, int k, float x) { b.set(n, k, x); });
    multiply(warp, a, b, arguments[0].items.data(), arguments[3].items.data());
  };
}

/// Rows of a wgmma's left operand, or columns of its right one, in shared memory.
class SharedOperand {
 public:
  SharedOperand(Warp& warp, const Operand& descriptor, bool is_transposed)
      : cta_(&warp.cta), is_transposed_(is_transposed) {
    const Values values = warp.read(descriptor);
    const u64 bits = values[0];
    for (const u64 value : values) {
      if (value != bits) throw Fault("the lanes disagree about a matrix descriptor");
    }
    if ((bits >> 49 & 7) != 0) throw Fault("the base offset of a matrix descriptor is not simulated");
    start_ = (bits & 0x3fff) * 16;
    leading_ = (bits >> 16 & 0x3fff) * 16;
    stride_ = (bits >> 32 & 0x3fff) * 16;
    row_bytes_ = bits >> 62 == 0 ? 16 : 256 >> (bits >> 62);
  }

  /// Calls `set(i, k, value)` for the rows or columns 8 `block` + i.
  template <class Format, class Set>
  void read(u32 block, Set set) const {
    for (int chunk = 0; chunk < 16; ++chunk) {
      std::array<u16, 8> values;
      std::memcpy(values.data(), chunk_at(block, chunk), sizeof values);
      if (is_transposed_) {
        for (int i = 0; i < 8; ++i) set(i, chunk, Format::decode(values[i]));
      } else {
        for (int k = 0; k < 8; ++k) set(chunk % 8, chunk / 8 * 8 + k, Format::decode(values[k]));
      }
    }
  }

  u64 checksum(u32 first_block, u32 blocks) const {
    u64 sum = 0;
    for (u32 chunk = 0; chunk < 16 * blocks; ++chunk) {
      std::array<u64, 2> words;
      std::memcpy(words.data(), chunk_at(first_block + chunk / 16, chunk % 16), sizeof words);
      sum = sum * 9 + words[0] * 3 + words[1];
    }
    return sum;
  }

 private:
  // Each eight chunks of a block are an 8 x 8 core matrix.
  const std::byte* chunk_at(u32 block, u32 chunk) const {
    u32 offset = chunk % 8 * row_bytes_;
    if (row_bytes_ == 16) {
      offset += block * stride_ + chunk / 8 * leading_;
    } else if (is_transposed_) {
      offset += (block * 16 >> std::countr_zero(row_bytes_)) * leading_ + (block * 16 & (row_bytes_ - 1)) +
                chunk / 8 * stride_;
    } else {
      offset += block * stride_ + chunk / 8 * 16;
    }
    return cta_->access(swizzled(start_ + offset, row_bytes_), 16);
  }

  Cta* cta_;
  bool is_transposed_;
  u32 start_;
  u32 leading_;
  u32 stride_;
  u32 row_bytes_;
};

void watch(Warp& warp, const SharedOperand& operand, u32 first_block, u32 blocks) {
  warp.products.add([=, before = operand.checksum(first_block, blocks)] {
    if (operand.checksum(first_block, blocks) != before)
      throw Fault("shared memory was overwritten while a wgmma could still read it");
  });
}

/// The second of the two in 16 bits.
struct UpperE4M3 {
  static float decode(u64 bits) { return E4M3::decode(bits >> 8); }
};

template <class Format>
Action wgmma(const Instruction& in) {
  const bool a_is_shared = in.arguments.at(1).items.size() == 1;
  if (in.operand(4).constant != 1 || in.operand(5).constant != 1) return {};
  const bool transposes_a = a_is_shared && in.operand(6).constant == 1;
  const bool transposes_b = in.operand(a_is_shared ? 7 : 6).constant == 1;
  return [=, arguments = in.arguments](Warp& warp, Mask lanes) {
    if (!is_whole(warp, lanes)) return;
    Left a;
    if (a_is_shared) {
      const SharedOperand left(warp, arguments[1].items[0], transposes_a);
      const u32 first = warp.index % 4 * 2;
      for (int h = 0; h < 2; ++h)
        left.read<Format>(first + h, [&](int i, int k, float x) { a.set(8 * h + i, k, x); });
      watch(warp, left, first, 2);
    } else {
      read_left<Format>(warp, arguments[1].items, a);
    }
    const SharedOperand right(warp, arguments[2].items[0], transposes_b);
    const std::vector<Operand>& sums = arguments[0].items;
    const bool accumulates = warp.test(arguments[3].items[0]) != 0;
    for (u32 block = 0; block < sums.size() / 4; ++block) {
      Right b;
      right.read<Format>(block, [&](int n, int k, float x) { b.set(n, k, x); });
      multiply(warp, a, b, &sums[4 * block], accumulates ? &sums[4 * block] : nullptr);
    }
    watch(warp, right, 0, sums.size() / 4);
  };
}

/// The hardware keeps fewer bits of these sums than this does.
Action wgmma_e4m3(const Instruction& in) {
  if (in.arguments.at(1).items.size() != 1 || in.operand(4).constant != 1 || in.operand(5).constant != 1)
    return {};
  return [arguments = in.arguments](Warp& warp, Mask lanes) {
    if (!is_whole(warp, lanes)) return;
    const SharedOperand left(warp, arguments[1].items[0], false);
    const SharedOperand right(warp, arguments[2].items[0], false);
    const std::vector<Operand>& sums = arguments[0].items;
    const u32 first = warp.index % 4 * 2;
    const auto multiply_bytes = [&]<class Byte>(Byte /*which*/, bool accumulates) {
      Left a;
      for (int h = 0; h < 2; ++h)
        left.read<Byte>(first + h, [&](int i, int k, float x) { a.set(8 * h + i, k, x); });
      for (u32 block = 0; block < sums.size() / 4; ++block) {
        Right b;
        right.read<Byte>(block, [&](int n, int k, float x) { b.set(n, k, x); });
        multiply(warp, a, b, &sums[4 * block], accumulates ? &sums[4 * block] : nullptr);
      }
    };
    multiply_bytes(E4M3{}, warp.test(arguments[3].items[0]) != 0);
    multiply_bytes(UpperE4M3{}, true);
    watch(warp, left, first, 2);
    watch(warp, right, 0, sums.size() / 4);
  };
}

/// ldmatrix and stmatrix.
Action move_matrices(Instruction& in) {
  const bool loads = in.name == "ldmatrix";
  in.take_any({"x1", "x2", "x4"});
  return [loads, transposes = in.take("trans"), space = take_space(in),
          address = in.arguments.at(loads ? 1 : 0),
          registers = in.arguments.at(loads ? 0 : 1).items](Warp& warp, Mask lanes) {
    if (!is_whole(warp, lanes)) return;
    std::array<std::byte*, kLanes> rows{};
    for (int lane = 0; lane < 8 * std::ssize(registers); ++lane)
      rows[lane] = warp.access(space, warp.address(address, lane), 16, 16, lane);
    for (std::size_t m = 0; m < registers.size(); ++m) {
      auto* halves = reinterpret_cast<std::byte*>(warp.row(registers[m]).data());
      for (int i = 0; i < 64; ++i) {
        std::byte* element = transposes ? rows[8 * m + i % 8] + i / 8 * 2 : rows[8 * m + i / 8] + i % 8 * 2;
        std::memcpy(loads ? halves + 2 * i : element, loads ? element : halves + 2 * i, 2);
      }
    }
    if (!loads) ++warp.grid.effects;
  };
}

Action transpose_matrix(const Instruction& in) {
  return
      [to = in.arguments.at(0).items.at(0), from = in.arguments.at(1).items.at(0)](Warp& warp, Mask lanes) {
        if (!is_whole(warp, lanes)) return;
        std::array<u16, 64> rows;
        std::array<u16, 64> columns;
        std::memcpy(rows.data(), warp.row(from).data(), sizeof rows);
        for (int i = 0; i < 64; ++i) columns[i] = rows[i % 8 * 8 + i / 8];
        std::memcpy(warp.row(to).data(), columns.data(), sizeof columns);
      };
}

bool has_16_bit_operands(const Instruction& in) {
  return in.types.size() >= 3 && in.type().bits == 32 && in.types[1].is_float() && in.types[1].bits == 16;
}

}  // namespace

Action decode_matrix(Instruction& in) {
  in.ignore({"sync", "aligned"});
  if ((in.name == "ldmatrix" || in.name == "stmatrix") && in.take("m8n8")) return move_matrices(in);
  if (in.name == "movmatrix" && in.take("m8n8") && in.take("trans")) return transpose_matrix(in);
  if (in.name == "mma" && has_16_bit_operands(in) && in.take("m16n8k16") && in.take("row") && in.take("col"))
    return in.types[1].kind == Type::kBFloat ? mma<BFloat>(in) : mma<Half>(in);
  if (in.name != "wgmma") return {};
  if (in.take("fence")) return [](Warp& warp, Mask lanes) { is_whole(warp, lanes); };
  if (in.take("commit_group")) {
    return [](Warp& warp, Mask lanes) {
      if (is_whole(warp, lanes)) warp.products.commit();
    };
  }
  if (in.take("wait_group")) {
    return [pending = in.operand(0).constant.value()](Warp& warp, Mask lanes) {
      if (is_whole(warp, lanes))
        warp.products.retire(warp.products.before_last(pending), [](auto& check) { check(); });
    };
  }
  const std::string shape = "m64n" + std::to_string(2 * in.arguments.at(0).items.size());
  if (!in.take("mma_async")) return {};
  if (in.take(shape + "k32") && in.take("e4m3") && in.take("e4m3")) return wgmma_e4m3(in);
  if (!has_16_bit_operands(in) || !in.take(shape + "k16")) return {};
  return in.types[1].kind == Type::kBFloat ? wgmma<BFloat>(in) : wgmma<Half>(in);
}

}  // namespace foveal::simulator
