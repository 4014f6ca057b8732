// csrc/cuda/arch/hardware.h on a CPU. Matrix fragments and descriptors follow the PTX manual.
//
// It is hostile on purpose: memory starts as NaN, a misaligned access fails, and copies and
// warpgroup products happen only when they are waited for.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <cmath>
#include <cstring>

#include "threads.h"

#define AA_DEVICE inline
#define AA_UNROLL
#define AA_NO_UNROLL

namespace aa::gpu {

inline void check_alignment(const void* pointer, int bytes) {
  if (reinterpret_cast<uintptr_t>(pointer) % bytes) fail("a misaligned access");
}

template <int Count>
Words<Count> read(const void* from) {
  check_alignment(from, 4 * Count);
  Words<Count> words;
  std::memcpy(&words, from, sizeof(words));
  return words;
}

template <int Count>
void write(void* to, const Words<Count>& words) {
  check_alignment(to, 4 * Count);
  std::memcpy(to, &words, sizeof(words));
}

template <class T>
T* in_block(T* pointer, int rank) {
  return static_cast<T*>(in_other_block(pointer, rank));
}

template <class T>
const T* opaque(const T* pointer) {
  return pointer;
}

template <class T>
T* opaque_shared(T* pointer) {
  return pointer;
}

inline int uniform(int value) { return value; }
inline float widen(Half value) { return c10::Half(value.bits, c10::Half::from_bits()); }
inline float widen(BFloat16 value) { return c10::BFloat16(value.bits, c10::BFloat16::from_bits()); }

template <class T>
uint32_t narrow_pair(float low, float high) {
  using Rounded = std::conditional_t<std::is_same_v<T, Half>, c10::Half, c10::BFloat16>;
  return Rounded(low).x | uint32_t(Rounded(high).x) << 16;
}

inline float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
inline float quick_log2(float value) { return std::log2(value); }

double shuffle_xor(double value, int mask);
void start_copy(void* to, const void* from, bool keep = true);
void finish_copies();

template <bool Transposed>
Quad load_matrices(const Quad* row);

template <class T>
void warp_multiply(float* sums, const Quad& a, uint32_t b0, uint32_t b1);

bool has_warpgroups();
inline void publish_to_warpgroups(bool = false) {}
inline void warpgroup_begin(float (&)[128]) {}
template <class T>
void warpgroup_multiply(float (&sums)[128], uint64_t a, uint64_t b);
void warpgroup_commit();
void warpgroup_wait(float (&sums)[128]);

template <class Kernel>
void launch(Context& context, const Grid& grid, const Kernel& kernel) {
  require(grid.threads <= Kernel::kMaxThreads, "more threads than the kernel's launch bounds");
  const auto body = [](const void* self) { (*static_cast<const Kernel*>(self))(); };
  run_grid(context.gpu, grid, __PRETTY_FUNCTION__, body, &kernel);
}

}  // namespace aa::gpu
