#pragma once

#include <vector>

#include "format.hpp"

namespace ovbench {

struct DenseMatrix {
    const int8_t* weights;  // Rows by inputs.
    size_t rows, inputs;
    const float* scales;       // For each row.
    const float* biases;       // For each row.
    const float* multipliers;  // For each input.
};

// Stores any int8 matrix exactly.
std::vector<uint8_t> pack(const DenseMatrix& dense);

uint64_t checksum(const uint8_t* packed, size_t size);

// A checked copy of all that steers memory accesses, so no later content of the file can misdirect one.
struct PackedIndex {
    // Throws std::runtime_error for damaged data.
    PackedIndex(const uint8_t* packed, size_t size);

    Header header;
    Layout layout;
    std::vector<uint8_t> counts;
    std::vector<size_t> steps_before;  // For each block.
    std::vector<uint32_t> order;       // Empty when the rows are in their own order.
};

}  // namespace ovbench
