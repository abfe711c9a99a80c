// Products with stacks of matrices: the experts of a mixture, and the heads of latent attention.
//
// A pair is a row and one of its experts. Pairs are sorted by expert, and go through the experts in waves that fit the
// processor's cache; a decode step is one wave. All the products of a wave share one pass over the threads. A row adds
// up its experts in the order of their numbers, so its bits depend on neither the waves nor the other rows.
#include <numeric>

#include "pointwise.h"
#include "products.h"

// clang-format off
RECORD(Stack,
    const Matrix* matrices;  // all of one shape, but not always of one format
    Index count, inputs;
);

KERNEL(Experts,
    Index rows, active;
    Rows<float> out;
    Rows<const float> x;
    Rows<const int32_t> chosen;
    Rows<const float> weights;
    Stack up, down;
    Stack second_up;  // if it has matrices, `up` has only the gates, and this has the columns after theirs
    Activation activation;
    const int32_t* slots;  // null without adapters
    Index slots_each;      // of one expert, in a bank
    Bank up_lora, second_up_lora, down_lora;  // a second is for the columns after the first's
);

// `Experts` in two halves, between which the ranks gather `inner`. It has a row for each pair, in their sorted order.
KERNEL(ExpertsUp,
    Experts experts;
    Rows<float> inner;
);

KERNEL(ExpertsDown,
    Experts experts;
    Rows<float> inner;
);

// `Experts` in two halves, where each rank's stacks hold some of the experts. Between the two, the ranks gather
// `updates`: the unweighted outputs of the pairs, in their sorted order. A rank's pairs are one run of those.
KERNEL(OwnExperts,
    Experts experts;
    Index rank, ranks;
    const int32_t* shares;  // [ranks]: how many experts each has
    Rows<float> updates;    // one row, with this rank's pairs end to end
    Rows<int32_t> floats;   // [1, ranks]: how much of its `updates` each rank fills
);

KERNEL(SumExperts,
    Experts experts;
    Index count, width;  // all ranks' experts, and the columns to sum
    Rows<float> updates;
);

KERNEL(Add,
    Index rows, width;
    Rows<float> out;
    Rows<const float> x, y;
    Rows<const float> gate;  // may be null
);

KERNEL(LinearByHead,
    Index rows, kept;
    Rows<float> out;
    Rows<const float> x;
    Stack stack;
    const int32_t* slots;  // null without adapters
    Index slots_each;
    Bank lora;
);
// clang-format on

namespace {

constexpr Index WAVE_PAIRS = 256;  // for each thread

// Products that run side by side. Their rows are numbered end to end.
class Products {
public:
    void add(const Linear& call) {
        if (call.rows == 0) return;
        const Multiplication& product = products_.emplace_back(call);
        rows_.push_back(rows_.back() + call.rows);
        tasks_.push_back(tasks_.back() + product.tasks());
        bytes_.push_back(bytes_.back() + round_up(product.prepared_bytes(), 64));
    }

    // `input(row)` returns `inputs` floats.
    template <class Input>
    void run(Pool& pool, Index inputs, Input input) const {
        static thread_local Scratch scratch;
        char* prepared = scratch.take<char>(bytes_.back());
        pool.for_rows(rows_.back(), inputs, [&](Index row) {
            const Index i = owner(rows_, row);
            products_[i].prepare(prepared + bytes_[i], row - rows_[i], input(row));
        });
        pool.run(tasks_.back(), [&](Index task) {
            const Index i = owner(tasks_, task);
            const Multiplication* following = i + 1 < Index(products_.size()) ? &products_[i + 1] : nullptr;
            products_[i].run(prepared + bytes_[i], task - tasks_[i], following);
        });
    }

private:
    static Index owner(const std::vector<Index>& starts, Index item) {
        return std::upper_bound(starts.begin(), starts.end(), item) - starts.begin() - 1;
    }

    std::vector<Multiplication> products_;
    std::vector<Index> rows_{0}, tasks_{0}, bytes_{0};  // where each product's start
};

class Mixture {
public:
    Mixture(Pool& pool, const Experts& call) : Mixture(pool, call, call.up.count, 0) {}

    // There are `count` experts, and the stacks hold those from `offset` on.
    Mixture(Pool& pool, const Experts& call, Index count, Index offset)
        : pool(pool), call(call), offset(offset), starts(count + 1), pairs(call.rows * call.active),
          places(pairs.size()) {
        const auto expert_of = [&](Index pair) { return call.chosen[pair / call.active][pair % call.active]; };
        for (size_t pair = 0; pair < pairs.size(); pair++) starts[expert_of(pair) + 1]++;
        std::partial_sum(starts.begin(), starts.end(), starts.begin());
        std::vector<int32_t> next = starts, filled(call.rows);
        for (size_t pair = 0; pair < pairs.size(); pair++) pairs[next[expert_of(pair)]++] = pair;
        for (size_t place = 0; place < pairs.size(); place++)
            places[row_at(place) * call.active + filled[row_at(place)]++] = place;
    }

    void run() {
        static thread_local Scratch inner_memory;
        for_waves([&] {
            const Rows<float> inner = take(inner_memory, call.down.inputs);
            const std::vector<int32_t> slots = adapter_slots();
            project_up(inner, slots);
            project_down_and_add(inner, slots);
        });
    }

    void run_up(Rows<float> inner) {
        for_waves([&] { project_up({inner[starts[first]], inner.stride}, adapter_slots()); });
    }

    void run_down(Rows<float> inner) {
        for_waves([&] { project_down_and_add({inner[starts[first]], inner.stride}, adapter_slots()); });
    }

    void run_own(Rows<float> updates) {
        static thread_local Scratch inner_memory;
        for_waves([&] {
            const Rows<float> inner = take(inner_memory, call.down.inputs);
            const std::vector<int32_t> slots = adapter_slots();
            project_up(inner, slots);
            project_down({updates[starts[first] - starts[offset]], updates.stride}, inner, slots);
        });
    }

    void sum_all(Rows<float> updates, Index width) {
        first = 0;
        end = starts.size() - 1;
        add_up(updates, width);
    }

    Index count_pairs(Index first_expert, Index experts) const {
        return starts[first_expert + experts] - starts[first_expert];
    }

private:
    template <class Visit>
    void for_waves(Visit visit) {
        const Index most = WAVE_PAIRS * pool.threads();
        const Index stop = offset + call.up.count;
        for (first = offset; first < stop; first = end) {
            for (end = first + 1; end < stop && starts[end + 1] - starts[first] <= most;) end++;
            visit();
        }
    }

    Index row_at(Index place) const { return pairs[place] / call.active; }
    Index wave_size() const { return starts[end] - starts[first]; }

    Rows<float> take(Scratch& scratch, Index width) const {
        const Index stride = round_up(width, 16) | 16;  // an odd number of cache lines spreads a tile over the sets
        return {scratch.take<float>(wave_size() * stride), stride};
    }

    void project_up(Rows<float> inner, const std::vector<int32_t>& slots) const {
        static thread_local Scratch wide_memory, x_memory;
        const bool apart = call.second_up.count > 0;
        const Index outputs = call.up.matrices->outputs * (apart ? 2 : 1);
        const Index width = call.activation.gated ? outputs / 2 : outputs;
        const auto x = [&](Index i) { return call.x[row_at(starts[first] + i)]; };
        if (slots.empty() && !apart && !(call.activation.gated && width % PANEL)) {
            multiply(inner, call.up, call.activation, x);
        } else {
            const Rows<float> wide = take(wide_memory, outputs);
            multiply(wide, call.up, {}, x);
            if (apart) multiply({wide.data + width, wide.stride}, call.second_up, {}, x);
            if (!slots.empty()) {
                const Rows<float> gathered = take(x_memory, call.up.inputs);
                pool.for_rows(wave_size(), call.up.inputs,
                              [&](Index i) { std::copy_n(x(i), call.up.inputs, gathered[i]); });
                add_lora(wide, gathered, call.up_lora, slots);
                add_lora({wide.data + call.up_lora.outputs, wide.stride}, gathered, call.second_up_lora, slots);
            }
            execute(pool, Activate{wave_size(), width, inner, {wide.data, wide.stride}, call.activation});
        }
    }

    void project_down(Rows<float> updates, Rows<float> inner, const std::vector<int32_t>& slots) const {
        multiply(updates, call.down, {}, [&](Index i) { return inner[i]; });
        if (!slots.empty()) add_lora(updates, inner, call.down_lora, slots);
    }

    void project_down_and_add(Rows<float> inner, const std::vector<int32_t>& slots) const {
        static thread_local Scratch update_memory;
        const Index width = call.down.matrices->outputs;
        const Rows<float> updates = take(update_memory, width);
        project_down(updates, inner, slots);
        add_up(updates, width);
    }

    template <class Input>
    void multiply(Rows<float> out, const Stack& stack, const Activation& activation, Input input) const {
        Products products;
        for (Index expert = first; expert < end; expert++) {
            const Rows<float> own{out[starts[expert] - starts[first]], out.stride};
            products.add({starts[expert + 1] - starts[expert], own, {}, stack.matrices[expert - offset], activation});
        }
        products.run(pool, stack.inputs, input);
    }

    // Each of the wave's pairs' slot in the banks, or nothing if no adapter changes them.
    std::vector<int32_t> adapter_slots() const {
        std::vector<int32_t> slots;
        bool changed = false;
        for (Index expert = first; call.slots && expert < end; expert++) {
            for (Index place = starts[expert]; place < starts[expert + 1]; place++) {
                slots.push_back((expert - offset) * call.slots_each + call.slots[row_at(place)]);
                for (const Bank* bank : {&call.up_lora, &call.second_up_lora, &call.down_lora})
                    changed |= bank->ranks && bank->ranks[slots.back()];
            }
        }
        if (!changed) slots.clear();
        return slots;
    }

    void add_lora(Rows<float> out, Rows<float> x, const Bank& bank, const std::vector<int32_t>& slots) const {
        if (bank.ranks) execute(pool, AddLora{wave_size(), out, {x.data, x.stride}, bank, slots.data()});
    }

    void add_up(Rows<float> updates, Index width) const {
        pool.for_rows(call.rows, width * ceil_div(wave_size(), call.rows), [&](Index row) {
            float* out = call.out[row];
            for (Index j = 0; j < call.active; j++) {
                const Index place = places[row * call.active + j];
                if (place < starts[first] || place >= starts[end]) continue;
                const float *update = updates[place - starts[first]],
                            weight = call.weights[row][pairs[place] % call.active];
                for_vectors(width, [&](Index i, int count) INLINED {
                    store(out + i, (j ? load(out + i, count) : Floats{}) + load(update + i, count) * weight, count);
                });
            }
        });
    }

    Pool& pool;
    const Experts& call;
    const Index offset;
    std::vector<int32_t> starts;  // [experts + 1]: the place of each expert's first pair
    std::vector<int32_t> pairs;   // at each place, `row * active + j`
    std::vector<int32_t> places;  // [rows, active], ascending in each row
    Index first = 0, end = 0;     // the experts of this wave
};

}  // namespace

template <>
void execute(Pool& pool, const Experts& call) {
    if (call.rows) Mixture(pool, call).run();
}

template <>
void execute(Pool& pool, const ExpertsUp& call) {
    if (call.experts.rows) Mixture(pool, call.experts).run_up(call.inner);
}

template <>
void execute(Pool& pool, const ExpertsDown& call) {
    if (call.experts.rows) Mixture(pool, call.experts).run_down(call.inner);
}

template <>
void execute(Pool& pool, const OwnExperts& call) {
    std::vector<Index> offsets(call.ranks + 1);
    std::partial_sum(call.shares, call.shares + call.ranks, offsets.begin() + 1);
    Mixture mixture(pool, call.experts, offsets.back(), offsets[call.rank]);
    const Index width = call.experts.down.matrices->outputs;
    for (Index rank = 0; rank < call.ranks; rank++)
        call.floats[0][rank] = mixture.count_pairs(offsets[rank], call.shares[rank]) * width;
    if (call.experts.rows) mixture.run_own({call.updates.data, width});
}

template <>
void execute(Pool& pool, const SumExperts& call) {
    if (call.experts.rows) Mixture(pool, call.experts, call.count, 0).sum_all(call.updates, call.width);
}

template <>
void execute(Pool& pool, const Add& call) {
    pool.for_rows(call.rows, call.width, [&](Index row) {
        const Floats weight = call.gate.data ? sigmoid(splat(call.gate[row][0])) : splat(1.0f);
        for_vectors(call.width, [&](Index i, int count) INLINED {
            store(call.out[row] + i, load(call.x[row] + i, count) + load(call.y[row] + i, count) * weight, count);
        });
    });
}

template <>
void execute(Pool& pool, const LinearByHead& call) {
    const Index heads = call.stack.count, kept = call.kept;
    const Index x_width = kept + call.stack.inputs, out_width = kept + call.stack.matrices->outputs;
    const auto x = [&](Index head) { return Rows<const float>{call.x.data + head * x_width + kept, call.x.stride}; };
    const auto out = [&](Index head) { return Rows<float>{call.out.data + head * out_width + kept, call.out.stride}; };
    Products products;
    for (Index head = 0; head < heads; head++) products.add({call.rows, out(head), {}, call.stack.matrices[head], {}});
    products.run(pool, call.stack.inputs, [&](Index i) { return x(i / call.rows)[i % call.rows]; });
    pool.for_rows(kept ? call.rows : 0, heads * kept, [&](Index row) {
        for (Index head = 0; head < heads; head++) std::copy_n(x(head)[row] - kept, kept, out(head)[row] - kept);
    });
    std::vector<int32_t> slots(call.slots ? call.rows : 0);
    for (Index head = 0; call.slots && head < heads; head++) {
        for (Index row = 0; row < call.rows; row++) slots[row] = head * call.slots_each + call.slots[row];
        execute(pool, AddLora{call.rows, out(head), x(head), call.lora, slots.data()});
    }
}
