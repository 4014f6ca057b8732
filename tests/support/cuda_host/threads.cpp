#include "threads.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <memory>

namespace aa::gpu {

Machine machine;

namespace {

constexpr int kStackBytes = 128 * 1024, kExchangeBytes = 32;
constexpr int kSharedBase = 1024;  // The system keeps the first kilobyte of shared memory.

struct Fiber;

struct Barrier {
  std::vector<Fiber*> waiting;
};

struct Warp {
  Barrier barrier;
  // Two buffers, because a lane can start the next exchange while others still read this one.
  alignas(16) char values[2][32][kExchangeBytes];
  const void* lanes[2][32];
};

struct Block {
  int index, running;
  std::vector<char> shared;
  std::vector<Warp> warps;
  Barrier barrier;
};

struct Fiber {
  void* jump[5];
  Block* block;
  int thread, exchanges;
  Background background;
};

struct Launch {
  Grid grid;
  void (*body)(const void*);
  const void* kernel;
  std::vector<Block> blocks;
  Barrier cluster_barrier;
  std::vector<Fiber*> ready;  // A stack: one warp runs as far ahead of the others as it can.
  const char* failure;
  void* jump[5];
} launch;

std::vector<std::unique_ptr<Fiber>> fibers;
Fiber* current;

// The builtins switch stacks without the system call that swapcontext makes.
[[noreturn]] __attribute__((noinline)) void jump_to(void** target) { __builtin_longjmp(target, 1); }

__attribute__((noinline)) void switch_to(void** own, void** target) {
  if (!__builtin_setjmp(own)) jump_to(target);
}

void yield() { switch_to(current->jump, launch.jump); }

void serve() {
  for (;;) {
    yield();
    launch.body(launch.kernel);
    const Background& left = background();
    if (!left.copies.empty() || !left.products.empty() || !left.committed.empty())
      fail("a thread that ends before its copies or products");
    // The shared memory of a finished block is gone.
    if (--current->block->running == 0)
      std::fill(current->block->shared.begin(), current->block->shared.end(), char(-1));
  }
}

__attribute__((noinline)) void enter(const ucontext_t& context) {
  if (!__builtin_setjmp(launch.jump)) setcontext(&context);
}

void add_fiber() {
  static std::vector<void*> stacks;
  if (stacks.size() == fibers.size())
    stacks.push_back(mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  require(stacks[fibers.size()] != MAP_FAILED, "no memory for a fiber's stack");
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[fibers.size()], 0, kStackBytes};
  context.uc_link = nullptr;
  makecontext(&context, serve, 0);
  current = fibers.emplace_back(new Fiber{}).get();
  enter(context);
}

// Queues fibers so that they run in the machine's order.
void release(std::vector<Fiber*>& waiting) {
  std::sort(waiting.begin(), waiting.end(), [](const Fiber* a, const Fiber* b) {
    return machine.reversed ? std::pair(a->block, a->thread) < std::pair(b->block, b->thread)
                            : std::pair(a->block, a->thread) > std::pair(b->block, b->thread);
  });
  launch.ready.insert(launch.ready.end(), waiting.begin(), waiting.end());
  waiting.clear();
}

void arrive(Barrier& barrier, int expected) {
  barrier.waiting.push_back(current);
  if (int(barrier.waiting.size()) == expected) release(barrier.waiting);
  yield();
}

void run_cluster(int first_block) {
  const Grid& grid = launch.grid;
  std::vector<Fiber*> all;
  for (int rank = 0; rank < grid.cluster; ++rank) {
    Block& block = launch.blocks[rank];
    block.index = first_block + rank, block.running = grid.threads;
    for (int thread = 0; thread < grid.threads; ++thread) {
      Fiber& fiber = *fibers[all.size()];
      fiber.block = &block, fiber.thread = thread, fiber.exchanges = 0;
      all.push_back(&fiber);
    }
  }
  release(all);
  while (!launch.ready.empty() && !launch.failure) {
    current = launch.ready.back();
    launch.ready.pop_back();
    switch_to(launch.jump, current->jump);
  }
  for (const Block& block : launch.blocks)
    if (block.running && !launch.failure) launch.failure = "a barrier that some threads miss";
}

}  // namespace

void run_grid(const Gpu& gpu, const Grid& grid, const char* name, void (*body)(const void*),
              const void* kernel) {
  require(grid.blocks > 0 && grid.blocks <= kMaxInt && grid.blocks % grid.cluster == 0 &&
              grid.threads > 0 && grid.threads % 32 == 0 && grid.shared_bytes <= gpu.shared_bytes &&
              grid.cluster <= gpu.cluster_blocks,
          "a launch that the GPU would refuse");
  machine.launched.insert(name);
  while (int(fibers.size()) < grid.threads * grid.cluster) add_fiber();
  const Block empty{0,
                    0,
                    std::vector<char>(grid.shared_bytes, char(-1)),
                    std::vector<Warp>(grid.threads / 32),
                    {}};
  launch = {grid, body, kernel, std::vector<Block>(grid.cluster, empty), {}, {}, nullptr, {}};
  const int64_t clusters = grid.blocks / grid.cluster;
  for (int64_t i = 0; i < clusters && !launch.failure; ++i)
    run_cluster(int((machine.reversed ? clusters - 1 - i : i) * grid.cluster));
  if (!launch.failure) return;
  fibers.clear();
  throw std::runtime_error(std::string(launch.failure) + " in " + name);
}

void fail(const char* reason) {
  launch.failure = reason;
  jump_to(launch.jump);
}

int thread_index() { return current->thread; }
int thread_count() { return launch.grid.threads; }
int block_index() { return current->block->index; }
int block_count() { return int(launch.grid.blocks); }
char* shared_memory() { return current->block->shared.data(); }
Background& background() { return current->background; }
void sync_block() { arrive(current->block->barrier, thread_count()); }
void sync_cluster() { arrive(launch.cluster_barrier, thread_count() * launch.grid.cluster); }

uint32_t shared_address(const void* pointer) {
  const auto offset = static_cast<const char*>(pointer) - shared_memory();
  if (offset < 0 || offset >= launch.grid.shared_bytes) fail("an address outside shared memory");
  return uint32_t(kSharedBase + offset);
}

void* in_other_block(const void* pointer, int rank) {
  if (rank >= launch.grid.cluster) fail("a block outside the cluster");
  return launch.blocks[rank].shared.data() + shared_address(pointer) - kSharedBase;
}

const void* const* exchange_in_warp(const void* value, int bytes) {
  Warp& warp = current->block->warps[current->thread / 32];
  const int buffer = current->exchanges++ % 2, lane = current->thread % 32;
  warp.lanes[buffer][lane] = std::memcpy(warp.values[buffer][lane], value, bytes);
  arrive(warp.barrier, 32);
  return warp.lanes[buffer];
}

}  // namespace aa::gpu
