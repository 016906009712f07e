// Causal attention with the same bits in training, prefill and decode. `attention.py` sets the constants.
//
// A row is one query head of one token. It walks its keys in tiles that begin at multiples of KEYS, starts afresh at
// each multiple of CHUNK, and folds the chunks from left to right. So it changes no bit whether one block takes all its
// chunks, or they are SPLIT among many and `attention_fold.cu` folds them.
//
// One warp requests keys and values, and each warpgroup has 64 rows. It takes a tile's softmax while the tensor cores
// weigh the values of the tile before, as in FlashAttention-3.
//
// From an FP8 cache the bytes arrive in a ring of their own, and further warps widen them to the tiles that a BF16 cache
// would have given. So the arithmetic is the same, and so are the bits. Decoding from one is `attention_fp8_chunks.cu`.
#include "attention_fp8.cuh"
#include "attention_rows.cuh"

static_assert(!(FP8 && SPLIT));

constexpr int REQUESTING_WARP = WARPGROUPS * 4;
constexpr int WIDENING_WARPS = THREADS / 32 - REQUESTING_WARP - 1;  // if FP8
constexpr int PIECES = FP8 ? 1 : PANELS;  // in which a page is requested

struct Shared {
  Ring<Tile, BUFFERS> ring;  // each tile's keys, then its values
  Folded folded;
  Ring<FP8Tile, FP8_BUFFERS> stored;
  volatile float unread;  // storing to it keeps an order: see `attend`
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Each of the first lanes requests one piece of one page.
void request_tiles(Shared& shared, const Sequences& sequences, const TensorMap& keys, const TensorMap& values) {
  const int half = own_lane() / PIECES, piece = own_lane() % PIECES;
  for_own_pages(sequences, half, [&](const Task& task, int slot, u32 number, bool are_values) {
    const TensorMap& cache = are_values ? values : keys;
    if constexpr (FP8) {
      FP8Tile& buffer = shared.stored.await_empty(number);
      Barrier& arrived = shared.stored.filling(number);
      if (half < 2) {
        arrived.arrive_expecting(sizeof(FP8Page));
        copy_box(&buffer.pages[half], cache, 0, 0, slot / PAGE * KV_HEADS + task.kv_head, arrived, false);
      }
    } else {
      Tile& buffer = shared.ring.await_empty(number);
      Barrier& arrived = shared.ring.filling(number);
      if (half < 2) {
        arrived.arrive_expecting(sizeof(Tile) / (2 * PIECES));
        copy_box(buffer.panels[piece][half * PAGE], cache, 0, slot, task.kv_head * PIECES + piece, arrived, SPLIT);
      }
    }
  });
}

void widen_tiles(Shared& shared, const Sequences& sequences, int warp) {
  u32 number = 0;
  for_own_tasks(sequences, [&](const Task& task) {
    for (const u32 end = number + 2 * (task.end_tile - task.first_tile); number != end; ++number) {
      widen<WIDENING_WARPS>(shared.stored.await_filled(number), shared.ring.await_empty(number), warp);
      publish_stores();
      shared.stored.release(number);
      if (own_lane() == 0) shared.ring.filling(number).arrive();
    }
  });
}

// Slots past a sequence's end may hold anything, and a weight of 0 would not remove a NaN.
void clear_from(int key, Tile& values, int warpgroup) {
  if (key >= KEYS) return;
  for (int piece = key * 8 + threadIdx.x % 128; piece < KEYS * 8; piece += 128) {
    UNROLL for (auto& panel : values.panels) panel[piece / 8][piece % 8] = {};
  }
  publish_stores();
  meet(1 + warpgroup, 128);
}

void attend(
    Shared& shared,
    const Sequences& sequences,
    int warp,
    const bf16* q,
    const bf16* sinks,
    float scale,
    const Outputs& out) {
  auto& ring = shared.ring;
  u32 number = 0;  // of the next keys. Their values are one later
  for_own_tasks(sequences, [&](const Task& task) {
    await_inputs();
    TwoRows rows = {task, task.first_row + warp * 16 + own_lane() / 4};
    rows.load_queries(q);
    if (!SPLIT) {
      UNROLL for (auto& each : shared.folded) each[threadIdx.x] = {};
      UNROLL for (int which = 0; which < 2; ++which) rows.folded_sums[which] = first_sums(sinks, rows.head(which));
    }
    float decay[2];
    rows.start_scoring(ring.await_filled(number));
    await_products<0>();
    pin(rows.scores);
    ring.release(number);
    rows.softmax(task.first_tile, scale, decay);
    rows.round_weights();
    number += 2;

    for (int tile = task.first_tile + 1; tile < task.end_tile; ++tile, number += 2) {
      rows.start_scoring(ring.await_filled(number));
      rows.start_weighing(ring.await_filled(number - 1));
      await_products<1>();
      pin(rows.scores);
      ring.release(number);
      const bool begins_chunk = !SPLIT && tile % (CHUNK / KEYS) == 0;
      const Sums before[2] = {rows.sums[0], rows.sums[1]};
      if (begins_chunk) rows.sums[0] = rows.sums[1] = {};
      rows.softmax(tile, scale, decay);
      shared.unread = rows.sums[0].total + rows.sums[1].total;  // or the assembler waits before the softmax
      await_products<0>();
      pin(rows.weighted);
      ring.release(number - 1);
      if (begins_chunk) {
        rows.fold_chunk(before, shared.folded);
        decay[0] = decay[1] = 0;
      }
      rows.decay_weighted(decay);
      rows.round_weights();
    }

    Tile& last_values = ring.await_filled(number - 1);
    clear_from(task.keys - (task.end_tile - 1) * KEYS, last_values, warp / 4);
    rows.start_weighing(last_values);
    await_products<0>();
    pin(rows.weighted);
    ring.release(number - 1);
    if (SPLIT) {
      rows.store_chunk(out);
    } else {
      rows.fold_chunk(rows.sums, shared.folded);
      rows.store_result(out);
    }
  });
}

// A sequence's keys are in `pages` if PAGED, and otherwise begin at its entry in `key_starts`.
extern "C" __global__ __launch_bounds__(THREADS, THREADS == 256 ? 2 : 1) void attention(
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
    const bf16* sinks,
    bf16* out,
    float* log_sums,
    float* chunk_values,
    Sums* chunk_sums) {
  let_next_kernel_start();
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const Sequences sequences = {query_starts, key_lengths, key_starts, pages, count, pages_stride};
  shared.ring.initialize(FP8 ? WIDENING_WARPS : 2 * PIECES, WARPGROUPS * 4);
  if (FP8) shared.stored.initialize(2 * PIECES, WIDENING_WARPS);
  __syncthreads();
  const int warp = own_warp();
  if (warp < REQUESTING_WARP) {
    take_registers<WARPGROUPS == 1 || FP8 ? 232 : 240>();
    attend(shared, sequences, warp, q, sinks, scale, {out, log_sums, chunk_values, chunk_sums, tokens});
  } else {
    give_registers<FP8 ? 40 : 24>();
    if (warp == REQUESTING_WARP) {
      request_tiles(shared, sequences, keys, values);
    } else if constexpr (FP8) {
      widen_tiles(shared, sequences, warp - REQUESTING_WARP - 1);
    }
  }
}
