// What the functions of nvfp4_rl/backends/cuda/ptx.cuh do, by NVIDIA's description of the instructions.
//
// A warpgroup's products happen only when they are awaited, so a buffer that is released too early gives wrong sums.
// A step of 16 products rounds once, so their order makes no difference, as on the chip.
#pragma once

#include <array>
#include <deque>

#include "threads.h"

using bf16 = unsigned short;

struct TensorMap {  // as `emulator/__init__.py` packs it. The innermost axis is last
  const char* address;
  long item_size, shape[3], strides[3], box[3], is_swizzled;
};

namespace emulator {

inline float half_of(u32 pair, int half) { return __uint_as_float(half ? pair & 0xFFFF0000 : pair << 16); }

inline char* swizzled(const char* byte) { return reinterpret_cast<char*>(u64(byte) ^ (u64(byte) >> 3 & 0x70)); }

// Returns this lane's two rows of a warp's 16 x 16 operand.
inline auto own_rows(const u32* a) {
  const auto* quad = exchange(std::array{a[0], a[1], a[2], a[3]}) + threadIdx.x % 32 / 4 * 4;
  std::array<std::array<float, 16>, 2> rows;
  for (int row = 0; row < 2; ++row) {
    for (int k = 0; k < 16; ++k) rows[row][k] = half_of(quad[k % 8 / 2][k / 8 * 2 + row], k % 2);
  }
  return rows;
}

using Products = std::vector<std::function<void()>>;
static Products begun[1024];
static std::deque<Products> committed[1024];

}  // namespace emulator

inline char* shared_memory() { return emulator::shared; }
inline void let_next_kernel_start() {}
inline void await_inputs() {}
inline float exp2_approx(float x) { return exp2f(x); }

inline u32 round_to_bf16(float low, float high) {
  const auto round = [](float x) {
    const u32 bits = std::bit_cast<u32>(x);
    return std::isnan(x) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  };
  return round(high) << 16 | round(low);
}

inline u32 multiply_bf16(u32 a, u32 b, int half = -1) {
  using emulator::half_of;
  return round_to_bf16(half_of(a, 0) * half_of(b, half == 1), half_of(a, 1) * half_of(b, half != 0));
}

inline u32 select_bits(u32 mask, u32 where_set, u32 elsewhere) { return mask & where_set | ~mask & elsewhere; }

template <int LOW, int HIGH>
u32 extend_signs(u32 bytes) {
  const signed char low = bytes >> 8 * LOW, high = bytes >> 8 * HIGH;
  return u32(low) & 0xFFFF | u32(high) << 16;
}

struct Barrier {
  long arrivals : 12, missing : 12, bytes : 24, parity : 2;

  void initialize(int count) { *this = {count, count, 0, 0}; }
  void count(int arrived, int expected_bytes) {
    missing -= arrived;
    bytes += expected_bytes;
    if (!missing && !bytes) *this = {arrivals, arrivals, 0, !parity};
    ++emulator::progress;
  }
  void arrive() { count(1, 0); }
  void arrive_expecting(int bytes) { count(1, bytes); }
  void await(int of_phase) { emulator::wait_until([&] { return parity != of_phase; }); }
};

inline void meet(int name, int threads) { emulator::arrive(emulator::named[name], threads); }
inline void publish_stores() {}
inline void prefetch_map(const TensorMap&) {}

inline void copy_box(void* target, const TensorMap& map, int x, int y, int z, Barrier& arrived, bool) {
  if (u64(target) % (map.is_swizzled ? 1024 : 128)) return;  // which shows as a deadlock
  char* next = static_cast<char*>(target);
  for (long i = z; i < z + map.box[0]; ++i) {
    for (long j = y; j < y + map.box[1]; ++j) {
      for (long k = x; k < x + map.box[2]; ++k, next += map.item_size) {
        const bool inside = i < map.shape[0] && j < map.shape[1] && k < map.shape[2];
        const char* source = map.address + (i * map.strides[0] + j * map.strides[1] + k) * map.item_size;
        memcpy(map.is_swizzled ? emulator::swizzled(next) : next, inside ? source : "\0\0\0", map.item_size);
      }
    }
  }
  arrived.count(0, static_cast<char*>(target) - next);
}

inline void load_matrices(u32 (&out)[4], const void* row) {
  const void* const* rows = emulator::exchange(row);
  for (int i = 0; i < 4; ++i) out[i] = static_cast<const u32*>(rows[8 * i + threadIdx.x % 32 / 4])[threadIdx.x % 4];
}

inline void load_transposed_matrices(u32 (&out)[4], const void* row) {
  const void* const* rows = emulator::exchange(row);
  for (int i = 0; i < 4; ++i) {
    const auto* pair = reinterpret_cast<const bf16* const*>(rows + 8 * i + threadIdx.x % 4 * 2);
    out[i] = pair[0][threadIdx.x % 32 / 4] | u32(pair[1][threadIdx.x % 32 / 4]) << 16;
  }
}

inline void mma(float* sums, const u32* a, u32 b0, u32 b1) {
  const auto rows = emulator::own_rows(a);
  const auto* b = emulator::exchange(std::array{b0, b1});
  for (int i = 0; i < 4; ++i) {
    const auto* quad = b + (threadIdx.x % 4 * 2 + i % 2) * 4;
    double sum = sums[i];
    for (int k = 0; k < 16; ++k) sum += rows[i / 2][k] * emulator::half_of(quad[k % 8 / 2][k / 8], k % 2);
    sums[i] = sum;
  }
}

template <int> void give_registers() {}
template <int> void take_registers() {}
inline void pin(float*) {}
inline void begin_products() {}

inline void commit_products() {
  emulator::committed[threadIdx.x].push_back(std::exchange(emulator::begun[threadIdx.x], {}));
}

template <int PENDING>
void await_products() {
  for (auto& commits = emulator::committed[threadIdx.x]; commits.size() > PENDING; commits.pop_front()) {
    for (const auto& product : commits.front()) product();
  }
}

template <bool ROWS_ARE_INNER = false, int COUNT>
void wgmma(float (&sums)[COUNT], const u32* a, const void* tile, int start, bool adds = true, int panel_bytes = 0) {
  emulator::begun[threadIdx.x].push_back([=, &sums, rows = emulator::own_rows(a)] {
    for (int i = 0; i < COUNT; ++i) {
      const int column = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
      double sum = adds ? sums[i] : 0;
      for (int k = 0; k < 16; ++k) {
        const int byte = ROWS_ARE_INNER ? column / 64 * panel_bytes + k * 128 + column % 64 * 2 : column * 128 + k * 2;
        const bf16 value = emulator::read<bf16>(emulator::swizzled(static_cast<const char*>(tile) + start + byte));
        sum += rows[i / 2 % 2][k] * emulator::half_of(value, 0);
      }
      sums[i] = sum;
    }
  });
}
