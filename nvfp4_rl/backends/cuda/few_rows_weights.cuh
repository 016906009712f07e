// The two forms of weights that `few_rows.cu` reads. Each is a buffer of COLUMNS x DEPTH weights, which knows how to
// `request` itself and how to `read` the tensor core's operands. A strip is the 16 columns of one such operand.
#pragma once

#include "common.cuh"

constexpr int COLUMNS = WARPS * STRIPS * 16;
constexpr int STEPS = DEPTH / 16;

struct alignas(1024) PlainWeights {
  static constexpr float FACTOR = 1;  // that the sums lack

  char panels[DEPTH / 64][COLUMNS][128];

  void request(const TensorMap& values, const TensorMap&, int expert, int column, int depth, Barrier& arrived) {
    copy_box(panels, values, 0, expert * OUTPUTS + column, depth / 64, arrived);
  }

  // The column of this lane's first sums. Its other sums are 8 columns later.
  static int column(int warp, int strip) { return (warp * STRIPS + strip) * 16 + own_lane() / 4; }

  void read(u32 (&operands)[STRIPS][4], int warp, int step) const {
    const int lane = own_lane();
    const int piece = (step % 4 * 2 + lane / 16) ^ (lane % 8);
    UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
      load_matrices(operands[strip], &panels[step / 4][(warp * STRIPS + strip) * 16 + lane % 16][piece * 16]);
    }
  }
};

// Humming's layout, so that its kernel for many rows reads the same bytes. For 16 inputs and 64 columns, each lane has
// a word of codes for each of the four strips, and each quad of lanes has two block scales for each.
struct alignas(128) PackedWeights {
  static constexpr float FACTOR = 128;

  template <class T>
  struct alignas(STRIPS * sizeof(T)) OwnStrips {
    T of[STRIPS];
  };
  static constexpr int PANELS = cdiv(COLUMNS, 64), WARPS_A_PANEL = 4 / STRIPS;

  OwnStrips<u32> codes[STEPS][PANELS][32][WARPS_A_PANEL];
  OwnStrips<unsigned short> scales[STEPS][PANELS][8][WARPS_A_PANEL];

  void request(const TensorMap& of_codes, const TensorMap& of_scales, int expert, int column, int depth, Barrier& arrived) {
    const int step = expert * (INPUTS / 16) + depth / 16;
    copy_box(codes, of_codes, 0, column / 64, step, arrived);
    copy_box(scales, of_scales, 0, column / 64, step, arrived);
  }

  // Quads take different strips, or their loads would meet in the same banks. Columns are independent, so any will do.
  static int share(int warp) { return (warp + own_lane() / 8) % WARPS_A_PANEL; }

  static int column(int warp, int strip) {
    return warp / WARPS_A_PANEL * 64 + (share(warp) * STRIPS + strip) * 16 + own_lane() / 4;
  }

  void read(u32 (&operands)[STRIPS][4], int warp, int step) const {
    const auto own_codes = codes[step][warp / WARPS_A_PANEL][own_lane()][share(warp)];
    const auto own_scales = scales[step][warp / WARPS_A_PANEL][own_lane() / 4][share(warp)];
    UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
      const u32 word = own_codes.of[strip], scale = widen_scales(own_scales.of[strip]);
      operands[strip][0] = multiply_bf16(widen_codes<0>(word), scale, 0);
      operands[strip][2] = multiply_bf16(widen_codes<4>(word), scale, 0);
      operands[strip][1] = multiply_bf16(widen_codes<0>(word >> 8), scale, 1);
      operands[strip][3] = multiply_bf16(widen_codes<4>(word >> 8), scale, 1);
    }
  }

  // Returns the E2M1 code at `BIT` of each half as BF16, times 2^-126. One product puts a copy of it in two places:
  // one gives the sign, and one the exponent and mantissa.
  template <int BIT>
  static u32 widen_codes(u32 word) {
    return (word & 0x000F000F << BIT) * (0x1040 >> BIT) & 0x81C081C0;
  }

  // Returns two E4M3 scales as BF16, times 2^119. Multiplying, unlike adding to the exponent, is right for subnormals.
  static u32 widen_scales(u32 bytes) {
    constexpr u32 TWO_TO_120 = 0x7B807B80, TWO_TO_119 = 0x7B007B00;
    return multiply_bf16(multiply_bf16(__byte_perm(bytes, 0, 0x4140) * 16, TWO_TO_120), TWO_TO_119);
  }
};
