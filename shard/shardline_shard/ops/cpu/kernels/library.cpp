// What the library exports: its declarations, a pool of threads, and a loop that runs a list of calls on it.
#include "matrix.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT int panel_width() { return PANEL; }
EXPORT Pool* start_pool(int threads) { return new Pool(threads); }
EXPORT void stop_pool(Pool* pool) { delete pool; }
EXPORT const Declaration* declarations() { return Declaration::first; }

enum class Outcome : int8_t { OUT_OF_MEMORY, DONE, RANK_LOST };

// A program is calls end to end: the kernel's entry, the size of its arguments, and the arguments.
EXPORT Outcome run_program(Pool* pool, const char* program, Index bytes) {
    std::lock_guard lock(pool->caller);
    try {
        for (const char* call = program; call < program + bytes; call += 16 + read<Index>(call + 8))
            read<Entry>(call)(*pool, call + 16);
    } catch (const std::bad_alloc&) {
        return Outcome::OUT_OF_MEMORY;
    } catch (const RankLost&) {
        return Outcome::RANK_LOST;
    }
    return Outcome::DONE;
}
