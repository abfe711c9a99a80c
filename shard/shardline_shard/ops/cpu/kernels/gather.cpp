// The all-gather between ranks. It is a kernel like any other, so a captured step can hold it.
//
// Each rank has two slots. In a round it fills one, waits until the others have filled theirs, and reads them all.
// Rounds take the two slots in turn, so a rank may begin the next round while others still read the last.
#include <chrono>

#include "calls.h"

// clang-format off
KERNEL(Gather,
    Index rows, rank, ranks;
    Rows<float> out;
    Rows<const float> x;
    const int32_t* widths;  // [ranks]
    Rows<int64_t> rounds;   // [ranks, 1]: how many slots each rank has filled
    Rows<float> slots;      // [2 * ranks, slot_size]
    Index slot_size;
    Index exchange;  // the address of an `Exchange`, or 0 if the ranks share `rounds` and `slots`
    double timeout;  // in seconds
);
// clang-format on

namespace {

using namespace std::chrono_literals;

// Sends this rank's slot to the others and receives theirs, `count` floats of each. Returns false if that fails.
using Exchange = bool (*)(Index first_slot, Index count);

constexpr Index TASK_FLOATS = 16 << 10;

void wait_for(const int64_t* rounds, int64_t round, double timeout) {
    const auto arrived = [&] { return __atomic_load_n(rounds, __ATOMIC_ACQUIRE) >= round; };
    const auto start = std::chrono::steady_clock::now();
    while (!arrived()) {
        const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - start;
        if (waited.count() > timeout) throw RankLost();
        // After a long wait, the other rank may need this core. A yield would lose it to any process for a time slice.
        if (waited < 100us) relax();
        else std::this_thread::sleep_for(20us);
    }
}

// Count the elements of a matrix row after row, and go through `count` of them from `first` on.
// `visit(row, column, offset, length)` gets each run that lies within a row. `offset` counts from `first`.
template <class Visit>
void for_runs(Pool& pool, Index width, Index first, Index count, const Visit& visit) {
    pool.run(ceil_div(count, TASK_FLOATS), [&](Index task) {
        const Index end = std::min(count, (task + 1) * TASK_FLOATS);
        for (Index offset = task * TASK_FLOATS; offset < end;) {
            const Index row = (first + offset) / width, column = (first + offset) % width;
            const Index length = std::min(width - column, end - offset);
            visit(row, column, offset, length);
            offset += length;
        }
    });
}

// Gather the elements from `first` on of every rank's matrix, as many as a slot holds.
void run_round(Pool& pool, const Gather& call, Index first, Index widest) {
    const auto count_for = [&](Index width) { return std::clamp<Index>(call.rows * width - first, 0, call.slot_size); };
    const int64_t round = *call.rounds[call.rank] + 1;
    const Index first_slot = round % 2 * call.ranks;

    const Index own_width = call.widths[call.rank];
    float* own_slot = call.slots[first_slot + call.rank];
    for_runs(pool, own_width, first, count_for(own_width), [&](Index row, Index column, Index offset, Index length) {
        std::copy_n(call.x[row] + column, length, own_slot + offset);
    });
    __atomic_store_n(call.rounds[call.rank], round, __ATOMIC_RELEASE);
    if (call.exchange && !reinterpret_cast<Exchange>(call.exchange)(first_slot, count_for(widest))) throw RankLost();

    Index first_column = 0;
    for (Index rank = 0; rank < call.ranks; rank++) {
        if (!call.exchange) wait_for(call.rounds[rank], round, call.timeout);
        const Index width = call.widths[rank];
        const float* slot = call.slots[first_slot + rank];
        for_runs(pool, width, first, count_for(width), [&](Index row, Index column, Index offset, Index length) {
            std::copy_n(slot + offset, length, call.out[row] + first_column + column);
        });
        first_column += width;
    }
}

}  // namespace

template <>
void execute(Pool& pool, const Gather& call) {
    const Index widest = *std::max_element(call.widths, call.widths + call.ranks);
    for (Index first = 0; first < call.rows * widest; first += call.slot_size) run_round(pool, call, first, widest);
}
