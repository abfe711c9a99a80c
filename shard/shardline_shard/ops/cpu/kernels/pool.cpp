#include "pool.h"

#include <pthread.h>
#include <sched.h>

#include <chrono>

namespace {

using namespace std::chrono_literals;

// Spin until `ready()` or for `patience`, and say which.
template <class Ready>
bool spin(std::chrono::microseconds patience, Ready ready) {
    if (ready()) return true;
    const auto deadline = std::chrono::steady_clock::now() + patience;
    do {
        for (int i = 0; i < 16; i++) {
            if (ready()) return true;
            relax();
        }
    } while (std::chrono::steady_clock::now() < deadline);
    return false;
}

// Return a task from the front or the back of a range, or -1.
Index claim(std::atomic<uint64_t>& range, bool front) {
    uint64_t seen = range.load(std::memory_order_relaxed);
    while (uint32_t(seen) < seen >> 32) {
        if (range.compare_exchange_weak(seen, front ? seen + 1 : seen - (1ull << 32), std::memory_order_acquire))
            return front ? uint32_t(seen) : (seen >> 32) - 1;
    }
    return -1;
}

}  // namespace

Pool::Pool(int threads) : runs_(threads) {
    for (int thread = 1; thread < threads; thread++) workers_.emplace_back([this, thread] { serve(thread); });
}

Pool::~Pool() {
    {
        std::lock_guard lock(bed_);
        stopping_ = true;
        round_++;
    }
    alarm_.notify_all();
    for (std::thread& worker : workers_) worker.join();
}

// Linux likes to wake a thread on the core of its waker, above all in a virtual machine, and then leaves the two to
// take turns there while another core idles.
void Pool::keep_workers_off_this_core() {
#if defined(__linux__)
    const int core = sched_getcpu();
    cpu_set_t others;
    if (std::exchange(caller_core_, core) == core || sched_getaffinity(0, sizeof others, &others)) return;
    if (CPU_COUNT(&others) >= threads()) CPU_CLR(core, &others);
    for (std::thread& worker : workers_) pthread_setaffinity_np(worker.native_handle(), sizeof others, &others);
#endif
}

void Pool::share(Index count, const void* task, Call call) {
    keep_workers_off_this_core();
    task_ = task;
    call_ = call;
    unfinished_.store(count, std::memory_order_relaxed);
    for (Index thread = 0; thread < threads(); thread++) {
        const uint64_t first = ceil_div(count * thread, threads()), end = ceil_div(count * (thread + 1), threads());
        runs_[thread].range.store(first | end << 32, std::memory_order_release);
    }
    round_++;
    if (sleepers_ > 0) {
        std::lock_guard lock(bed_);
        sleepers_ = 0;
        alarm_.notify_all();
    }
    work(0);
    // A long wait means that a worker lost its core in the middle of a task. Offer it this one.
    const auto finished = [&] { return unfinished_.load(std::memory_order_acquire) == 0; };
    if (!spin(500us, finished))
        while (!finished()) std::this_thread::sleep_for(20us);
    if (out_of_memory_ && out_of_memory_.exchange(false)) throw std::bad_alloc();
}

void Pool::work(Index thread) {
    Index done = 0;
    for (Index step = 0; step < threads(); step++) {
        std::atomic<uint64_t>& range = runs_[(thread + step) % threads()].range;
        // A claimed task keeps its round open, so `task_` is the one it belongs to, however late this thread came.
        for (Index i; (i = claim(range, step == 0)) >= 0; done++) {
            try {
                call_(task_, i);
            } catch (const std::bad_alloc&) {
                out_of_memory_ = true;
            }
        }
    }
    if (done) unfinished_.fetch_sub(done, std::memory_order_release);
}

void Pool::serve(Index thread) {
    for (uint64_t seen = 0; !stopping_;) {
        const auto called = [&] { return round_ != seen; };
        // Long enough to span the gap between two ops; between two steps the router needs the core.
        if (!spin(200us, called)) {
            std::unique_lock lock(bed_);
            for (sleepers_++; !called(); sleepers_++) alarm_.wait(lock);
        }
        seen = round_;
        work(thread);
    }
}
