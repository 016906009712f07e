// What `attention.cu` does when it is SPLIT, from an FP8 cache. `attention.py` sets the constants.
//
// Widening the codes in shared memory would take longer than reading a BF16 cache. So here each warp widens them in its
// registers, and multiplies them on its own tensor core. That gives the bits of `wgmma`, since both add the same 16
// products at a time, and their order among those makes no difference.
//
// A block has several teams. Each has tasks of its own, one warp for every 16 rows, and one that requests their tiles.
#include "attention_rows.cuh"

constexpr int TEAM_WARPS = ROWS / 16, TEAMS = 4 / TEAM_WARPS;
constexpr int STEPS = SIZE / 16;  // along a head
constexpr int PART = 64;  // of a tile's keys, for one round of a loop

// Of one head, in swizzled lines. `backends/fp8_cache.py` has the layout.
struct alignas(1024) Page {
  uint4 lines[PAGE * SIZE / 128][8];
  bf16 scales[PAGE];

  // The swizzle repeats after 16 keys, so a `first` key that is a multiple of that costs no register.
  const uint4* codes(u32 first, u32 later, u32 step) const {
    const u32 piece = later * STEPS + step;
    return lines[first * STEPS / 8] + (piece ^ piece / 8 % 8);
  }
};

using Pages = Page[2];  // a tile's
using TeamRing = Ring<Pages, BUFFERS>;  // each tile's keys, then its values
static_assert(sizeof(TeamRing[TEAMS]) <= SHARED_BYTES);

void request_tiles(TeamRing& ring, const Sequences& sequences, const TensorMap& keys, const TensorMap& values) {
  const int half = own_lane();
  for_own_pages(sequences, half, [&](const Task& task, int slot, u32 number, bool are_values) {
    Pages& pages = ring.await_empty(number);
    if (half < 2) {
      Barrier& arrived = ring.filling(number);
      arrived.arrive_expecting(sizeof(Page::lines) + sizeof(Page::scales));
      copy_box(&pages[half], are_values ? values : keys, 0, 0, slot / PAGE * KV_HEADS + task.kv_head, arrived, true);
    }
  });
}

// Registers have no index that a loop could step, so the loops over a tile's parts move their contents along instead.
// Unrolled, those loops would not fit into the instruction cache.
template <int BY, class T, int COUNT>
void shift_down(T (&values)[COUNT]) {
  UNROLL for (int i = 0; i + BY < COUNT; ++i) values[i] = values[i + BY];
}

// Scores 32 keys, from a `first` one.
void score(float* sums, const u32* queries, const Page& page, u32 first) {
  const int lane = own_lane();
  u32 factors[4], codes[4];
  UNROLL for (int i = 0; i < 16; ++i) sums[i] = 0;
  UNROLL for (int i = 0; i < 4; ++i) factors[i] = e4m3_factors(page.scales[first + 8 * i + lane / 4] * 0x10001);
  UNROLL for (int step = 0; step < STEPS; ++step) {
    load_matrices(codes, page.codes(first, lane, step));
    UNROLL for (int i = 0; i < 4; ++i) {
      const u32 low = widen_e4m3<0, 1>(codes[i], factors[i]), high = widen_e4m3<2, 3>(codes[i], factors[i]);
      mma(sums + 4 * i, queries + 4 * step, low, high);
    }
  }
}

// Adds the values of 16 keys from a `first` one, of which so many `exist`.
// Transposing moves pairs of bytes, so a lane gets two columns of two keys. Even and odd columns are summed apart.
void weigh(float* weighted, const u32* weights, const Page& page, u32 first, int exist) {
  const int lane = own_lane();
  u32 factors[2], codes[4];
  UNROLL for (int i = 0; i < 2; ++i) {
    const int key = 8 * i + lane % 4 * 2;
    // Slots past a sequence's end may hold anything, and a weight of 0 would not remove a NaN.
    const u32 mask = key + 1 < exist ? 0xFFFFFFFF : key < exist ? 0xFFFF : 0;
    factors[i] = e4m3_factors(*reinterpret_cast<const u32*>(&page.scales[first + key])) & mask;
  }
  UNROLL for (int step = 0; step < STEPS; step += 2) {
    load_transposed_matrices(codes, page.codes(first, lane % 16, step + lane / 16));
    UNROLL for (int i = 0; i < 2; ++i) {
      const u32 early = codes[2 * i], late = codes[2 * i + 1];
      float* sums = weighted + 8 * (step + i);
      mma(sums, weights, widen_e4m3<0, 2>(early, factors[0]), widen_e4m3<0, 2>(late, factors[1]));
      mma(sums + 4, weights, widen_e4m3<1, 3>(early, factors[0]), widen_e4m3<1, 3>(late, factors[1]));
    }
  }
}

void score_tile(TwoRows& rows, const Pages& pages) {
  NO_UNROLL for (u32 first = 0; first < KEYS; first += PART) {
    shift_down<PART / 2>(rows.scores);
    UNROLL for (int later = 0; later < PART; later += 32) {
      const u32 key = first + later;
      score(rows.scores + (KEYS - PART + later) / 2, rows.queries, pages[key / PAGE], key % PAGE);
    }
  }
  UNROLL for (int i = 0; i < KEYS / 2; ++i) {
    if (!rows.is_used(i)) rows.scores[i] = 0;  // which spares moving it
  }
}

void weigh_tile(TwoRows& rows, const Pages& pages, int exist) {
  NO_UNROLL for (u32 first = 0; first < KEYS; first += PART) {
    UNROLL for (int later = 0; later < PART; later += 16) {
      const u32 key = first + later;
      weigh(rows.weighted, rows.weights + later / 4, pages[key / PAGE], key % PAGE, exist - key);
    }
    shift_down<PART / 4>(rows.weights);
  }
}

// From even and odd columns to the order of `TwoRows::component`.
void interleave(float (&weighted)[SIZE / 2]) {
  UNROLL for (int i = 0; i < SIZE / 2; i += 8) {
    UNROLL for (int row = i; row < i + 4; row += 2) {
      const float third = weighted[row + 1];
      weighted[row + 1] = weighted[row + 4];
      weighted[row + 4] = third;
    }
  }
}

void attend(TeamRing& ring, const Sequences& sequences, int warp, const bf16* q, float scale, const Outputs& out) {
  u32 number = 0;  // of the next keys. Their values are one later
  for_own_tasks(sequences, [&](const Task& task) {
    await_inputs();
    TwoRows rows = {task, task.first_row + warp * 16 + own_lane() / 4};
    rows.load_queries(q);
    for (int tile = task.first_tile; tile < task.end_tile; ++tile, number += 2) {
      score_tile(rows, ring.await_filled(number));
      ring.release(number);
      float decay[2];
      rows.softmax(tile, scale, decay);
      rows.decay_weighted(decay);
      rows.round_weights();
      weigh_tile(rows, ring.await_filled(number + 1), task.keys - tile * KEYS);
      ring.release(number + 1);
    }
    interleave(rows.weighted);
    rows.store_chunk(out);
  });
}

extern "C" __global__ __launch_bounds__((4 + TEAMS) * 32, 1) void attention_fp8_chunks(
    const __grid_constant__ TensorMap keys,
    const __grid_constant__ TensorMap values,
    const bf16* q,
    const int* query_starts,
    const int* key_lengths,
    const int* key_starts,
    const int* pages,
    int count,
    int pages_stride,
    float scale,
    int tokens,
    float* chunk_values,
    Sums* chunk_sums) {
  let_next_kernel_start();
  auto* rings = reinterpret_cast<TeamRing*>(shared_memory());
  UNROLL for (int team = 0; team < TEAMS; ++team) rings[team].initialize(2, TEAM_WARPS);
  __syncthreads();
  const int warp = own_warp(), team = warp < 4 ? warp / TEAM_WARPS : warp - 4;
  const Worker worker = {team * gridDim.x + blockIdx.x, TEAMS * gridDim.x};
  const Sequences sequences = {query_starts, key_lengths, key_starts, pages, count, pages_stride, worker};
  if (warp < 4) {
    attend(rings[team], sequences, warp % TEAM_WARPS, q, scale, {nullptr, nullptr, chunk_values, chunk_sums, tokens});
  } else {
    request_tiles(rings[team], sequences, keys, values);
  }
}
