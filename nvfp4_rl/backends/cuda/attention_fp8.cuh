// From the bytes of an FP8 cache to a tile of BF16 values. `backends/fp8_cache.py` has their layout.
#pragma once

#include "attention_rows.cuh"

struct alignas(128) FP8Page {  // of one head
  u64 codes[FP8 ? PAGE : 1][SIZE / 8];
  bf16 scales[PAGE];
};

struct FP8Tile {
  FP8Page pages[2];
};

// So many WARPS share a tile. A thread keeps its eight columns, and steps through the keys.
template <int WARPS>
void widen(const FP8Tile& stored, Tile& tile, int warp) {
  constexpr int KEY_THREADS = SIZE / 8, STEP = WARPS * 32 / KEY_THREADS, AT_ONCE = 4;
  const int piece = own_lane() % KEY_THREADS;
  for (int first = (warp * 32 + own_lane()) / KEY_THREADS; first < KEYS; first += AT_ONCE * STEP) {
    u64 codes[AT_ONCE];
    u32 scales[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; ++i) {  // all loads first, since the compiler moves none past a store
      const u32 key = min(first + i * STEP, KEYS - 1);
      codes[i] = stored.pages[key / PAGE].codes[key % PAGE][piece];
      scales[i] = stored.pages[key / PAGE].scales[key % PAGE];
    }
    UNROLL for (int i = 0; i < AT_ONCE; ++i) {
      const u32 key = first + i * STEP, low = codes[i], high = codes[i] >> 32;
      const u32 factors = e4m3_factors(scales[i] * 0x10001);
      const uint4 values = {widen_e4m3<0, 1>(low, factors), widen_e4m3<2, 3>(low, factors),
                            widen_e4m3<0, 1>(high, factors), widen_e4m3<2, 3>(high, factors)};
      if (key < KEYS) tile.panels[piece / 8][key][piece % 8 ^ key % 8] = values;
    }
  }
}
