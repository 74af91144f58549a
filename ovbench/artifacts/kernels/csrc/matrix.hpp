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

// Its weights are (code - zero point) * scale.
struct GroupedMatrix {
    const uint8_t* codes;  // Rows by inputs.
    size_t rows, inputs;
    size_t groups;               // Of a row: one, or of a length that is a multiple of kChunk.
    size_t bits;                 // 4 or 8.
    const uint8_t* zero_points;  // This and the scales are rows by groups.
    const float* scales;
    const float* biases;
    const float* multipliers;
};

// Each stores any such matrix exactly.
std::vector<uint8_t> pack_windowed(const DenseMatrix& dense);
std::vector<uint8_t> pack_grouped(const GroupedMatrix& grouped, bool skips_zeros);

uint64_t checksum(const uint8_t* packed, size_t size);

// Writes the header, with its magic, version and checksum.
void seal(Header header, std::vector<uint8_t>& packed);

// Whether it is int8 with a scale for each row, which `unpack_row` needs.
constexpr bool has_plain_rows(const Header& header) {
    return (header.format == kInt8Narrow || header.format == kInt8Full) && !header.spans.scale_bytes;
}

void unpack_row(const Header& header, const uint8_t* packed, size_t row, float* weights);

// A checked copy of all that steers memory accesses, so no later content of the file can misdirect one.
struct PackedIndex {
    // Throws std::runtime_error for damaged data.
    PackedIndex(const uint8_t* packed, size_t size);

    Header header;
    Layout layout;
    std::vector<uint8_t> counts;       // These three are of a windowed matrix.
    std::vector<size_t> steps_before;  // For each block.
    std::vector<uint32_t> order;       // Empty when the rows are in their own order.
};

}  // namespace ovbench
