// A GEMM for decoding, where each matrix meets few rows and the time goes into reading it. `few_rows.py` sets the
// constants. The weights take the tensor core's wide side, and the rows its narrow one.
//
// A block has one warp that requests weights, one that requests rows, and WARPS that multiply. The first does not wait
// for earlier kernels, so the weights are there when the rows are. Each sum walks the inner dimension in order, as in
// every other exact GEMM, and so has their bits.
#include "few_rows_weights.cuh"

constexpr int COLUMN_TILES = cdiv(OUTPUTS, COLUMNS);
constexpr bool BY_WARPGROUP = ROWS > 8 && WARPS % 4 == 0;  // for 8 rows, a warp's own instruction is faster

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

// Has one lane call `request(buffer, tile, depth, barrier)` for so many `bytes` of every buffer.
template <class Request>
void fill_buffers(Shared& shared, int bytes, Request request) {
  u32 number = 0;
  for_own_tiles(shared.offsets, [&](Tile tile) {
    for (int depth = 0; depth < INPUTS; depth += DEPTH, ++number) {
      Buffer& buffer = shared.ring.await_empty(number);
      if (own_lane() == 0) {
        shared.ring.filling(number).arrive_expecting(bytes);
        request(buffer, tile, depth, shared.ring.filling(number));
      }
      __syncwarp();
    }
  });
}

// Entry `i` is in the row `i / 4 * 8 + lane % 4 * 2 + i % 2`. Rows past the tile's are multiplied too, and not stored.
using Sums = float[STRIPS][ROWS / 2];

void add_by_warp(Sums& sums, const Buffer& buffer, int warp) {
  const int lane = own_lane();
  UNROLL for (int panel = 0; panel < DEPTH / 64; ++panel) {
    Operands weights;
    buffer.weights.read(weights, warp, panel);
    UNROLL for (int pair = 0; pair < 2; ++pair) {
      UNROLL for (int row = 0; row < ROWS; row += 8) {
        u32 rows[4];
        load_matrices(rows, &buffer.rows[panel][row + lane % 8][(4 * pair + lane / 8) ^ lane % 8]);
        UNROLL for (int step = 0; step < 2; ++step) {
          UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
            mma(&sums[strip][row / 2], weights[2 * pair + step][strip], rows[2 * step], rows[2 * step + 1]);
          }
        }
      }
    }
  }
}

void add_by_warpgroup(Sums& sums, const Buffer& buffer, int warp) {
  UNROLL for (int panel = 0; panel < DEPTH / 64; ++panel) {
    Operands weights;
    buffer.weights.read(weights, warp, panel);
    begin_products();
    UNROLL for (int step = 0; step < 4; ++step) {
      UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
        wgmma(sums[strip], weights[step][strip], buffer.rows, panel * sizeof(buffer.rows[0]) + 32 * step);
      }
    }
    commit_products();
    await_products<1>();
  }
  await_products<0>();
  UNROLL for (int strip = 0; strip < STRIPS; ++strip) pin(sums[strip]);
}

// Calls `visit(strip, i, index)` for each of this lane's sums that has a place in the output.
template <class Visit>
void for_outputs(Tile tile, int warp, Visit visit) {
  UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
    UNROLL for (int i = 0; i < ROWS / 2; ++i) {
      const int row = i / 4 * 8 + own_lane() % 4 * 2 + i % 2;
      const int column = tile.column + WEIGHTS::column(warp, strip) + i / 2 % 2 * 8;
      if (row < tile.rows && column < OUTPUTS) visit(strip, i, u64(tile.row + row) * OUTPUTS + column);
    }
  }
}

void round_to(float& out, float value) { out = value; }
void round_to(bf16& out, float value) { out = round_to_bf16(value, 0); }
float widen(float value) { return value; }
float widen(bf16 value) { return __uint_as_float(u32(value) << 16); }

void multiply(Shared& shared, int warp, const OUT* onto, OUT* out) {
  u32 number = 0;
  for_own_tiles(shared.offsets, [&](Tile tile) {
    await_inputs();
    Sums added = {};
    if (ADDS) for_outputs(tile, warp, [&](int strip, int i, u64 index) { added[strip][i] = widen(onto[index]); });
    Sums sums = {};
    for (int depth = 0; depth < INPUTS; depth += DEPTH, ++number) {
      const Buffer& buffer = shared.ring.await_filled(number);
      if constexpr (BY_WARPGROUP) {
        add_by_warpgroup(sums, buffer, warp);
      } else {
        add_by_warp(sums, buffer, warp);
      }
      shared.ring.release(number);
    }
    for_outputs(tile, warp, [&](int strip, int i, u64 index) {
      OUT rounded;
      round_to(rounded, sums[strip][i] * WEIGHTS::FACTOR);
      if (ADDS) round_to(rounded, widen(rounded) + added[strip][i]);
      out[index] = rounded;
    });
  });
}

// Without `offsets`, the experts are the pieces of one matrix along its inner dimension. Each meets its piece of all
// the `rows`, and has that many in the output.
extern "C" __global__ __launch_bounds__((WARPS + 2) * 32, BLOCKS) void few_rows(
    const __grid_constant__ TensorMap values,
    const __grid_constant__ TensorMap scales,
    const __grid_constant__ TensorMap x,
    const int* offsets,
    int rows,
    const OUT* onto,
    OUT* out) {
  let_next_kernel_start();
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  shared.ring.initialize(2, WARPS);
  for (int expert = threadIdx.x; expert <= EXPERTS; expert += blockDim.x) {
    shared.offsets[expert] = offsets ? offsets[expert] : expert * rows;
  }
  __syncthreads();
  const int warp = own_warp();
  if (warp < WARPS) {
    multiply(shared, warp, onto, out);
  } else if (warp == WARPS) {
    fill_buffers(shared, sizeof(WEIGHTS), [&](Buffer& buffer, Tile tile, int depth, Barrier& arrived) {
      buffer.weights.request({values, scales}, tile.expert, tile.column, depth, arrived);
    });
  } else {
    prefetch_map(x);
    fill_buffers(shared, sizeof(Buffer::rows), [&](Buffer& buffer, Tile tile, int depth, Barrier& arrived) {
      const int piece = offsets ? 0 : tile.expert;
      await_inputs();
      copy_box(buffer.rows, x, 0, tile.row - piece * rows, (piece * INPUTS + depth) / 64, arrived, false);
    });
    await_inputs();  // even without a tile, or the next kernel could overtake the earlier ones
  }
}
