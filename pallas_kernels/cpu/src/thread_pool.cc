// A decode step is hundreds of loops of about 100 microseconds, and waking a sleeping thread takes
// a good part of that. So workers spin between loops, and sleep only when the engine goes quiet.
#include "thread_pool.h"

#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <mutex>
#include <thread>
#include <vector>

namespace jax_engine {
namespace {

constexpr auto kSpinTime = std::chrono::microseconds(500);

// Spins briefly, then offers the core to whoever else wants it: XLA, Python or another engine.
template <typename Ready>
bool spin_once(const Ready& ready) {
  for (int i = 0; i < 64; ++i) {
    if (ready()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }
  std::this_thread::yield();
  return false;
}

class Pool {
 public:
  explicit Pool(int threads) : threads_(threads), shares_(threads) {
    for (int i = 1; i < threads; ++i) std::thread([this, i] { work(i); }).detach();
  }

  int threads() const { return threads_; }

  // Returns false if another loop holds the pool, as happens with several devices or engines.
  bool try_run(int64_t count, void (*task)(const void*, int64_t), const void* context) {
    std::unique_lock owner(owner_, std::try_to_lock);
    if (!owner) return false;
    task_ = task;
    context_ = context;
    std::fegetenv(&float_mode_);
    unfinished_ = count;
    for (int i = 0; i < threads_; ++i) {
      shares_[i].end = count * (i + 1) / threads_;
      shares_[i].unclaimed = shares_[i].end - count * i / threads_;
    }
    if (sleepers_ > 0) {
      std::lock_guard lock(sleep_);
      wake_.notify_all();
    }
    drain(0, nullptr);
    while (!spin_once([this] { return unfinished_ == 0; })) {
    }
    return true;
  }

 private:
  // A thread takes its own consecutive tasks first, so that it reads memory in one stream.
  struct alignas(64) Share {
    std::atomic<int64_t> unclaimed{0};
    int64_t end = 0;
  };

  // The loop's fields are read only while a task is held, when its owner cannot have moved on.
  void drain(int thread, std::fenv_t* own_mode) {
    int64_t done = 0;
    for (int i = 0; i < threads_; ++i) {
      Share& share = shares_[(thread + i) % threads_];
      for (int64_t left = share.unclaimed; left > 0;) {
        if (!share.unclaimed.compare_exchange_weak(left, left - 1)) continue;
        // XLA flushes denormals; a result must not depend on the thread that computed it.
        if (own_mode != nullptr && std::memcmp(own_mode, &float_mode_, sizeof float_mode_) != 0) {
          std::fesetenv(&(*own_mode = float_mode_));
        }
        task_(context_, share.end - left);
        ++done;
        left = share.unclaimed;
      }
    }
    unfinished_ -= done;
  }

  void work(int thread) {
    const auto has_work = [&] { return shares_[thread].unclaimed > 0; };
    std::fenv_t own_mode{};
    for (;;) {
      drain(thread, &own_mode);
      const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
      while (!spin_once(has_work)) {
        if (std::chrono::steady_clock::now() < deadline) continue;
        std::unique_lock lock(sleep_);
        ++sleepers_;
        wake_.wait(lock, has_work);
        --sleepers_;
        break;
      }
    }
  }

  const int threads_;
  std::vector<Share> shares_;
  std::mutex owner_, sleep_;
  std::condition_variable wake_;
  void (*task_)(const void*, int64_t) = nullptr;
  const void* context_ = nullptr;
  std::fenv_t float_mode_{};
  alignas(64) std::atomic<int64_t> unfinished_{0};
  std::atomic<int> sleepers_{0};
};

// Never freed: the detached workers outlive static destructors.
Pool* pool = nullptr;

}  // namespace

void start_threads(int count) {
  if (pool == nullptr) pool = new Pool(count);
}

int thread_count() { return pool == nullptr ? 1 : pool->threads(); }

void run_tasks(int64_t count, void (*task)(const void*, int64_t), const void* context) {
  if (count > 1 && pool != nullptr && pool->try_run(count, task, context)) return;
  for (int64_t index = 0; index < count; ++index) task(context, index);
}

}  // namespace jax_engine
