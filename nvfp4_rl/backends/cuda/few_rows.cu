// A GEMM for decoding, where each matrix meets few rows and the time goes into reading it. `few_rows.py` sets the
// constants. The weights take the tensor core's wide side, and the rows its narrow one.
//
// A block has one warp that requests weights, one that requests rows, and WARPS that multiply. The first does not wait
// for the kernel before, so the weights are there when the rows are. Each sum walks the inner dimension in order, as in
// every other exact GEMM, and so has their bits.
#include "few_rows_weights.cuh"

constexpr int OCTETS = ROWS / 8;
constexpr int COLUMN_TILES = cdiv(OUTPUTS, COLUMNS);

struct Buffer {
  WEIGHTS weights;
  bf16 rows[ROWS][DEPTH + 8];  // padded, so that eight rows lie in different banks
};

constexpr int BUFFERS = (SHARED_BYTES - 4 * EXPERTS - 2 * 1024) / sizeof(Buffer);

struct Shared {
  Ring<Buffer, BUFFERS> ring;
  int offsets[EXPERTS + 1];
};
static_assert(BUFFERS >= 2 && sizeof(Shared) <= SHARED_BYTES);

struct Tile {
  int expert, row, rows, column;
};

// Deals the tiles of all experts to the blocks in turn. Every warp works that out for itself, 32 experts at a time.
template <class Work>
void for_own_tiles(const int* offsets, Work work) {
  const int lane = own_lane();
  int place = blockIdx.x;
  for (int base = 0; base < EXPERTS; base += 32) {
    const int first = offsets[min(base + lane, EXPERTS)], stop = offsets[min(base + lane + 1, EXPERTS)];
    const int count = cdiv(stop - first, ROWS);
    int end = count;  // of this expert's tiles, in the 32's
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = __shfl_up_sync(ALL_LANES, end, distance);
      if (lane >= distance) end += earlier;
    }
    const int places = __shfl_sync(ALL_LANES, end, 31) * COLUMN_TILES;
    for (; place < places; place += gridDim.x) {
      const int row_tile = place / COLUMN_TILES;
      const int owner = __popc(__ballot_sync(ALL_LANES, end <= row_tile));
      const int row = __shfl_sync(ALL_LANES, first + (row_tile - end + count) * ROWS, owner);
      const int rows = min(__shfl_sync(ALL_LANES, stop, owner) - row, ROWS);
      work(Tile{base + owner, row, rows, place % COLUMN_TILES * COLUMNS});
    }
    place -= places;
  }
}

void request_weights(Shared& shared, const TensorMap& values, const TensorMap& scales) {
  u32 number = 0;
  for_own_tiles(shared.offsets, [&](Tile tile) {
    for (int depth = 0; depth < INPUTS; depth += DEPTH, ++number) {
      Buffer& buffer = shared.ring.await_empty(number);
      if (own_lane() == 0) {
        Barrier& arrived = shared.ring.filling(number);
        arrived.arrive_expecting(sizeof(WEIGHTS));
        buffer.weights.request(values, scales, tile.expert, tile.column, depth, arrived);
      }
      __syncwarp();
    }
  });
}

void request_rows(Shared& shared, const bf16* x) {
  constexpr u32 PIECES = DEPTH / 8;
  u32 number = 0;
  for_own_tiles(shared.offsets, [&](Tile tile) {
    await_inputs();
    for (int depth = 0; depth < INPUTS; depth += DEPTH, ++number) {
      Buffer& buffer = shared.ring.await_empty(number);
      const bf16* corner = x + u64(tile.row) * INPUTS + depth;
      UNROLL for (u32 first = 0; first < ROWS * PIECES; first += 32) {
        const u32 row = (first + own_lane()) / PIECES, column = (first + own_lane()) % PIECES * 8;
        if (row < tile.rows) copy_16_bytes(&buffer.rows[row][column], corner + row * INPUTS + column);
      }
      shared.ring.filling(number).arrive_after_own_copies();
    }
  });
  await_inputs();  // even without a tile, or the next kernel could overtake the one before
  await_own_copies();
}

using Sums = float[STRIPS][OCTETS][4];

// Rows past the tile's hold anything. Their sums are not stored.
void add_products(Sums& sums, const Buffer& buffer, int warp) {
  const int lane = own_lane();
  UNROLL for (int pair = 0; pair < STEPS; pair += 2) {
    u32 rows[OCTETS][4];
    UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
      load_matrices(rows[octet], &buffer.rows[octet * 8 + lane % 8][pair * 16 + lane / 8 * 8]);
    }
    UNROLL for (int step = 0; step < 2; ++step) {
      u32 weights[STRIPS][4];
      buffer.weights.read(weights, warp, pair + step);
      UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
        UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
          mma(sums[strip][octet], weights[strip], rows[octet][2 * step], rows[octet][2 * step + 1]);
        }
      }
    }
  }
}

// Calls `visit(sum, index)` for each of this lane's sums that has a place in the output.
template <class Visit>
void for_outputs(Sums& sums, Tile tile, int warp, Visit visit) {
  UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
    UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
      UNROLL for (int i = 0; i < 4; ++i) {
        const int row = octet * 8 + own_lane() % 4 * 2 + i % 2;
        const int column = tile.column + WEIGHTS::column(warp, strip) + i / 2 * 8;
        if (row < tile.rows && column < OUTPUTS) visit(sums[strip][octet][i], u64(tile.row + row) * OUTPUTS + column);
      }
    }
  }
}

void round_to(float& out, float value) { out = value; }
void round_to(bf16& out, float value) { out = round_to_bf16(value, 0); }
float widen(float value) { return value; }

void multiply(Shared& shared, int warp, const OUT* onto, OUT* out) {
  u32 number = 0;
  for_own_tiles(shared.offsets, [&](Tile tile) {
    await_inputs();
    Sums sums = {};
    for (int depth = 0; depth < INPUTS; depth += DEPTH, ++number) {
      add_products(sums, shared.ring.await_filled(number), warp);
      shared.ring.release(number);
    }
    for_outputs(sums, tile, warp, [&](float& sum, u64 index) {
      OUT rounded;
      sum *= WEIGHTS::FACTOR;
      round_to(rounded, sum);
      if (ADDS) sum = widen(rounded) + widen(onto[index]);
    });
    for_outputs(sums, tile, warp, [&](float sum, u64 index) { round_to(out[index], sum); });
  });
}

// Without `offsets` there is one matrix, and it meets all `rows`.
extern "C" __global__ __launch_bounds__((WARPS + 2) * 32, BLOCKS) void few_rows(
    const __grid_constant__ TensorMap values,
    const __grid_constant__ TensorMap scales,
    const bf16* x,
    const int* offsets,
    int rows,
    const OUT* onto,
    OUT* out) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  shared.ring.initialize(1 + 32, WARPS);
  for (int expert = threadIdx.x; expert <= EXPERTS; expert += blockDim.x) {
    shared.offsets[expert] = offsets ? offsets[expert] : expert * rows;
  }
  __syncthreads();
  const int warp = own_warp();
  if (warp < WARPS) {
    multiply(shared, warp, onto, out);
  } else if (warp == WARPS) {
    request_weights(shared, values, scales);
  } else {
    request_rows(shared, x);
  }
}
