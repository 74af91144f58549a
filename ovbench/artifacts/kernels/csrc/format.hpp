// The packed forms of a matrix. docs/kernel.md explains them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ovbench {

constexpr size_t kRows = 16;  // Of a block. A line of 64 bytes holds 4 bytes of each.
constexpr size_t kLine = 64;

// Stored numbers. The first two are version 1, the last is version 3, and the others are version 2.
enum Format : uint32_t {
    kWindowedNarrow,
    kWindowedFull,
    kInt4,
    kInt8Narrow,
    kInt8Full,
    kTwoOfFour,
    kInt5,
    kFormats
};

constexpr const char* kFormatNames[kFormats] = {"windowed", "windowed", "int4", "int8",
                                                "int8",     "2:4",      "int5"};

constexpr size_t kWindow = 16;  // Inputs that one step of a windowed matrix can reach.
constexpr size_t kKept = 4;     // Weights of each row in a step.
constexpr size_t kGroup = 256;  // Its inputs that share an activation scale.
constexpr size_t kChunk = 32;   // The other formats come in chunks of this many inputs.

// Two products of 255 and such a weight still fit the 16-bit sums of x86 without VNNI.
constexpr int kLargestNarrowWeight = 64;

constexpr char kMagic[8] = {'o', 'v', 'b', 's', 'p', 'a', 'r', 's'};

// Where a span's zero points are. The last is of version 3.
enum ZeroPoints : uint8_t {
    kOneForAll,
    kByteForEachRow,
    kInScales,  // Each is the lowest bits of its f16 scale, as many as a code has. They count for both.
};

// From version 2 on, a block is a row of spans. Each has its scales, its zero points and then its chunks.
struct Spans {
    uint16_t inputs;      // They share their scales, of weights and of activations.
    uint8_t scale_bytes;  // 2 or 4, or 0 where a row has one scale.
    uint8_t zero_points;
    uint8_t zero_point;  // Where it is one for all.
    uint8_t unused[3];

    constexpr size_t zero_point_bytes() const { return zero_points == kByteForEachRow; }
};

struct Header {
    uint64_t checksum;  // Of everything after this field.
    char magic[8];
    uint32_t version;
    uint32_t rows;
    uint32_t inputs;
    uint32_t format;
    union {
        uint64_t steps;
        Spans spans;
    };
};

// In a windowed stream, each group of each block is one GroupSums and then its steps.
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

constexpr bool is_windowed(uint32_t format) {
    return format <= kWindowedFull;
}

// int8: 4 inputs a line. int4: 8, the first 4 in the low nibbles. 2:4: two such lines of the kept weights,
// and one of their positions among 4 inputs, 2 bits each. int5: four lines as for int4, and one whose
// bit N is the highest of the Nth 4 inputs.
constexpr size_t chunk_bytes(uint32_t format) {
    return kLine * (format == kInt4 ? 4 : format == kInt5 ? 5 : format == kTwoOfFour ? 3 : 8);
}

// Where each section starts, in bytes.
struct Layout {
    size_t span, blocks, spans;
    size_t multipliers;  // float for each input: the factors of SmoothQuant or AWQ.
    size_t scales;       // float for each packed row.
    size_t biases;       // float for each packed row.
    size_t order;        // Windowed: uint32 for each packed row, the output that it gives.
    size_t counts;       // Windowed: uint8 for each group of each block, its steps.
    size_t windows;      // Windowed: uint8 for each step, its first input within the group.
    size_t stream;
    size_t span_bytes;  // Without its steps.
    size_t size = sizeof(Header);

    explicit Layout(const Header& header) {
        const bool windowed = is_windowed(header.format);
        const size_t steps = windowed ? header.steps : 0;
        span = windowed ? kGroup : header.spans.inputs;
        blocks = ceil_div(header.rows, kRows);
        spans = ceil_div(header.inputs, span);
        span_bytes = windowed ? sizeof(GroupSums)
                              : kRows * (header.spans.scale_bytes + header.spans.zero_point_bytes()) +
                                    span / kChunk * chunk_bytes(header.format);
        multipliers = section(spans * span * sizeof(float));
        scales = section(blocks * kRows * sizeof(float));
        biases = section(blocks * kRows * sizeof(float));
        order = section(windowed * blocks * kRows * sizeof(uint32_t));
        counts = section(windowed * blocks * spans);
        windows = section(steps);
        stream = section(blocks * spans * span_bytes + steps * sizeof(Step));
    }

private:
    size_t section(size_t bytes) {
        const size_t start = ceil_div(size, kLine) * kLine;
        size = start + bytes;
        return start;
    }
};

}  // namespace ovbench
