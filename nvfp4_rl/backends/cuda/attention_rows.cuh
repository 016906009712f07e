// Attention's arithmetic, as one thread does it.
#pragma once

#include "attention_sums.cuh"
#include "attention_tasks.cuh"

constexpr int WARPGROUPS = cdiv(ROWS, 64);
constexpr int HEADS = KV_HEADS * GROUP;
constexpr int PANELS = SIZE / 64;
constexpr int OWN_ROWS = FEW_ROWS ? 1 : 2;  // with up to 8 rows in a task, no thread has a second one

// Of keys or of values.
struct alignas(1024) Tile {
  uint4 panels[PANELS][KEYS][8];
};

// Each thread's weighted values of the chunks that have ended, for want of registers.
using Folded = float4[SPLIT ? 1 : SIZE / 8][SPLIT ? 1 : WARPGROUPS * 128];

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

  // Where in a head entry `i` of the queries or of `weighted` lies. A lane that reads FP8 codes has four in a row.
  static int component(int i) {
    return FP8 && SPLIT ? i / 8 * 16 + own_lane() % 4 * 4 + i / 4 % 2 * 2 + i % 2 : column(i);
  }

  void load_queries(const bf16* q) {
    UNROLL for (int i = 0; i < SIZE / 2; i += 2) {
      queries[i / 2] = *reinterpret_cast<const u32*>(q + place(i / 2 % 2) * SIZE + component(i));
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
      UNROLL for (int other = 1; other < 4; other *= 2) {
        highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, other));
      }
      highest = fmaxf(highest * scale, sums[which].highest);
      decay[which] = exp2_approx(sums[which].highest - highest);
      sums[which] = {highest, sums[which].total * decay[which]};
    }
    UNROLL for (int i = 0; i < KEYS / 2; ++i) {
      scores[i] = fmaf(scores[i], scale, -sums[i / 2 % 2].highest);
      if (!is_used(i)) continue;  // only here: if some scores stay untouched, the assembler ends all overlap
      scores[i] = exp2_approx(scores[i]);
      sums[i / 2 % 2].total += scores[i];
    }
  }

  void decay_weighted(const float (&decay)[2]) {
    UNROLL for (int i = 0; i < SIZE / 2; ++i) weighted[i] *= decay[i / 2 % OWN_ROWS];
  }

  void round_weights() {
    UNROLL for (int i = 0; i < KEYS / 2; i += 2) weights[i / 2] = round_to_bf16(scores[i], scores[i + 1]);
  }

  static Sums of_all_columns(Sums own) {
    UNROLL for (int other = 1; other < 4; other *= 2) own.total += __shfl_xor_sync(ALL_LANES, own.total, other);
    return own;
  }

  // Folds a chunk that has ended into the earlier ones. `weighted` becomes the result.
  void fold_chunk(const Sums (&chunk)[2], Folded& folded) {
    const Shares upper = fold(folded_sums[0], of_all_columns(chunk[0]));
    const Shares lower = fold(folded_sums[1], of_all_columns(chunk[1]));
    UNROLL for (int i = 0; i < SIZE / 2; i += 4) {
      float4& kept = folded[i / 4][threadIdx.x];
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
        *reinterpret_cast<u32*>(out.values + place(which) * SIZE + component(i)) = pair;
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
        *reinterpret_cast<float2*>(out.chunk_values + at * SIZE + component(i)) = {weighted[i], weighted[i + 1]};
      }
    }
  }
};
