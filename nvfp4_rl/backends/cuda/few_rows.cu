// A GEMM for decoding, where each matrix meets few rows and the time goes into reading it. `few_rows.py` sets the
// constants. The weights take the tensor core's wide side, and the rows its narrow one.
//
// A block has one warp that requests weights, one that requests rows, and WARPS that multiply. The first does not wait
// for the kernel before, so the weights are there when the rows are. Each sum walks the inner dimension in order, as in
// every other exact GEMM, and so has their bits.
#include "few_rows_weights.cuh"

constexpr int OCTETS = ROWS / 8;
constexpr int COLUMN_TILES = cdiv(OUTPUTS, COLUMNS);

struct alignas(1024) Buffer {
  uint4 rows[DEPTH / 64][ROWS][8];  // swizzled
  WEIGHTS weights;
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

template <class Work>
void for_own_tiles(const int* offsets, Work work) {
  const auto count = [&](int expert) { return cdiv(offsets[expert + 1] - offsets[expert], ROWS) * COLUMN_TILES; };
  for_own_places(EXPERTS, count, [&](int expert, u32 place) {
    const int row = offsets[expert] + place / COLUMN_TILES * ROWS;
    work(Tile{expert, row, min(offsets[expert + 1] - row, ROWS), int(place % COLUMN_TILES * COLUMNS)});
  });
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

void request_rows(Shared& shared, const bf16* x, const TensorMap& x_map) {
  constexpr u32 PIECES = DEPTH / 8;
  u32 number = 0;
  for_own_tiles(shared.offsets, [&](Tile tile) {
    await_inputs();
    for (int depth = 0; depth < INPUTS; depth += DEPTH, ++number) {
      Buffer& buffer = shared.ring.await_empty(number);
      Barrier& arrived = shared.ring.filling(number);
      if (X_BY_TMA) {
        if (own_lane() == 0) {
          arrived.arrive_expecting(sizeof(buffer.rows));
          copy_box(buffer.rows, x_map, 0, tile.row, depth / 64, arrived);
        }
        __syncwarp();
        continue;
      }
      const bf16* corner = x + u64(tile.row) * INPUTS + depth;
      for (u32 place = own_lane(); place < tile.rows * PIECES; place += 32) {
        const u32 row = place / PIECES, piece = place % PIECES;
        copy_16_bytes(&buffer.rows[piece / 8][row][(piece ^ row) % 8], corner + row * INPUTS + piece * 8);
      }
      arrived.arrive_after_own_copies();
    }
  });
  await_inputs();  // even without a tile, or the next kernel could overtake the one before
  await_own_copies();
}

using Sums = float[STRIPS][ROWS / 2];

// Rows past the tile's hold anything. Their sums are not stored.
void add_products(Sums& sums, const Buffer& buffer, int warp) {
  const int lane = own_lane();
  if (BY_WARPGROUP && !X_BY_TMA) publish_stores();
  UNROLL for (int panel = 0; panel < DEPTH / 64; ++panel) {
    Operands weights;
    buffer.weights.read(weights, warp, panel);
    if constexpr (BY_WARPGROUP) {
      begin_products();
      UNROLL for (int step = 0; step < 4; ++step) {
        UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
          wgmma(sums[strip], weights[step][strip], buffer.rows, panel * sizeof(buffer.rows[0]) + 32 * step);
        }
      }
      commit_products();
      await_products<1>();
    } else {
      UNROLL for (int pair = 0; pair < 2; ++pair) {
        UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
          u32 rows[4];
          load_matrices(rows, &buffer.rows[panel][8 * octet + lane % 8][(4 * pair + lane / 8) ^ lane % 8]);
          UNROLL for (int step = 0; step < 2; ++step) {
            UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
              mma(&sums[strip][4 * octet], weights[2 * pair + step][strip], rows[2 * step], rows[2 * step + 1]);
            }
          }
        }
      }
    }
  }
  if (BY_WARPGROUP) {
    await_products<0>();
    UNROLL for (int strip = 0; strip < STRIPS; ++strip) pin(sums[strip]);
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
        if (row < tile.rows && column < OUTPUTS) visit(sums[strip][4 * octet + i], u64(tile.row + row) * OUTPUTS + column);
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
    const __grid_constant__ TensorMap x_map,
    const bf16* x,
    const int* offsets,
    int rows,
    const OUT* onto,
    OUT* out) {
  let_next_kernel_start();
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  shared.ring.initialize(1 + (X_BY_TMA ? 1 : 32), WARPS);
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
    request_rows(shared, x, x_map);
  }
}
