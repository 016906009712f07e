// What all kernels use.
#pragma once

#include "ptx.cuh"

#define UNROLL _Pragma("unroll")

constexpr u32 ALL_LANES = 0xFFFFFFFF;

constexpr int cdiv(int a, int b) { return (a + b - 1) / b; }

inline int own_lane() { return threadIdx.x % 32; }

// Through a shuffle, so that the compiler knows that all lanes have the same.
inline int own_warp() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

// Returns a `pair` of E4M3 codes as BF16. Moving their fields leaves 2^-120 times their values, so both halves of
// `factor` are 2^120 times the scale.
inline u32 widen_e4m3(u32 codes, int pair, u32 factor) {
  return multiply_bf16(extend_signs(codes, pair) << 4 & 0x87F087F0, factor);
}

// Item `i` has `count(i)` places. This deals the places of all items to the blocks in turn, and calls
// `work(item, place)` for this block's. Each warp works that out for itself, 32 items at a time.
template <class Count, class Work>
void for_own_places(int items, Count count, Work work) {
  const int lane = own_lane();
  u32 place = blockIdx.x;
  for (int base = 0; base < items; base += 32) {
    u32 end = base + lane < items ? count(base + lane) : 0;
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
      const u32 earlier = __shfl_up_sync(ALL_LANES, end, distance);
      if (lane >= distance) end += earlier;
    }
    const u32 places = __reduce_max_sync(ALL_LANES, end);
    for (; place < places; place += gridDim.x) {
      const int item = base + __popc(__ballot_sync(ALL_LANES, end <= place));
      work(item, place - __reduce_max_sync(ALL_LANES, end <= place ? end : 0));
    }
    place -= places;
  }
}

// Buffers that some warps fill while others read. Both sides number the fillings alike, and never start over.
template <class Buffer, int COUNT>
struct Ring {
  Buffer buffers[COUNT];
  Barrier filled[COUNT];
  Barrier emptied[COUNT];

  void initialize(int filling_arrivals, int reading_warps) {
    if (threadIdx.x < COUNT) {
      filled[threadIdx.x].initialize(filling_arrivals);
      emptied[threadIdx.x].initialize(reading_warps);
    }
  }
  Buffer& await_empty(u32 number) {
    emptied[number % COUNT].await(~(number / COUNT) & 1);
    return buffers[number % COUNT];
  }
  Barrier& filling(u32 number) { return filled[number % COUNT]; }
  Buffer& await_filled(u32 number) {
    filling(number).await(number / COUNT & 1);
    return buffers[number % COUNT];
  }
  void release(u32 number) {
    __syncwarp();
    if (own_lane() == 0) emptied[number % COUNT].arrive();
  }
};
