// The forms of weights that `few_rows.cu` reads. Each is a buffer of COLUMNS x DEPTH weights, which knows how to
// `request` itself and how to `read` the tensor core's operands. A strip is the 16 columns of one such operand.
#pragma once

#include "common.cuh"

constexpr int COLUMNS = WARPS * STRIPS * 16;

struct Maps {
  const TensorMap &values, &scales;
};

// What a warp gives the tensor core for a panel of 64 inputs, which takes four steps.
using Operands = u32[4][STRIPS][4];

struct alignas(1024) PlainWeights {
  static constexpr float FACTOR = 1;  // that the sums lack

  uint4 panels[DEPTH / 64][COLUMNS][8];

  void request(const Maps& maps, int expert, int column, int depth, Barrier& arrived) {
    copy_box(panels, maps.values, 0, expert * OUTPUTS + column, depth / 64, arrived, true);
  }

  // The column of this lane's first sums. Its other sums are 8 columns later.
  static int column(int warp, int strip) { return (warp * STRIPS + strip) * 16 + own_lane() / 4; }

  void read(Operands& operands, int warp, int panel) const {
    const int lane = own_lane();
    UNROLL for (int step = 0; step < 4; ++step) {
      UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
        const int row = (warp * STRIPS + strip) * 16 + lane % 16;
        load_matrices(operands[step][strip], &panels[panel][row][(2 * step + lane / 16) ^ lane % 8]);
      }
    }
  }
};

// E4M3 codes, and for each column the value that the code 448 stands for, which is a power of two times that.
struct FP8Weights {
  static constexpr float FACTOR = 1;

  uint4 panels[cdiv(DEPTH, 128)][COLUMNS][8];  // with a DEPTH of 64, half of each row goes unused
  float amax[cdiv(COLUMNS, 32) * 32];

  void request(const Maps& maps, int, int column, int depth, Barrier& arrived) {
    UNROLL for (int i = 0; i < cdiv(DEPTH, 128); ++i) {
      copy_box(panels[i], maps.values, depth + 128 * i, column, 0, arrived, DEPTH >= 128);
    }
    copy_box(amax, maps.scales, column, 0, 0, arrived, false);
  }

  static int column(int warp, int strip) { return PlainWeights::column(warp, strip); }

  void read(Operands& operands, int warp, int panel) const {
    UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const int row = column(warp, strip) + 8 * half;
        const float scale = amax[row] * (0x1p120f / 448);
        const u32 factor = round_to_bf16(scale, scale);
        UNROLL for (int step = 0; step < 4; ++step) {
          const uint4& codes = panels[panel / 2][row][(panel % 2 * 4 + step) ^ row % 8];
          const auto* pairs = reinterpret_cast<const unsigned short*>(&codes) + own_lane() % 4;
          operands[step][strip][half] = widen_e4m3<0, 1>(pairs[0], factor);
          operands[step][strip][half + 2] = widen_e4m3<0, 1>(pairs[4], factor);
        }
      }
    }
  }
};

// Humming's layout, so that its kernel for many rows reads the same bytes. For 16 inputs and a band of 64 columns, each
// lane has a word of codes for each of the four strips, and each quad of lanes has two block scales for each.
struct alignas(128) PackedWeights {
  static constexpr float FACTOR = 128;  // codes and scales are widened to 2^-126 and 2^119 times their values

  template <class T>
  struct alignas(STRIPS * sizeof(T)) OwnStrips {
    T of[STRIPS];
  };
  static constexpr int BANDS = cdiv(COLUMNS, 64), WARPS_A_BAND = 4 / STRIPS;

  OwnStrips<u32> codes[DEPTH / 16][BANDS][32][WARPS_A_BAND];
  OwnStrips<unsigned short> scales[DEPTH / 16][BANDS][8][WARPS_A_BAND];

  void request(const Maps& maps, int expert, int column, int depth, Barrier& arrived) {
    const int step = expert * (INPUTS / 16) + depth / 16;
    copy_box(codes, maps.values, 0, column / 64, step, arrived, true);
    copy_box(scales, maps.scales, 0, column / 64, step, arrived, true);
  }

  // Quads take different strips, or their loads would meet in the same banks. Columns are independent, so any will do.
  static int share(int warp) { return (warp + own_lane() / 8) % WARPS_A_BAND; }

  static int column(int warp, int strip) {
    return warp / WARPS_A_BAND * 64 + (share(warp) * STRIPS + strip) * 16 + own_lane() / 4;
  }

  void read(Operands& operands, int warp, int panel) const {
    const int lane = own_lane(), band = warp / WARPS_A_BAND;
    const auto own_scales = scales[4 * panel + lane % 4][band][lane / 4][share(warp)];  // a quad's lanes share the work
    UNROLL for (int step = 0; step < 4; ++step) {
      const auto words = codes[4 * panel + step][band][lane][share(warp)];
      UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
        const u32 word = words.of[strip];
        const u32 scale = __shfl_sync(ALL_LANES, widen_scales(own_scales.of[strip]), step, 4);
        const u32 upper_row = spread(word << 8, word << 2), lower_row = spread(word, word >> 6);
        operands[step][strip][0] = multiply_bf16(upper_row << 4 & E2M1_IN_BF16, scale, 0);
        operands[step][strip][2] = multiply_bf16(upper_row & E2M1_IN_BF16, scale, 0);
        operands[step][strip][1] = multiply_bf16(lower_row << 4 & E2M1_IN_BF16, scale, 1);
        operands[step][strip][3] = multiply_bf16(lower_row & E2M1_IN_BF16, scale, 1);
      }
    }
  }

  // With its sign at bit 15 and its other bits at 8 to 6, a code is a BF16 of 2^-126 times its value.
  static constexpr u32 E2M1_IN_BF16 = 0x81C081C0;

  // Leaves one code of each half in those places, and another four bits lower.
  static u32 spread(u32 signs, u32 magnitudes) { return select_bits(0x88008800, signs, magnitudes); }

  // Returns two E4M3 scales as BF16, times 2^119. Multiplying, unlike adding to the exponent, is right for subnormals.
  static u32 widen_scales(u32 bytes) {
    constexpr u32 TWO_TO_120 = 0x7B807B80, TWO_TO_119 = 0x7B007B00;
    return multiply_bf16(multiply_bf16(__byte_perm(bytes, 0, 0x4140) * 16, TWO_TO_120), TWO_TO_119);
  }
};
