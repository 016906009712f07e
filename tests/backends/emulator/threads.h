// CUDA's threads on a CPU. Blocks run one after the other. A block's threads take turns, each until it has to wait.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

using u32 = unsigned;
using u64 = unsigned long long;
using std::min;

struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) uint4 { u32 x, y, z, w; };
struct Index { u32 x, y; };
static Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

struct Thread {
  jmp_buf paused;
  bool has_started, has_ended;
  u32 exchanges;
};

struct Meeting {
  int arrived;
  u32 round;
};

static jmp_buf scheduler;
static std::vector<Thread> threads;
static std::function<void()> body;
static u64 progress;
static Meeting named[16], of_warps[32];
alignas(1024) static char shared[227 << 10];

template <class Condition>
void wait_until(Condition is_met) {
  while (!is_met()) {
    if (!_setjmp(threads[threadIdx.x].paused)) _longjmp(scheduler, 1);
  }
  ++progress;
}

inline void arrive(Meeting& meeting, int count) {
  const u32 round = meeting.round;
  if (++meeting.arrived == count) meeting = {0, round + 1};
  wait_until([&] { return meeting.round != round; });
}

// Returns what each of the warp's lanes has brought. A fast lane's next value goes to the other table.
template <class T>
const T* exchange(const T& own) {
  static T tables[2][1024];
  T* table = tables[threads[threadIdx.x].exchanges++ % 2];
  table[threadIdx.x] = own;
  arrive(of_warps[threadIdx.x / 32], 32);
  return table + threadIdx.x / 32 * 32;
}

inline void run_thread() {
  body();
  threads[threadIdx.x].has_ended = true;
  ++progress;
  _longjmp(scheduler, 1);
}

inline void take_turn(Thread& thread) {
  constexpr int STACK = 1 << 16;
  static char stacks[1024][STACK];
  if (_setjmp(scheduler)) return;
  if (std::exchange(thread.has_started, true)) _longjmp(thread.paused, 1);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stacks[threadIdx.x], .ss_size = STACK};
  makecontext(&context, run_thread, 0);
  setcontext(&context);
}

// Returns false if the block's threads wait for each other for ever.
inline bool run_block() {
  memset(shared, 0xFF, sizeof(shared));  // NaN
  memset(named, 0, sizeof(named));
  threads.assign(blockDim.x, {});
  while (!std::ranges::all_of(threads, &Thread::has_ended)) {
    const u64 before = progress;
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) {
      if (!threads[threadIdx.x].has_ended) take_turn(threads[threadIdx.x]);
    }
    if (progress == before) return false;
  }
  return true;
}

template <class T>
T read(const void* bytes) {
  T value;
  memcpy(&value, bytes, sizeof(T));
  return value;
}

template <class... Arguments>
bool run(void (*kernel)(Arguments...), Index grid, u32 block, void** arguments) {
  body = [&] {
    [&]<size_t... I>(std::index_sequence<I...>) {
      kernel(read<Arguments>(arguments[I])...);
    }(std::index_sequence_for<Arguments...>());
  };
  gridDim = grid;
  blockDim = {block, 1};
  for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) {
      if (!run_block()) return false;
    }
  }
  return true;
}

}  // namespace emulator

inline void __syncthreads() { emulator::arrive(emulator::named[0], blockDim.x); }
inline void __syncwarp() { emulator::exchange(0); }

template <class T>
T __shfl_sync(u32, T value, int lane, int width = 32) {
  return emulator::exchange(value)[threadIdx.x % 32 / width * width + lane % width];
}

template <class T>
T __shfl_xor_sync(u32 mask, T value, int bits) { return __shfl_sync(mask, value, threadIdx.x ^ bits); }

template <class T>
T __shfl_up_sync(u32 mask, T value, u32 distance) {
  return __shfl_sync(mask, value, threadIdx.x % 32 < distance ? threadIdx.x : threadIdx.x - distance);
}

inline u32 __ballot_sync(u32, bool vote) {
  const bool* votes = emulator::exchange(vote);
  u32 bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= u32(votes[lane]) << lane;
  return bits;
}

inline u32 __reduce_max_sync(u32, u32 value) {
  const u32* values = emulator::exchange(value);
  return *std::max_element(values, values + 32);
}

inline int __popc(u32 bits) { return std::popcount(bits); }
inline float __uint_as_float(u32 bits) { return std::bit_cast<float>(bits); }

inline u32 __byte_perm(u32 low, u32 high, u32 selectors) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i) result |= u32((u64(high) << 32 | low) >> 8 * (selectors >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}
