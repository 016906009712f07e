// Folds the chunks that `attention.cu` has stored when it is SPLIT. A block has one row, and a thread one column.
// It loads several chunks AT_ONCE, since it would wait as long for one.
#include "attention_sums.cuh"

extern "C" __global__ __launch_bounds__(SIZE, 1) void attention_fold(
    const int* query_starts,
    const int* key_lengths,
    int tokens,
    const bf16* sinks,
    const float* weighted,
    const Sums* sums,
    bf16* out) {
  let_next_kernel_start();
  const int start = query_starts[blockIdx.y], stop = query_starts[blockIdx.y + 1];
  const int chunks = cdiv(key_lengths[blockIdx.y], CHUNK);
  const int row = start * HEADS + blockIdx.x;
  await_inputs();
  if (row >= stop * HEADS) return;
  Sums folded = first_sums(sinks, blockIdx.x % HEADS);
  float value = 0;
  for (int first = 0; first < chunks; first += AT_ONCE) {
    Sums next[AT_ONCE];
    float values[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; ++i) {
      const int place = min(first + i, chunks - 1) * tokens * HEADS + row;
      next[i] = sums[place];
      values[i] = weighted[place * SIZE + threadIdx.x];
    }
    UNROLL for (int i = 0; i < AT_ONCE; ++i) {
      if (first + i >= chunks) next[i] = {};  // which changes nothing
      value = fold(folded, next[i]).fold(value, values[i]);
    }
  }
  out[row * SIZE + threadIdx.x] = round_to_bf16(value * (1 / folded.total), 0);
}
