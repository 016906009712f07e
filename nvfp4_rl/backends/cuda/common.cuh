// What all kernels use.
#pragma once

#include "ptx.cuh"

#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

constexpr u32 ALL_LANES = 0xFFFFFFFF;

constexpr int cdiv(int a, int b) { return (a + b - 1) / b; }

inline int own_lane() { return threadIdx.x % 32; }

// Through a shuffle, so that the compiler knows that all lanes have the same.
inline int own_warp() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

// Returns two of four E4M3 codes as BF16. Moving their fields leaves 2^-120 times their values, so the halves of
// `factors` are 2^120 times their scales.
template <int LOW, int HIGH>
u32 widen_e4m3(u32 codes, u32 factors) {
  return multiply_bf16(extend_signs<LOW, HIGH>(codes) << 4 & 0x87F087F0, factors);
}

// Returns those factors for a pair of BF16 scales.
inline u32 e4m3_factors(u32 scales) { return scales + (120 << 7) * 0x10001; }

// One of several that share a kernel's work. Usually it is a block.
struct Worker {
  u32 index = blockIdx.x, count = gridDim.x;
};

// Item `i` has `count(i)` places. This deals the places of all items to the workers in turn, and calls
// `work(item, place)` for this one's. Each warp works that out for itself, 32 items at a time.
template <class Count, class Work>
void for_own_places(int items, Count count, Work work, Worker worker = {}) {
  const int lane = own_lane();
  u32 place = worker.index;
  for (int base = 0; base < items; base += 32) {
    u32 end = base + lane < items ? count(base + lane) : 0;
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
      const u32 earlier = __shfl_up_sync(ALL_LANES, end, distance);
      if (lane >= distance) end += earlier;
    }
    const u32 places = __reduce_max_sync(ALL_LANES, end);
    for (; place < places; place += worker.count) {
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
