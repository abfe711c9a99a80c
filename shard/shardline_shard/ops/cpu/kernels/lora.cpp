// Low-rank updates. A task is a few consecutive rows that use the same adapter.
#include "calls.h"

namespace {

constexpr int ROWS = REGISTERS == 32 ? 4 : 3, BREADTH = 4;

// reduced[r][j] = scale * (x[r] . down[j]), BREADTH ranks at a time.
template <class T, int R>
void project_down(Rows<float> reduced, Rows<const float> x, Rows<const T> down, Index rank, Index inputs, float scale) {
    for (Index first = 0; first < rank; first += BREADTH) {
        Floats sums[R][BREADTH] = {};
        const T* rows[BREADTH];
        UNROLLED for (int j = 0; j < BREADTH; j++) rows[j] = down[std::min(first + j, rank - 1)];
        for_vectors(inputs, [&](Index i, int count) INLINED {
            UNROLLED for (int j = 0; j < BREADTH; j++) {
                prefetch(rows[j] + BREADTH * down.stride + i);
                const Floats weights = load(rows[j] + i, count);
                UNROLLED for (int r = 0; r < R; r++) sums[r][j] =
                    multiply_add(weights, load(x[r] + i, count), sums[r][j]);
            }
        });
        UNROLLED for (int r = 0; r < R; r++) UNROLLED for (int j = 0; j < BREADTH; j++) reduced[r][first + j] =
            sum_of(sums[r][j]) * scale;
    }
}

// out[r] += reduced[r] @ up, on V vectors of columns. The last holds `count` of them.
template <class T, int R, int V>
INLINE void project_up(Rows<float> out, Rows<float> reduced, Rows<const T> up, Index rank, Index column, int count) {
    Floats sums[R][V] = {};
    for (Index j = 0; j < rank; j++) {
        UNROLLED for (int v = 0; v < V; v++) {
            if (v * LANES * sizeof(T) % 64 == 0) prefetch(up[j] + column + v * LANES + 256);
            const Floats weights = load(up[j] + column + v * LANES, count);
            UNROLLED for (int r = 0; r < R; r++) sums[r][v] = multiply_add(weights, splat(reduced[r][j]), sums[r][v]);
        }
    }
    UNROLLED for (int r = 0; r < R; r++) UNROLLED for (int v = 0; v < V; v++) {
        float* to = out[r] + column + v * LANES;
        store(to, load(to, count) + sums[r][v], count);
    }
}

// out += out * gain + shift
template <class T>
void apply_affine(float* out, const T* gain, const T* shift, Index outputs) {
    for_vectors(outputs, [&](Index i, int count) INLINED {
        const Floats values = load(out + i, count);
        store(out + i, values + multiply_add(values, load(gain + i, count), load(shift + i, count)), count);
    });
}

template <class T, int R>
void add_rows(const AddLora& call, Index first) {
    static thread_local Scratch scratch;
    const Bank& bank = call.bank;
    const Index slot = call.slots[first], rank = bank.ranks[slot], stride = round_up(rank, BREADTH);
    const Rows<const T> down{static_cast<const T*>(bank.down) + slot * bank.down_slot_stride, bank.down_stride};
    const Rows<const T> up{static_cast<const T*>(bank.up) + slot * bank.up_slot_stride, bank.up_stride};
    const Rows<float> reduced{scratch.take<float>(R * stride), stride}, out{call.out[first], call.out.stride};
    project_down<T, R>(reduced, {call.x[first], call.x.stride}, down, rank, bank.inputs, bank.scales[slot]);
    Index column = 0;
    for (; column + BREADTH * LANES <= bank.outputs; column += BREADTH * LANES)
        project_up<T, R, BREADTH>(out, reduced, up, rank, column, LANES);
    for (; column < bank.outputs; column += LANES)
        project_up<T, R, 1>(out, reduced, up, rank, column, std::min<Index>(LANES, bank.outputs - column));
    if (bank.has_affine && bank.has_affine[slot]) {
        const T* gain = static_cast<const T*>(bank.affine) + slot * bank.affine_slot_stride;
        for (int r = 0; r < R; r++) apply_affine(out[r], gain, gain + bank.affine_stride, bank.outputs);
    }
}

}  // namespace

template <>
void execute(Pool& pool, const AddLora& call) {
    const Bank& bank = call.bank;
    std::vector<std::pair<Index, Index>> tasks;
    for (Index first = 0, end; first < call.rows; first = end) {
        for (end = first + 1; end < std::min(call.rows, first + ROWS) && call.slots[end] == call.slots[first];) end++;
        if (bank.ranks[call.slots[first]]) tasks.emplace_back(first, end - first);
    }
    pool.run(tasks.size(), [&](Index task) {
        const Index first = tasks[task].first;
        with_constant<ROWS>(tasks[task].second, [&](auto rows) {
            if (bank.type == Type::BF16) add_rows<Bf16, rows>(call, first);
            else if (bank.type == Type::F16) add_rows<Half, rows>(call, first);
            else add_rows<float, rows>(call, first);
        });
    });
}
