// The packed form of an int8 matrix. docs/sparse-kernel.md explains it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ovbench {

constexpr size_t kRows = 16;    // Rows of a block.
constexpr size_t kWindow = 16;  // Inputs that one step can reach.
constexpr size_t kKept = 4;     // Weights of each row in a step.
constexpr size_t kGroup = 256;  // Inputs that share an activation scale.

// Two products of 255 and such a weight still fit the 16-bit sums of x86 without VNNI.
constexpr int kLargestNarrowWeight = 64;

constexpr char kMagic[8] = {'o', 'v', 'b', 's', 'p', 'a', 'r', 's'};
constexpr uint32_t kVersion = 1;

struct Header {
    uint64_t checksum;  // Of everything after this field.
    char magic[8];
    uint32_t version;
    uint32_t rows;
    uint32_t inputs;
    uint32_t full_range;  // Some weight is larger than kLargestNarrowWeight.
    uint64_t steps;
};

// In the stream, each group of each block is one GroupSums and then its steps.
struct GroupSums {
    int16_t of_row[kRows];
};

struct Step {
    uint8_t positions[kRows * kKept / 2];  // Low nibbles for rows 0 to 7, high ones for 8 to 15.
    int8_t weights[kRows * kKept];
};

constexpr size_t ceil_div(size_t count, size_t size) {
    return (count + size - 1) / size;
}

// Where each section starts, in bytes.
struct Layout {
    size_t blocks, groups;
    size_t multipliers;  // float for each input: SmoothQuant's factors.
    size_t scales;       // float for each packed row.
    size_t biases;       // float for each packed row.
    size_t order;        // uint32 for each packed row: the output that it gives.
    size_t counts;       // uint8 for each group of each block: its steps.
    size_t windows;      // uint8 for each step: its first input, within the group.
    size_t stream;
    size_t size;

    Layout(size_t rows, size_t inputs, size_t steps)
        : blocks(ceil_div(rows, kRows)), groups(ceil_div(inputs, kGroup)), size(sizeof(Header)) {
        multipliers = section(groups * kGroup * sizeof(float));
        scales = section(blocks * kRows * sizeof(float));
        biases = section(blocks * kRows * sizeof(float));
        order = section(blocks * kRows * sizeof(uint32_t));
        counts = section(blocks * groups);
        windows = section(steps);
        stream = section(blocks * groups * sizeof(GroupSums) + steps * sizeof(Step));
    }

private:
    size_t section(size_t bytes) {
        const size_t start = ceil_div(size, 64) * 64;
        size = start + bytes;
        return start;
    }
};

}  // namespace ovbench
