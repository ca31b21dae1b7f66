// The threads of the CPU kernels.
#pragma once

#include <cstdint>

namespace jax_engine {

// Sets how many threads, the caller's included, share a loop. Call it once, before any loop.
void start_threads(int count);
int thread_count();

void run_tasks(int64_t count, void (*task)(const void* context, int64_t index),
               const void* context);

// Calls body(0) ... body(count - 1), each on whichever thread is free, and waits for them all.
template <typename Body>
void parallel_for(int64_t count, const Body& body) {
  run_tasks(
      count, [](const void* context, int64_t index) { (*static_cast<const Body*>(context))(index); },
      &body);
}

}  // namespace jax_engine
