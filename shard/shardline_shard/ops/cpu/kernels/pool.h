// Threads that share the tasks of one op.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <new>
#include <thread>
#include <vector>

#include "simd.h"

// Each thread starts with a run of consecutive tasks, so that it can prefetch for the next, and then takes what is
// left of the others' runs from the far end. The caller waits for the tasks and never for a thread: one that is asleep
// or has lost its core merely does none of the work.
class Pool {
public:
    explicit Pool(int threads);
    ~Pool();

    Index threads() const { return runs_.size(); }

    // Call `task(i)` for every i below `count`, in any order and on any thread.
    template <class Task>
    void run(Index count, const Task& task) {
        if (count > 1 && threads() > 1)
            return share(count, &task, [](const void* erased, Index i) { (*static_cast<const Task*>(erased))(i); });
        for (Index i = 0; i < count; i++) task(i);
    }

    // Call `visit(row)` for every row, in tasks big enough to be worth handing over.
    template <class Visit>
    void for_rows(Index rows, Index width, const Visit& visit) {
        const Index each = ceil_div(8192, std::max<Index>(width, 1));
        run(ceil_div(rows, each), [&](Index task) {
            for (Index row = task * each; row < std::min(rows, (task + 1) * each); row++) visit(row);
        });
    }

    std::mutex caller;  // held by the one thread that may call `run`

private:
    using Call = void (*)(const void*, Index);
    struct alignas(64) Run {
        std::atomic<uint64_t> range{0};  // the next task in the low half, the end in the high half
    };

    void share(Index count, const void* task, Call call);
    void keep_workers_off_this_core();
    void work(Index thread);
    void serve(Index thread);

    std::vector<Run> runs_;
    std::vector<std::thread> workers_;
    int caller_core_ = -1;
    alignas(64) std::atomic<uint64_t> round_{0};
    const void* task_ = nullptr;
    Call call_ = nullptr;
    alignas(64) std::atomic<Index> unfinished_{0};
    std::atomic<bool> out_of_memory_{false};
    alignas(64) std::atomic<int> sleepers_{0};
    std::atomic<bool> stopping_{false};
    std::mutex bed_;
    std::condition_variable alarm_;
};

// Aligned working memory that is kept between calls. Its contents are lost when it grows.
class Scratch {
public:
    ~Scratch() { std::free(memory_); }

    template <class T>
    T* take(Index count) {
        const Index bytes = round_up(count * sizeof(T), 4096);
        if (bytes > size_) {
            std::free(memory_);
            memory_ = std::aligned_alloc(4096, bytes);
            size_ = memory_ ? bytes : 0;
            if (!memory_) throw std::bad_alloc();
        }
        return static_cast<T*>(memory_);
    }

private:
    void* memory_ = nullptr;
    Index size_ = 0;
};
