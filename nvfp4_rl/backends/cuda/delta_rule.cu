// The gated delta rule's walk through a sequence, token by token. `delta_rule.py` sets the constants.
//
// A block has some rows of one head's matrix in its registers. Each token must wait for the one before, so the time is
// that of one chain of operations. To keep memory out of that chain, the next tokens are fetched during these ones.
#include "common.cuh"

constexpr int CHANNELS = (2 * KEY_HEADS + HEADS) * SIZE;
constexpr int LANES = 8;  // that share two rows. More would lengthen the chain, and fewer would leave cores idle
constexpr int THREADS = ROWS / 2 * LANES;
constexpr int TOKENS = 8;  // that are fetched at once
constexpr int FETCHERS = THREADS / TOKENS;  // of one token

struct Token {
  float4 query[SIZE / 4], key[SIZE / 4];
  float2 values[ROWS / 2];
  float2 gates;  // the strength and the decay
};

// One thread's part of a token, on its way to shared memory.
struct Fetched {
  static constexpr int PIECES = cdiv(SIZE / 4, FETCHERS);
  static_assert(FETCHERS == ROWS / 2);

  float4 query[PIECES], key[PIECES];
  float2 values, gates;

  static int piece(int i) { return (i * FETCHERS + threadIdx.x % FETCHERS) % (SIZE / 4); }

  void load(const float* mixed, const float2* all_gates, u64 row, int head) {
    const auto* queries = reinterpret_cast<const float4*>(mixed + row * CHANNELS + head / (HEADS / KEY_HEADS) * SIZE);
    UNROLL for (int i = 0; i < PIECES; ++i) {
      query[i] = queries[piece(i)];
      key[i] = queries[KEY_HEADS * SIZE / 4 + piece(i)];
    }
    const float* of_the_block = mixed + row * CHANNELS + 2 * KEY_HEADS * SIZE + blockIdx.x * ROWS;
    values = reinterpret_cast<const float2*>(of_the_block)[threadIdx.x % FETCHERS];
    gates = all_gates[row * HEADS + head];
  }

  void store(Token& token) const {
    UNROLL for (int i = 0; i < PIECES; ++i) token.query[piece(i)] = query[i], token.key[piece(i)] = key[i];
    token.values[threadIdx.x % FETCHERS] = values;
    token.gates = gates;
  }
};

// What a thread holds of two rows of the matrix.
struct TwoRows {
  static constexpr int PIECES = SIZE / 4 / LANES;

  float4 pieces[2][PIECES] = {};

  static int piece(int i) { return i * LANES + threadIdx.x % LANES; }

  void load(const float4* rows) {
    UNROLL for (int i = 0; i < 2 * PIECES; ++i) pieces[i % 2][i / 2] = rows[i % 2 * SIZE / 4 + piece(i / 2)];
  }

  void store(float4* rows) const {
    UNROLL for (int i = 0; i < 2 * PIECES; ++i) rows[i % 2 * SIZE / 4 + piece(i / 2)] = pieces[i % 2][i / 2];
  }

  float times(int row, const float4* vector) const {
    float even = 0, odd = 0;
    UNROLL for (int i = 0; i < PIECES; ++i) {
      const float4 a = pieces[row][i], b = vector[piece(i)];
      even = fmaf(a.z, b.z, fmaf(a.x, b.x, even));
      odd = fmaf(a.w, b.w, fmaf(a.y, b.y, odd));
    }
    float total = even + odd;
    UNROLL for (int other = 1; other < LANES; other *= 2) total += __shfl_xor_sync(ALL_LANES, total, other);
    return total;
  }

  // Returns both rows' outputs as BF16.
  u32 absorb(const Token& token) {
    const auto [strength, decay] = token.gates;
    const float2 values = token.values[threadIdx.x / LANES];
    const float known[2] = {times(0, token.key), times(1, token.key)};
    UNROLL for (int row = 0; row < 2; ++row) {
      const float correction = strength * fmaf(-decay, known[row], row ? values.y : values.x);
      const auto corrected = [&](float old, float key) { return fmaf(correction, key, old * decay); };
      UNROLL for (int i = 0; i < PIECES; ++i) {
        const float4 a = pieces[row][i], k = token.key[piece(i)];
        pieces[row][i] = {corrected(a.x, k.x), corrected(a.y, k.y), corrected(a.z, k.z), corrected(a.w, k.w)};
      }
    }
    return round_to_bf16(times(0, token.query), times(1, token.query));
  }
};

// Each sequence has `recent` spare rows in `mixed` and `gates`, for the tokens that run again.
extern "C" __global__ __launch_bounds__(THREADS) void delta_rule(
    const float* mixed,
    const float2* gates,
    float4* matrices,
    u32* out,
    const int* query_starts,
    const int* key_lengths,
    const int* slots,
    const int* absorbed,
    const int* settled,
    int recent) {
  let_next_kernel_start();
  static_assert(sizeof(Token[2][TOKENS]) <= SHARED_BYTES);
  auto* buffers = reinterpret_cast<Token(*)[TOKENS]>(shared_memory());
  const int sequence = blockIdx.y, head = blockIdx.x * ROWS / SIZE;
  const int row = blockIdx.x * ROWS + threadIdx.x / LANES * 2;  // among all heads'
  const int start = query_starts[sequence], tokens = key_lengths[sequence] - absorbed[sequence];
  const int again = tokens - (query_starts[sequence + 1] - start), settling = settled[sequence] - absorbed[sequence];
  float4* stored = matrices + (u64(slots[sequence]) * HEADS * SIZE + row) * (SIZE / 4);
  TwoRows rows;
  if (absorbed[sequence] > 0) rows.load(stored);  // an earlier step wrote them
  await_inputs();

  Fetched next;
  const int own_token = threadIdx.x / FETCHERS;
  const auto fetch = [&](int first) {
    if (first + own_token < tokens) next.load(mixed, gates, start + sequence * recent + first + own_token, head);
  };
  const auto write = [&](int token, u32 pair) {
    if (token >= again && threadIdx.x % LANES == 0) out[(u64(start + token - again) * HEADS * SIZE + row) / 2] = pair;
  };
  fetch(0);
  for (int first = 0; first < tokens; first += TOKENS) {
    Token* buffer = buffers[first / TOKENS % 2];
    next.store(buffer[own_token]);
    __syncthreads();
    fetch(first + TOKENS);
    if (first + TOKENS < settling || (settling <= first && first + TOKENS <= tokens)) {
      u32 pairs[TOKENS];  // without a branch between them, a token's output overlaps with the next one's chain
      UNROLL for (int i = 0; i < TOKENS; ++i) pairs[i] = rows.absorb(buffer[i]);
      UNROLL for (int i = 0; i < TOKENS; ++i) write(first + i, pairs[i]);
    } else {
      for (int token = first; token < min(first + TOKENS, tokens); ++token) {
        write(token, rows.absorb(buffer[token - first]));
        if (token + 1 == settling) rows.store(stored);
      }
    }
  }
}
