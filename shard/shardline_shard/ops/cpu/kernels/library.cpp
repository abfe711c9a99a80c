// What the library exports: its declarations, a pool of threads, and a loop that runs a list of calls on it.
#include "matrix.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

// The instruction sets that this processor runs, best first.
EXPORT const char* instruction_sets() {
#if defined(__x86_64__)
#define HAS __builtin_cpu_supports
    if (!(HAS("avx2") && HAS("fma"))) return "portable";
    if (!(HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"))) return "avx2 portable";
    if (!HAS("avx512vnni")) return "avx512 avx2 portable";
    if (!HAS("avx512bf16")) return "avx512_vnni avx512 avx2 portable";
    return "avx512_bf16 avx512_vnni avx512 avx2 portable";
#elif defined(__aarch64__)
    return "neon portable";
#else
    return "portable";
#endif
}

EXPORT int panel_width() { return PANEL; }
EXPORT Pool* start_pool(int threads) { return new Pool(threads); }
EXPORT void stop_pool(Pool* pool) { delete pool; }
EXPORT const Declaration* declarations() { return Declaration::first; }

// A program is calls end to end: the kernel's entry, the size of its arguments, and the arguments.
// Returns false if memory ran out.
EXPORT bool run_program(Pool* pool, const char* program, Index bytes) {
    std::lock_guard lock(pool->caller);
    try {
        for (const char* call = program; call < program + bytes; call += 16 + read<Index>(call + 8))
            read<Entry>(call)(*pool, call + 16);
    } catch (const std::bad_alloc&) {
        return false;
    }
    return true;
}
