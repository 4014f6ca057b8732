// The matrix instructions for float16 and bfloat16. Include hardware.h, not this.
#pragma once

namespace aa::gpu {

// Four 8x8 matrices. Lane `l` names row `l % 8` of matrix `l / 8`.
template <bool Transposed>
AA_DEVICE Quad load_matrices(const Quad* row) {
  Quad m;
#define AA_LDMATRIX(suffix)                                                              \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(m.at[0]), "=r"(m.at[1]), "=r"(m.at[2]), "=r"(m.at[3])              \
               : "r"(shared_address(row))                                                \
               : "memory")
  if constexpr (Transposed) AA_LDMATRIX(".trans");
  else AA_LDMATRIX("");
  return m;
}

#define AA_SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define AA_SUMS_16(i) AA_SUMS_4(i), AA_SUMS_4(i + 4), AA_SUMS_4(i + 8), AA_SUMS_4(i + 12)
#define AA_SUMS_64(i) AA_SUMS_16(i), AA_SUMS_16(i + 16), AA_SUMS_16(i + 32), AA_SUMS_16(i + 48)

// One warp adds a 16x16 by 16x8 product to four sums per lane.
template <class T>
AA_DEVICE void warp_multiply(float* sums, const Quad& a, uint32_t b0, uint32_t b1) {
#define AA_MMA(type)                                                   \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type  \
               ".f32 "                                                 \
               "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : AA_SUMS_4(0)                                          \
               : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, Half>) AA_MMA("f16");
  else AA_MMA("bf16");
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define AA_SM90A(...) asm volatile(__VA_ARGS__)
AA_INLINE constexpr bool has_warpgroups() { return true; }
#else
#define AA_SM90A(...)
AA_INLINE constexpr bool has_warpgroups() { return false; }
#endif

// Lets warpgroup products that start after the next barrier see this thread's shared writes, in
// its own block or in any of the cluster.
AA_DEVICE void publish_to_warpgroups(bool in_cluster = false) {
  if (in_cluster) AA_SM90A("fence.proxy.async.shared::cluster;" :: : "memory");
  else AA_SM90A("fence.proxy.async.shared::cta;" :: : "memory");
}

AA_DEVICE void warpgroup_begin(float (&sums)[128]) {
  AA_SM90A("wgmma.fence.sync.aligned;" : AA_SUMS_64(0), AA_SUMS_64(64)::"memory");
}

// Four warps start adding a 64x16 by 16x256 product of the shared matrices that `a` and `b`
// describe. Neither the matrices nor the sums may be touched until `warpgroup_wait`.
template <class T>
AA_DEVICE void warpgroup_multiply(float (&sums)[128], uint64_t a, uint64_t b) {
#define AA_TEN(tens)                                                                            \
  "%" #tens "0,%" #tens "1,%" #tens "2,%" #tens "3,%" #tens "4,%" #tens "5,%" #tens "6,%" #tens \
  "7,%" #tens "8,%" #tens "9,"
#define AA_WGMMA(type) \
  AA_SM90A("{.reg .pred add;\n setp.ne.b32 add, 1, 0;\n"                                         \
           "wgmma.mma_async.sync.aligned.m64n256k16.f32." type "." type " {" AA_TEN() AA_TEN(1)  \
           AA_TEN(2) AA_TEN(3) AA_TEN(4) AA_TEN(5) AA_TEN(6) AA_TEN(7) AA_TEN(8) AA_TEN(9)       \
           AA_TEN(10) AA_TEN(11) "%120,%121,%122,%123,%124,%125,%126,%127}, %128, %129, "        \
           "add, 1, 1, 0, 0;}"                                                                   \
           : AA_SUMS_64(0), AA_SUMS_64(64) : "l"(a), "l"(b) : "memory")
  if constexpr (std::is_same_v<T, Half>) {
    AA_WGMMA("f16");
  } else {
    AA_WGMMA("bf16");
  }
}

AA_DEVICE void warpgroup_commit() { AA_SM90A("wgmma.commit_group.sync.aligned;" :: : "memory"); }

AA_DEVICE void warpgroup_wait(float (&sums)[128]) {
  AA_SM90A("wgmma.wait_group.sync.aligned 0;" : AA_SUMS_64(0), AA_SUMS_64(64)::"memory");
}

}  // namespace aa::gpu
