#include <algorithm>
#include <cstring>
#include <numeric>

#include "matrix.hpp"

namespace ovbench {
namespace {

// Rows that are out of order are written one by one, so sorting them must save something.
constexpr double kWorthSorting = 0.98;

struct Steps {
    std::vector<uint32_t> order;
    std::vector<uint8_t> counts, windows, stream;
};

// What is left of one row within one group.
struct Cursor {
    const int8_t* weights = nullptr;
    uint16_t nonzero[kGroup + 1];  // Ends with a position that no window reaches.
    size_t next = 0;

    int start(const int8_t* row, size_t length) {
        weights = row;
        size_t count = next = 0;
        int sum = 0;
        for (size_t input = 0; input < length; ++input) {
            nonzero[count] = uint16_t(input);
            count += row[input] != 0;
            sum += row[input];
        }
        nonzero[count] = UINT16_MAX;
        return sum;
    }

    size_t peek() const { return nonzero[next]; }
};

template <class T>
void append(std::vector<uint8_t>& bytes, const T& value) {
    const auto* begin = reinterpret_cast<const uint8_t*>(&value);
    bytes.insert(bytes.end(), begin, begin + sizeof value);
}

// Each window starts at the first weight that any row still has, and each row takes all that it can.
// That never needs more steps than windows at multiples of 16 would.
uint8_t pack_group(Cursor (&rows)[kRows], Steps& steps) {
    for (uint8_t count = 0;; ++count) {
        size_t first = kGroup;
        for (const Cursor& row : rows) first = std::min(first, row.peek());
        if (first == kGroup) return count;
        const size_t window = std::min(first, kGroup - kWindow);
        Step step{};
        for (size_t row = 0; row < kRows; ++row) {
            Cursor& cursor = rows[row];
            for (size_t slot = 0; slot < kKept && cursor.peek() < window + kWindow; ++slot, ++cursor.next) {
                step.weights[row * kKept + slot] = cursor.weights[cursor.peek()];
                step.positions[row % 8 * kKept + slot] |= (cursor.peek() - window) << (row / 8 * 4);
            }
        }
        steps.windows.push_back(uint8_t(window));
        append(steps.stream, step);
    }
}

Steps pack_rows(const DenseMatrix& dense, std::vector<uint32_t> order) {
    Steps steps;
    steps.stream.reserve(dense.rows * dense.inputs);
    Cursor rows[kRows];
    for (size_t block = 0; block < dense.rows; block += kRows) {
        for (size_t group = 0; group < dense.inputs; group += kGroup) {
            GroupSums sums;
            for (size_t row = 0; row < kRows; ++row) {
                const bool exists = block + row < dense.rows;
                const int8_t* weights =
                    exists ? dense.weights + order[block + row] * dense.inputs + group : nullptr;
                const size_t length = exists ? std::min(kGroup, dense.inputs - group) : 0;
                sums.of_row[row] = int16_t(rows[row].start(weights, length));
            }
            append(steps.stream, sums);
            steps.counts.push_back(pack_group(rows, steps));
        }
    }
    steps.order = std::move(order);
    return steps;
}

// A block costs what its fullest row costs, so rows of similar density belong together.
Steps pack_in_best_order(const DenseMatrix& dense) {
    std::vector<uint32_t> order(dense.rows);
    std::iota(order.begin(), order.end(), 0);
    std::vector<size_t> filled(dense.rows);
    for (size_t row = 0; row < dense.rows; ++row) {
        const int8_t* weights = dense.weights + row * dense.inputs;
        filled[row] = dense.inputs - std::count(weights, weights + dense.inputs, 0);
    }
    Steps plain = pack_rows(dense, order);
    const size_t nonzeros = std::accumulate(filled.begin(), filled.end(), size_t{0});
    if (nonzeros >= 0.9 * plain.windows.size() * kRows * kKept) return plain;
    std::stable_sort(order.begin(), order.end(),
                     [&](uint32_t a, uint32_t b) { return filled[a] < filled[b]; });
    Steps sorted = pack_rows(dense, order);
    return sorted.windows.size() < kWorthSorting * plain.windows.size() ? std::move(sorted)
                                                                        : std::move(plain);
}

bool is_full_range(const DenseMatrix& dense) {
    int8_t lowest = 0, highest = 0;
    for (size_t at = 0; at < dense.rows * dense.inputs; ++at) {
        lowest = std::min(lowest, dense.weights[at]);
        highest = std::max(highest, dense.weights[at]);
    }
    return lowest < -kLargestNarrowWeight || highest > kLargestNarrowWeight;
}

}  // namespace

std::vector<uint8_t> pack_windowed(const DenseMatrix& dense) {
    const Steps steps = pack_in_best_order(dense);
    const Format format = is_full_range(dense) ? kWindowedFull : kWindowedNarrow;
    const Header header{
        0, {}, 0, uint32_t(dense.rows), uint32_t(dense.inputs), format, {steps.windows.size()}};
    const Layout layout(header);
    std::vector<uint8_t> packed(layout.size);
    const auto put = [&](size_t offset, const auto* values, size_t count) {
        if (count) std::memcpy(packed.data() + offset, values, count * sizeof *values);
    };
    put(layout.multipliers, dense.multipliers, dense.inputs);
    for (size_t row = 0; row < dense.rows; ++row) {
        put(layout.scales + row * sizeof(float), dense.scales + steps.order[row], 1);
        put(layout.biases + row * sizeof(float), dense.biases + steps.order[row], 1);
    }
    put(layout.order, steps.order.data(), steps.order.size());
    put(layout.counts, steps.counts.data(), steps.counts.size());
    put(layout.windows, steps.windows.data(), steps.windows.size());
    put(layout.stream, steps.stream.data(), steps.stream.size());
    seal(header, packed);
    return packed;
}

}  // namespace ovbench
