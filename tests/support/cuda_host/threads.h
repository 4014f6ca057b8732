// Threads, blocks and clusters as fibers on the calling thread.
#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "../../../csrc/cuda/base/context.h"

namespace aa::gpu {

// What is emulated, and how.
struct Machine {
  Gpu gpu;
  bool reversed;  // Runs the last thread first, so that a missing barrier shows in one order.
  std::set<std::string> launched;
};

extern Machine machine;

void run_grid(const Gpu& gpu, const Grid& grid, const char* name, void (*body)(const void*),
              const void* kernel);

// Abandons the launch, which then throws.
[[noreturn]] void fail(const char* reason);

int thread_index();
int thread_count();
int block_index();
int block_count();
char* shared_memory();
uint32_t shared_address(const void* pointer);
void* in_other_block(const void* pointer, int rank);
void sync_block();
void sync_cluster();

// Gives every lane of a warp the `value` of each, valid until its next exchange.
const void* const* exchange_in_warp(const void* value, int bytes);

// What a thread has started and not yet waited for.
struct Background {
  std::vector<std::function<void()>> copies, products, committed;
};

Background& background();

}  // namespace aa::gpu
