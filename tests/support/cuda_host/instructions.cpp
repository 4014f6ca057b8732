// The emulated instructions that involve other threads or finish later.
#pragma GCC optimize("O3")  // Most of the tests' time goes into the matrix products.

#include "../../../csrc/cuda/arch/hardware.h"

namespace aa::gpu {
namespace {

int lane() { return thread_index() % 32; }

template <class Value>
const Value& of_lane(const void* const* lanes, int index) {
  return *static_cast<const Value*>(lanes[index]);
}

uint16_t half_of(uint32_t word, int which) { return uint16_t(word >> 16 * which); }

void run_all(std::vector<std::function<void()>>& pending) {
  for (const auto& work : pending) work();
  pending.clear();
}

// One row of a K-major matrix without swizzling, whose core matrices are 8 rows of 16 bytes.
template <class T>
void read_row(uint64_t descriptor, int row, float (&values)[16]) {
  if (descriptor & 0xffffc000c000c000) fail("a matrix descriptor with unknown bits");
  const auto field = [&](int shift) { return int(descriptor >> shift & 0x3fff) * 16; };
  const char* const start = shared_memory() + field(0) - shared_address(shared_memory());
  for (int half = 0; half < 2; ++half) {
    const char* const from = start + half * field(16) + row / 8 * field(32) + row % 8 * 16;
    shared_address(from + 15);
    const Quad octet = read<4>(from);
    for (int k = 0; k < 8; ++k) values[8 * half + k] = widen(T{half_of(octet.at[k / 2], k % 2)});
  }
}

}  // namespace

double shuffle_xor(double value, int mask) {
  return of_lane<double>(exchange_in_warp(&value, sizeof(value)), lane() ^ mask);
}

void start_copy(void* to, const void* from, bool keep) {
  shared_address(to);
  check_alignment(from, 16);
  write(to, Quad{{~0u, ~0u, ~0u, ~0u}});
  background().copies.push_back([=] { write(to, keep ? read<4>(from) : Quad{}); });
}

void finish_copies() { run_all(background().copies); }

template <bool Transposed>
Quad load_matrices(const Quad* row) {
  shared_address(row);
  const Quad own = read<4>(row);
  const void* const* rows = exchange_in_warp(&own, sizeof(own));
  Quad fragments{};
  for (int matrix = 0; matrix < 4; ++matrix)
    for (int half = 0; half < 2; ++half) {
      int i = lane() / 4, j = lane() % 4 * 2 + half;
      if (Transposed) std::swap(i, j);
      const uint32_t value = half_of(of_lane<Quad>(rows, 8 * matrix + i).at[j / 2], j % 2);
      fragments.at[matrix] |= value << 16 * half;
    }
  return fragments;
}

template <class T>
void warp_multiply(float* sums, const Quad& a, uint32_t b0, uint32_t b1) {
  struct Fragments {
    Quad a;
    uint32_t b[2];
  } const own{a, {b0, b1}};
  const void* const* lanes = exchange_in_warp(&own, sizeof(own));
  for (int i = 0; i < 4; ++i) {
    const int row = lane() / 4 + i / 2 * 8, col = lane() % 4 * 2 + i % 2;
    for (int k = 0; k < 16; ++k) {
      const Quad& rows = of_lane<Fragments>(lanes, row % 8 * 4 + k % 8 / 2).a;
      const uint32_t left = rows.at[k / 8 * 2 + row / 8];
      const uint32_t right = of_lane<Fragments>(lanes, col * 4 + k % 8 / 2).b[k / 8];
      sums[i] += widen(T{half_of(left, k % 2)}) * widen(T{half_of(right, k % 2)});
    }
  }
}

bool has_warpgroups() { return machine.gpu.warpgroups; }

template <class T>
void warpgroup_multiply(float (&sums)[128], uint64_t a, uint64_t b) {
  background().products.push_back([&sums, a, b] {
    float left[2][16], right[16];
    const int row = thread_index() % 128 / 32 * 16 + lane() / 4;
    for (int i = 0; i < 2; ++i) read_row<T>(a, row + 8 * i, left[i]);
    for (int piece = 0; piece < 32; ++piece)
      for (int j = 0; j < 2; ++j) {
        read_row<T>(b, piece * 8 + lane() % 4 * 2 + j, right);
        for (int i = 0; i < 2; ++i)
          for (int k = 0; k < 16; ++k) sums[piece * 4 + 2 * i + j] += left[i][k] * right[k];
      }
  });
}

void warpgroup_commit() {
  Background& work = background();
  work.committed.insert(work.committed.end(), work.products.begin(), work.products.end());
  work.products.clear();
}

void warpgroup_wait(float (&)[128]) { run_all(background().committed); }

template Quad load_matrices<false>(const Quad*);
template Quad load_matrices<true>(const Quad*);
template void warp_multiply<Half>(float*, const Quad&, uint32_t, uint32_t);
template void warp_multiply<BFloat16>(float*, const Quad&, uint32_t, uint32_t);
template void warpgroup_multiply<Half>(float (&)[128], uint64_t, uint64_t);
template void warpgroup_multiply<BFloat16>(float (&)[128], uint64_t, uint64_t);

}  // namespace aa::gpu
