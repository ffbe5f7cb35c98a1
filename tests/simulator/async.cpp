// mbarriers and asynchronous copies.
//
// A copy takes as long as it may: it fills its target in shared memory with garbage when it is issued, and
// moves the data only when a thread waits for it. So a missing wait, or a buffer reused too early, spoils the
// result.
#include <algorithm>
#include <cstring>

#include "instructions.hpp"
#include "tensor_map.hpp"

namespace foveal::simulator {
namespace {

constexpr u32 kChunk = 16;

/// Runs `body(warp, lane)` in each lane.
template <class Body>
Action in_each_lane(Body body) {
  return [body](Warp& warp, Mask lanes) {
    for_each_lane(lanes, [&](int lane) { body(warp, lane); });
    ++warp.grid.effects;
  };
}

Mbarrier& mbarrier_at(Warp& warp, u64 generic_or_shared, bool creates = false) {
  const auto address = static_cast<u32>(generic_or_shared);
  warp.access(Space::kShared, address, 8, 8, 0);
  auto& mbarriers = warp.cta.owner_of(address).mbarriers;
  const u32 key = address % (1U << kRankShift);
  if (!creates && !mbarriers.contains(key))
    throw Fault("the mbarrier at " + hex(address) + " is not initialised");
  return mbarriers[key];
}

void update(Mbarrier& barrier, i64 arrivals, i64 expected_bytes) {
  barrier.bytes += expected_bytes;
  barrier.pending -= arrivals;
  if (barrier.pending < 0) throw Fault("more arrivals than the phase of an mbarrier expects");
  if (std::abs(barrier.bytes) >= 1 << 20) throw Fault("the byte count of an mbarrier overflows");
  if (barrier.pending > 0 || barrier.bytes != 0) return;
  ++barrier.phase;
  barrier.pending = barrier.expected;
}

Action wait_for_phase(const Instruction& in) {
  return
      [result = in.operand(0), address = in.arguments.at(1), phase = in.operand(2)](Warp& warp, Mask lanes) {
        Mbarrier* barrier = nullptr;
        u64 previous = 0;
        for_each_lane(lanes, [&](int lane) {
          const u64 own = warp.address(address, lane);
          if (barrier == nullptr || own != previous) barrier = &mbarrier_at(warp, previous = own);
          const auto has_ended = [&] { return ((barrier->phase ^ warp.row(phase)[lane]) & 1) != 0; };
          for (; !has_ended() && !barrier->in_flight.empty(); barrier->in_flight.pop_front()) {
            barrier->in_flight.front()();
            ++warp.grid.effects;
          }
          warp.write(result, lane, has_ended());
          if (!has_ended()) warp.yield();
        });
      };
}

Action mbarrier(Instruction& in) {
  take_space(in);
  const std::vector<Argument> arguments = in.arguments;
  const std::string kind =
      in.take_any({"init", "inval", "arrive", "expect_tx", "complete_tx", "try_wait", "test_wait"});
  if (kind.ends_with("wait")) {
    in.take("parity");
    return wait_for_phase(in);
  }
  if (kind == "inval") return do_nothing;
  if (kind == "arrive") {
    return in_each_lane([arguments, expects = in.take("expect_tx")](Warp& warp, int lane) {
      Mbarrier& barrier = mbarrier_at(warp, warp.address(arguments[1], lane));
      const u32 count = arguments.size() > 2 ? warp.row(arguments[2].items[0])[lane] : 1;
      warp.write(arguments[0].items[0], lane, barrier.phase);
      update(barrier, expects ? 1 : count, expects ? count : 0);
      warp.doze();
    });
  }
  return in_each_lane([arguments, kind](Warp& warp, int lane) {
    Mbarrier& barrier = mbarrier_at(warp, warp.address(arguments[0], lane), kind == "init");
    const i64 count = warp.row(arguments.at(1).items[0])[lane];
    if (kind != "init") return update(barrier, 0, kind == "expect_tx" ? count : -count);
    if (count < 1 || count >= 1 << 20) throw Fault("an mbarrier for " + std::to_string(count) + " arrivals");
    barrier = {.expected = count, .pending = count};
  });
}

Copy start_copy(std::byte* to, u32 bytes, u64 from, u32 source_bytes) {
  fill_with_garbage(to, bytes);
  return {to, source_bytes > 0 ? global_memory().access(from, source_bytes) : nullptr, bytes, source_bytes};
}

void finish_copy(const Copy& copy) {
  if (copy.source_bytes > 0) std::memcpy(copy.to, copy.from, copy.source_bytes);
  std::memset(copy.to + copy.source_bytes, 0, copy.bytes - copy.source_bytes);
}

void track(Mbarrier& barrier, std::vector<Copy> copies) {
  barrier.in_flight.emplace_back([&barrier, copies = std::move(copies)] {
    i64 bytes = 0;
    for (const Copy& copy : copies) {
      finish_copy(copy);
      bytes += copy.bytes;
    }
    update(barrier, 0, -bytes);
  });
}

/// cp.async, other than its bulk forms.
Action thread_copy(Instruction& in) {
  const std::vector<Argument> arguments = in.arguments;
  if (in.take("commit_group")) return in_each_lane([](Warp& warp, int lane) { warp.copies[lane].commit(); });
  if (in.take("wait_all")) {
    return in_each_lane(
        [](Warp& warp, int lane) { warp.copies[lane].retire(warp.copies[lane].issued(), finish_copy); });
  }
  if (in.take("wait_group")) {
    return in_each_lane([pending = in.operand(0).constant.value()](Warp& warp, int lane) {
      warp.copies[lane].retire(warp.copies[lane].before_last(pending), finish_copy);
    });
  }
  take_space(in);
  if (in.take("mbarrier") && in.take("arrive")) {
    return in_each_lane([arguments, is_expected = in.take("noinc")](Warp& warp, int lane) {
      Mbarrier& barrier = mbarrier_at(warp, warp.address(arguments[0], lane));
      if (!is_expected) ++barrier.pending;
      barrier.in_flight.emplace_back(
          [&barrier, &copies = warp.copies[lane], end = warp.copies[lane].issued()] {
            copies.retire(end, finish_copy);
            update(barrier, 1, 0);
          });
    });
  }
  in.take("global");
  const auto bytes = static_cast<u32>(in.operand(2).constant.value());
  const bool has_policy = in.opcode.find("cache_hint") != std::string::npos;
  const Operand source = in.operand(arguments.size() - has_policy > 3 ? 3 : 2);
  return in_each_lane([=](Warp& warp, int lane) {
    const bool is_predicate = source.bits == 1;
    const u32 value = warp.row(source)[lane];
    const u32 source_bytes = !is_predicate ? value : (value & 1) != source.is_negated ? 0 : bytes;
    if (source_bytes > bytes) throw Fault("the source of a copy is larger than the copy");
    const u64 from = warp.address(arguments[1], lane);
    if (source_bytes > 0) warp.access(Space::kGlobal, from, source_bytes, bytes, lane);
    std::byte* to = warp.access(Space::kShared, warp.address(arguments[0], lane), bytes, bytes, lane);
    warp.copies[lane].add(start_copy(to, bytes, from, source_bytes));
  });
}

/// The copies of a box whose first element is at `corner`.
std::vector<Copy> start_box(Cta& cta, u32 to, const TensorMap& map, const std::vector<i64>& corner) {
  const auto element_bytes = static_cast<i64>(map.byte_strides[0]);
  if (corner[0] * element_bytes % kChunk != 0) throw Fault("a box does not begin at a multiple of 16 bytes");
  u64 rows = 1;
  for (u32 axis = 1; axis < map.rank; ++axis) rows *= map.box[axis];
  std::vector<Copy> copies;
  for (u64 row = 0; row < rows; ++row) {
    u64 from = map.base;
    bool exists = true;
    u64 rest = row;
    for (u32 axis = 1; axis < map.rank; rest /= map.box[axis++]) {
      const u64 coordinate = corner[axis] + rest % map.box[axis];
      exists = exists && coordinate < map.sizes[axis];
      from += coordinate * map.byte_strides[axis];
    }
    const i64 row_bytes = exists ? static_cast<i64>(map.sizes[0]) * element_bytes : 0;
    for (i64 at = corner[0] * element_bytes; at < (corner[0] + map.box[0]) * element_bytes;
         at += kChunk, to += kChunk) {
      const i64 source_bytes = at < 0 ? 0 : std::clamp<i64>(row_bytes - at, 0, kChunk);
      copies.push_back(
          start_copy(cta.access(swizzled(to, map.swizzle_bytes), kChunk), kChunk, from + at, source_bytes));
    }
  }
  return copies;
}

Action tensor_load(Instruction& in) {
  return in_each_lane(
      [arguments = in.arguments, is_multicast = in.take("multicast::cluster")](Warp& warp, int lane) {
        TensorMap map;
        std::memcpy(&map, warp.access(Space::kGeneric, warp.address(arguments[1], lane), 128, 64, lane),
                    sizeof map);
        std::vector<i64> corner;
        for (std::size_t i = 1; i < arguments[1].items.size(); ++i)
          corner.push_back(static_cast<i32>(warp.row(arguments[1].items[i])[lane]));
        if (map.magic != TensorMap::kMagic || map.rank != corner.size())
          throw Fault("not a tensor map of this rank");
        const auto to = static_cast<u32>(warp.address(arguments[0], lane));
        warp.access(Space::kShared, to, kChunk, 128, lane);
        const auto filled = static_cast<u32>(warp.address(arguments[2], lane));
        if (!is_multicast) return track(mbarrier_at(warp, filled), start_box(warp.cta, to, map, corner));
        const u32 ranks = warp.row(arguments.at(3).items[0])[lane] & 0xffff;
        for (u32 rank = 0; ranks >> rank != 0; ++rank) {
          const u32 tag = (rank + 1) << kRankShift;
          if ((ranks >> rank & 1) != 0)
            track(mbarrier_at(warp, filled | tag), start_box(warp.cta, to | tag, map, corner));
        }
      });
}

u32 bulk_bytes(Warp& warp, const Argument& size, int lane) {
  const u32 bytes = warp.row(size.items[0])[lane];
  if (bytes % kChunk != 0)
    throw Fault("a bulk copy of " + std::to_string(bytes) + " bytes, which is no multiple of 16");
  return bytes;
}

Action bulk_load(const Instruction& in) {
  return in_each_lane([arguments = in.arguments](Warp& warp, int lane) {
    const u32 bytes = bulk_bytes(warp, arguments[2], lane);
    const u64 from = warp.address(arguments[1], lane);
    warp.access(Space::kGlobal, from, bytes, kChunk, lane);
    std::byte* to = warp.access(Space::kShared, warp.address(arguments[0], lane), bytes, kChunk, lane);
    track(mbarrier_at(warp, warp.address(arguments[3], lane)), {start_copy(to, bytes, from, bytes)});
  });
}

template <class Word>
void reduce(std::byte* to, const std::byte* from, u32 bytes, Type type,
            const std::function<u64(u64, u64)>& combine) {
  for (u32 at = 0; at < bytes; at += sizeof(Word)) {
    Word old;
    Word operand;
    std::memcpy(&old, to + at, sizeof(Word));
    std::memcpy(&operand, from + at, sizeof(Word));
    old = static_cast<Word>(combine(type.extend(old), type.extend(operand)));
    std::memcpy(to + at, &old, sizeof(Word));
  }
}

Action bulk_store(Instruction& in) {
  const bool reduces = in.take("reduce");
  const Type type = reduces ? in.type() : kU32;
  const auto combine = reduces ? take_reduction(in) : [](u64 /*old*/, u64 x) { return x; };
  if (!combine) return {};
  const auto write = type.bits == 16 ? reduce<u16> : type.bits == 32 ? reduce<u32> : reduce<u64>;
  return in_each_lane([=, arguments = in.arguments](Warp& warp, int lane) {
    const u32 bytes = bulk_bytes(warp, arguments[2], lane);
    std::byte* to = warp.access(Space::kGlobal, warp.address(arguments[0], lane), bytes, kChunk, lane);
    warp.stores[lane].add({warp.access(Space::kShared, warp.address(arguments[1], lane), bytes, kChunk, lane),
                           bytes, [=](const std::byte* from) { write(to, from, bytes, type, combine); }});
  });
}

Action bulk_copy(Instruction& in) {
  if (in.take("prefetch")) {
    in.modifiers.clear();
    return do_nothing;
  }
  if (in.take("commit_group")) return in_each_lane([](Warp& warp, int lane) { warp.stores[lane].commit(); });
  if (in.take("wait_group")) {
    return in_each_lane(
        [only_reads = in.take("read"), pending = in.operand(0).constant.value()](Warp& warp, int lane) {
          auto& stores = warp.stores[lane];
          stores.visit(stores.before_last(pending), [](BulkStore& store) { store.read_source(); });
          if (!only_reads)
            stores.retire(stores.before_last(pending), [](BulkStore& store) { store.finish(); });
        });
  }
  const Space to = take_space(in);
  const Space from = take_space(in);
  if (to == Space::kGlobal && from == Space::kShared && in.take("bulk_group")) return bulk_store(in);
  if (to != Space::kShared || from != Space::kGlobal || !in.take("mbarrier::complete_tx::bytes")) return {};
  if (!in.take("tensor")) return bulk_load(in);
  in.ignore({"tile", "1d", "2d", "3d", "4d", "5d"});
  return tensor_load(in);
}

/// st.async, which writes to another CTA of the cluster. It ends at once.
Action remote_store(Instruction& in) {
  in.ignore({"shared::cluster", "mbarrier::complete_tx::bytes", "v2", "v4"});
  return in_each_lane([arguments = in.arguments, size = in.type().bytes()](Warp& warp, int lane) {
    const auto bytes = static_cast<u32>(size * arguments[1].items.size());
    std::byte* to = warp.access(Space::kShared, warp.address(arguments[0], lane), bytes, bytes, lane);
    for (const Operand& element : arguments[1].items) {
      const u64 value = warp.read(element, lane);
      std::memcpy(to, &value, size);
      to += size;
    }
    update(mbarrier_at(warp, warp.address(arguments.at(2), lane)), 0, -i64{bytes});
  });
}

}  // namespace

Action decode_async(Instruction& in) {
  ignore_memory_order(in);
  if (in.name == "mbarrier") return mbarrier(in);
  if (!in.take("async")) return {};
  if (in.name == "st") return remote_store(in);
  if (in.name == "cp") return in.take("bulk") ? bulk_copy(in) : thread_copy(in);
  return {};
}

}  // namespace foveal::simulator
