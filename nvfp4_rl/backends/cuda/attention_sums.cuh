// The softmax's running sums, and how those of two chunks of keys are folded into one.
#pragma once

#include "common.cuh"

// One row's highest score, and its sum of weights relative to that. Scores are in units of log2.
struct alignas(8) Sums {
  float highest = -1e30f;  // of no keys. Minus infinity less itself would be NaN
  float total = 0;
};

// What a row's fold begins with. A sink is a score without a value.
inline Sums first_sums(const bf16* sinks, int head) {
  if (!SINKS) return {};
  return {__uint_as_float(u32(sinks[head]) << 16) * 1.44269504f, 1};
}

struct Shares {
  float earlier, later;

  float fold(float of_earlier, float of_later) const { return fmaf(of_later, later, of_earlier * earlier); }
};

// Adds the next chunk, and returns the shares by which the weighted values must follow.
inline Shares fold(Sums& folded, Sums next) {
  const float highest = fmaxf(folded.highest, next.highest);
  const Shares shares = {exp2_approx(folded.highest - highest), exp2_approx(next.highest - highest)};
  folded = {highest, shares.fold(folded.total, next.total)};
  return shares;
}
