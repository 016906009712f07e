// Hopper's instructions as functions. The kernels have no other assembly, so the tests run them on a CPU by replacing
// this file with tests/backends/emulator/ptx.cuh.
#pragma once

using u32 = unsigned;
using u64 = unsigned long long;
using bf16 = unsigned short;

struct alignas(64) TensorMap {
  char opaque[128];
};

// Aligned for the 128-byte swizzle, which permutes the 16-byte pieces of each row by the row's place among eight.
inline char* shared_memory() {
  extern __shared__ __align__(1024) char dynamic[];
  return dynamic;
}

inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Inside a graph, kernels overlap: see `launching.py`.
inline void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
inline void await_inputs() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Numbers

inline float exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

inline u32 round_to_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

inline u32 multiply_bf16(u32 a, u32 b) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Multiplies both halves of `a` by one half of `b`.
inline u32 multiply_bf16(u32 a, u32 b, int half) {
  bf16 low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(b));
  asm("mov.b32 %0, {%1, %1};" : "=r"(b) : "h"(half ? high : low));
  return multiply_bf16(a, b);
}

inline u32 select_bits(u32 mask, u32 where_set, u32 elsewhere) {
  asm("lop3.b32 %0, %0, %1, %2, 0xCA;" : "+r"(mask) : "r"(where_set), "r"(elsewhere));
  return mask;
}

// Extends two of four bytes to 16 bits each.
template <int LOW, int HIGH>
u32 extend_signs(u32 bytes) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(bytes) : "n"(0x8080 + LOW * 0x11 + HIGH * 0x1100));
  return bytes;
}

// Barriers

// A phase ends when all have arrived, and all expected bytes have too.
struct Barrier {
  u64 state;

  void initialize(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1; fence.mbarrier_init.release.cluster;"
                 :: "r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(shared_address(this)) : "memory"); }
  void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                 :: "r"(shared_address(this)), "r"(bytes) : "memory");
  }
  void await(int parity) {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }"
                 :: "r"(shared_address(this)), "r"(parity) : "memory");
  }
};

inline void meet(int name, int threads) { asm volatile("bar.sync %0, %1;" :: "r"(name), "r"(threads) : "memory"); }

// Makes this thread's stores to shared memory visible to `wgmma` and to TMA.
inline void publish_stores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Copies by TMA

inline void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" :: "l"(&map)); }

// What `is_read_once` leaves the L2 cache first, so that code and activations stay there.
inline void copy_box(void* target, const TensorMap& map, int x, int y, int z, Barrier& arrived, bool is_read_once) {
  constexpr u64 EVICT_FIRST = 0x12F0000000000000, EVICT_NORMALLY = 0x1000000000000000;
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%2, %3, %4}], [%5], %6;"
               :: "r"(shared_address(target)), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(shared_address(&arrived)),
                  "l"(is_read_once ? EVICT_FIRST : EVICT_NORMALLY) : "memory");
}

// A warp's tensor core

// Loads four 8 x 8 matrices. Each lane names one row.
inline void load_matrices(u32 (&out)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3]) : "r"(shared_address(row)) : "memory");
}

inline void load_transposed_matrices(u32 (&out)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3]) : "r"(shared_address(row)) : "memory");
}

// sums[16, 8] += a[16, 16] @ b[16, 8]
inline void mma(float* sums, const u32* a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// A warpgroup's tensor cores

template <int COUNT>
void give_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(COUNT)); }

template <int COUNT>
void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(COUNT)); }

// Keeps the compiler from moving a use of the sums across this point.
template <int COUNT>
void pin(float (&sums)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(sums[i]) :: "memory");
}

inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all commits but the last few, which may still be `PENDING`.
template <int PENDING>
void await_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory"); }

#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define TEN(n) "%" #n "0, %" #n "1, %" #n "2, %" #n "3, %" #n "4, %" #n "5, %" #n "6, %" #n "7, %" #n "8, %" #n "9, "
#define WGMMA(COLUMNS, SUMS, A_AND_B, ADDS, TRANSPOSES, ...)                                                  \
  if constexpr (2 * COUNT == COLUMNS)                                                                         \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " ADDS ", 0; wgmma.mma_async.sync.aligned.m64n" #COLUMNS \
               "k16.f32.bf16.bf16 {" SUMS "}, " A_AND_B ", adds, 1, 1, " TRANSPOSES "; }"                     \
               : __VA_ARGS__                                                                                  \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor), "r"(int(adds)), "n"(+ROWS_ARE_INNER))

// Starts sums[64, 2 * COUNT] (+)= a[64, 16] @ b, where `b` begins at a `byte` of a `tile` in shared memory. A tile has
// swizzled rows of 64 values, which run along the inner dimension. If instead its `ROWS_ARE_INNER`, the next 64 columns
// begin `panel_bytes` later.
template <bool ROWS_ARE_INNER = false, int COUNT>
void wgmma(float (&sums)[COUNT], const u32* a, const void* tile, int byte, bool adds = true, int panel_bytes = 0) {
  static_assert(128 % COUNT == 0 && 4 <= COUNT && COUNT <= 64);
  constexpr u64 SWIZZLED = 1ull << 62, EIGHT_ROWS = u64(1024 / 16) << 32;
  const u32 start = (shared_address(tile) & 0x3FFFF) / 16 + (byte / 16 + (panel_bytes / 16 << 16));
  const u64 descriptor = SWIZZLED | EIGHT_ROWS | start;
  WGMMA(8, "%0, %1, %2, %3", "{%4, %5, %6, %7}, %8", "%9", "%10", SUMS_4(0));
  WGMMA(16, "%0, %1, %2, %3, %4, %5, %6, %7", "{%8, %9, %10, %11}, %12", "%13", "%14", SUMS_4(0), SUMS_4(4));
  WGMMA(32, TEN() "%10, %11, %12, %13, %14, %15", "{%16, %17, %18, %19}, %20", "%21", "%22", SUMS_16(0));
  WGMMA(64, TEN() TEN(1) TEN(2) "%30, %31", "{%32, %33, %34, %35}, %36", "%37", "%38", SUMS_16(0), SUMS_16(16));
  WGMMA(128, TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) "%60, %61, %62, %63", "{%64, %65, %66, %67}, %68", "%69", "%70",
        SUMS_16(0), SUMS_16(16), SUMS_16(32), SUMS_16(48));
}
