// Causal attention with the same bits in training, prefill and decode. `attention.py` sets the constants.
//
// A row is one query head of one token. It walks its keys in tiles that begin at multiples of KEYS, starts afresh at
// each multiple of CHUNK, and folds the chunks from left to right. So it changes no bit whether one block takes all its
// chunks, or they are SPLIT among many and `attention_fold.cu` folds them.
//
// One warp requests keys and values, and each warpgroup has 64 rows. It takes a tile's softmax while the tensor cores
// weigh the values of the tile before, as in FlashAttention-3.
#include "attention_sums.cuh"

constexpr int KEYS = 2 * PAGE;
constexpr int HEADS = KV_HEADS * GROUP;
constexpr int ROWS = WARPGROUPS * 64;
constexpr int OWN_ROWS = FEW_ROWS ? 1 : 2;  // of a thread. With up to 8 rows, no thread has a second one
constexpr int PANELS = SIZE / 64;

// Of keys or of values.
struct alignas(1024) Tile {
  uint4 panels[PANELS][KEYS][8];
};

struct Shared {
  Ring<Tile, BUFFERS> ring;  // each tile's keys, then its values
  float4 folded[SPLIT ? 1 : SIZE / 8][SPLIT ? 1 : WARPGROUPS * 128];  // each thread's, for want of registers
  volatile float unread;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Sequences {
  const int *query_starts, *key_lengths, *key_starts, *pages;
  int count, pages_stride;
};

// Some rows of one sequence and key/value head, and the tiles that they walk.
struct Task {
  int sequence, first_token, queries, keys;
  int kv_head, first_row, first_tile, end_tile;

  int row_tiles() const { return cdiv(queries * GROUP, ROWS); }
  int position(int row) const { return keys - queries + min(row / GROUP, queries - 1); }
};

template <class Work>
void for_own_tasks(const Sequences& sequences, Work work) {
  const auto of_sequence = [&](int sequence) {
    const int start = sequences.query_starts[sequence];
    return Task{sequence, start, sequences.query_starts[sequence + 1] - start, sequences.key_lengths[sequence]};
  };
  const auto count = [&](int sequence) {
    const Task task = of_sequence(sequence);
    return task.row_tiles() * KV_HEADS * (SPLIT ? cdiv(task.keys, CHUNK) : 1);
  };
  for_own_places(sequences.count, count, [&](int sequence, u32 place) {
    Task task = of_sequence(sequence);
    const u32 row_tiles = task.row_tiles();
    task.first_row = (row_tiles - 1 - place % row_tiles) * ROWS;  // the longest first
    task.kv_head = place / row_tiles % KV_HEADS;
    task.first_tile = place / row_tiles / KV_HEADS * (CHUNK / KEYS);
    task.end_tile = SPLIT ? min(task.first_tile + CHUNK / KEYS, cdiv(task.keys, KEYS))
                          : task.position(task.first_row + ROWS - 1) / KEYS + 1;
    work(task);
  });
}

// Each of the first lanes requests one panel of one page.
void request_tiles(Shared& shared, const Sequences& sequences, const TensorMap& keys, const TensorMap& values) {
  const int half = own_lane() / PANELS, panel = own_lane() % PANELS;
  u32 number = 0;
  for_own_tasks(sequences, [&](const Task& task) {
    for (int tile = task.first_tile; tile < task.end_tile; ++tile) {
      const int page = min(2 * tile + half, (task.keys - 1) / PAGE);
      const int slot = PAGED ? sequences.pages[task.sequence * sequences.pages_stride + page] * PAGE
                             : sequences.key_starts[task.sequence] + page * PAGE;
      if (!PAGED || (tile + 1) * KEYS > task.position(0)) await_inputs();  // earlier steps wrote the others
      UNROLL for (int part = 0; part < 2; ++part, ++number) {
        Tile& buffer = shared.ring.await_empty(number);
        Barrier& arrived = shared.ring.filling(number);
        if (half < 2) {
          arrived.arrive_expecting(sizeof(Tile) / (2 * PANELS));
          void* target = buffer.panels[panel][half * PAGE];
          copy_box(target, part ? values : keys, 0, slot, task.kv_head * PANELS + panel, arrived, SPLIT);
        }
        __syncwarp();
      }
    }
  });
  await_inputs();  // even without a task, or the next kernel could overtake the one before
}

struct Outputs {
  bf16* values;
  float* log_sums;
  float* chunk_values;  // these two if SPLIT
  Sums* chunk_sums;
  int tokens;
};

// What a thread holds of two rows, which lie 8 apart. Entry `i` of an array of sums is in the row `i / 2 % 2`, and in
// the column `i / 4 * 8 + lane % 4 * 2 + i % 2`.
struct TwoRows {
  const Task& task;
  int first;
  u32 queries[SIZE / 4];
  float scores[KEYS / 2] = {};
  u32 weights[KEYS / 4];
  float weighted[SIZE / 2] = {};
  Sums sums[2];  // of this chunk. The totals are of this thread's columns
  Sums folded_sums[2];

  int row(int which) const { return first + 8 * which; }
  bool exists(int which) const { return row(which) < task.queries * GROUP; }
  int token(int which) const { return task.first_token + min(row(which) / GROUP, task.queries - 1); }
  int head(int which) const { return task.kv_head * GROUP + row(which) % GROUP; }
  u64 place(int which) const { return u64(token(which)) * HEADS + head(which); }
  static constexpr bool is_used(int i) { return i / 2 % 2 < OWN_ROWS; }
  static int column(int i) { return i / 4 * 8 + own_lane() % 4 * 2 + i % 2; }

  void load_queries(const bf16* q) {
    UNROLL for (int i = 0; i < SIZE / 2; i += 2) {
      queries[i / 2] = *reinterpret_cast<const u32*>(q + place(i / 2 % 2) * SIZE + column(i));
    }
  }

  void start_scoring(const Tile& keys) {
    pin(scores);
    begin_products();
    UNROLL for (int step = 0; step < SIZE / 16; ++step) {
      wgmma(scores, queries + 4 * step, &keys, step / 4 * sizeof(keys.panels[0]) + step % 4 * 32, step > 0);
    }
    commit_products();
  }

  void start_weighing(const Tile& values) {
    pin(weighted);
    begin_products();
    UNROLL for (int step = 0; step < KEYS / 16; ++step) {
      wgmma<true>(weighted, weights + 4 * step, &values, step * 16 * 128, true, sizeof(values.panels[0]));
    }
    commit_products();
  }

  // Turns the scores into weights, and says by how much the earlier ones have decayed.
  void softmax(int tile, float scale, float (&decay)[2]) {
    const float MINUS_INFINITY = __uint_as_float(0xFF800000);
    if ((tile + 1) * KEYS - 1 > task.position(task.first_row)) {
      UNROLL for (int i = 0; i < KEYS / 2; ++i) {
        if (is_used(i) && tile * KEYS + column(i) > task.position(row(i / 2 % 2))) scores[i] = MINUS_INFINITY;
      }
    }
    UNROLL for (int which = 0; which < OWN_ROWS; ++which) {
      float highest = scores[2 * which];
      UNROLL for (int i = 2 * which; i < KEYS / 2; i += 4) highest = fmaxf(highest, fmaxf(scores[i], scores[i + 1]));
      UNROLL for (int other = 1; other < 4; other *= 2) highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, other));
      highest = fmaxf(highest * scale, sums[which].highest);
      decay[which] = exp2_approx(sums[which].highest - highest);
      sums[which] = {highest, sums[which].total * decay[which]};
    }
    UNROLL for (int i = 0; i < KEYS / 2; ++i) {
      scores[i] = fmaf(scores[i], scale, -sums[i / 2 % 2].highest);
      if (!is_used(i)) continue;
      scores[i] = exp2_approx(scores[i]);
      sums[i / 2 % 2].total += scores[i];
    }
  }

  void round_weights() {
    UNROLL for (int i = 0; i < KEYS / 2; i += 2) weights[i / 2] = round_to_bf16(scores[i], scores[i + 1]);
  }

  static Sums of_all_columns(Sums own) {
    UNROLL for (int other = 1; other < 4; other *= 2) own.total += __shfl_xor_sync(ALL_LANES, own.total, other);
    return own;
  }

  // Folds a chunk that has ended into the earlier ones, which wait in shared memory. `weighted` becomes the result.
  void fold_chunk(const Sums (&chunk)[2], Shared& shared) {
    const Shares upper = fold(folded_sums[0], of_all_columns(chunk[0]));
    const Shares lower = fold(folded_sums[1], of_all_columns(chunk[1]));
    UNROLL for (int i = 0; i < SIZE / 2; i += 4) {
      float4& kept = shared.folded[i / 4][threadIdx.x];
      const float4 earlier = kept;
      weighted[i] = upper.fold(earlier.x, weighted[i]);
      weighted[i + 1] = upper.fold(earlier.y, weighted[i + 1]);
      weighted[i + 2] = lower.fold(earlier.z, weighted[i + 2]);
      weighted[i + 3] = lower.fold(earlier.w, weighted[i + 3]);
      kept = {weighted[i], weighted[i + 1], weighted[i + 2], weighted[i + 3]};
    }
  }

  void store_result(const Outputs& out) const {
    UNROLL for (int which = 0; which < 2; ++which) {
      if (!exists(which)) continue;
      const Sums all = folded_sums[which];
      const float inverse = 1 / all.total;
      UNROLL for (int i = 2 * which; i < SIZE / 2; i += 4) {
        const u32 pair = round_to_bf16(weighted[i] * inverse, weighted[i + 1] * inverse);
        *reinterpret_cast<u32*>(out.values + place(which) * SIZE + column(i)) = pair;
      }
      out.log_sums[u64(head(which)) * out.tokens + token(which)] = (all.highest + log2f(all.total)) * 0.69314718f;
    }
  }

  void store_chunk(const Outputs& out) const {
    UNROLL for (int which = 0; which < 2; ++which) {
      const Sums all = of_all_columns(sums[which]);
      if (!exists(which)) continue;
      const u64 at = place(which) + task.first_tile / (CHUNK / KEYS) * out.tokens * HEADS;
      out.chunk_sums[at] = all;
      UNROLL for (int i = 2 * which; i < SIZE / 2; i += 4) {
        *reinterpret_cast<float2*>(out.chunk_values + at * SIZE + column(i)) = {weighted[i], weighted[i + 1]};
      }
    }
  }
};

// Slots past a sequence's end may hold anything, and a weight of 0 would not remove a NaN.
void clear_from(int key, Tile& values, int warpgroup) {
  if (key >= KEYS) return;
  for (int piece = key * 8 + threadIdx.x % 128; piece < KEYS * 8; piece += 128) {
    UNROLL for (auto& panel : values.panels) panel[piece / 8][piece % 8] = {};
  }
  publish_stores();
  meet(1 + warpgroup, 128);
}

void attend(Shared& shared, const Sequences& sequences, int warp, const bf16* q, float scale, const Outputs& out) {
  auto& ring = shared.ring;
  u32 number = 0;  // of the next keys. Their values are one later
  for_own_tasks(sequences, [&](const Task& task) {
    await_inputs();
    TwoRows rows = {task, task.first_row + warp * 16 + own_lane() / 4};
    rows.load_queries(q);
    if (!SPLIT) {
      UNROLL for (auto& each : shared.folded) each[threadIdx.x] = {};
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
        rows.fold_chunk(before, shared);
        decay[0] = decay[1] = 0;
      }
      UNROLL for (int i = 0; i < SIZE / 2; ++i) rows.weighted[i] *= decay[i / 2 % OWN_ROWS];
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
      rows.fold_chunk(rows.sums, shared);
      rows.store_result(out);
    }
  });
}

// A sequence's keys are in `pages` if PAGED, and otherwise begin at its entry in `key_starts`.
extern "C" __global__ __launch_bounds__((WARPGROUPS + 1) * 128, 3 - WARPGROUPS) void attention(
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
    bf16* out,
    float* log_sums,
    float* chunk_values,
    Sums* chunk_sums) {
  let_next_kernel_start();
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const Sequences sequences = {query_starts, key_lengths, key_starts, pages, count, pages_stride};
  shared.ring.initialize(2 * PANELS, WARPGROUPS * 4);
  __syncthreads();
  const int warp = own_warp();
  if (warp < WARPGROUPS * 4) {
    take_registers<WARPGROUPS == 1 ? 232 : 240>();
    attend(shared, sequences, warp, q, scale, {out, log_sums, chunk_values, chunk_sums, tokens});
  } else {
    give_registers<24>();
    if (warp == WARPGROUPS * 4) request_tiles(shared, sequences, keys, values);
  }
}
