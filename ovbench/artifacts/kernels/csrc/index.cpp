#include <algorithm>
#include <cstring>
#include <numeric>
#include <stdexcept>
#include <string>

#include "matrix.hpp"

namespace ovbench {
namespace {

void require(bool holds, const char* problem) {
    if (!holds) {
        throw std::runtime_error(std::string("The packed weights are damaged: ") + problem +
                                 ". Delete the folder that holds them, and ovbench packs them again.");
    }
}

uint32_t version_of(const Header& header) {
    if (is_windowed(header.format)) return 1;
    return header.format == kInt5 || header.spans.zero_points == kInScales ? 3 : 2;
}

Header read_header(const uint8_t* packed, size_t size) {
    Header header;
    require(size >= sizeof header, "they are truncated");
    std::memcpy(&header, packed, sizeof header);
    require(std::memcmp(header.magic, kMagic, sizeof kMagic) == 0, "their header is missing");
    require(header.format < kFormats && header.version == version_of(header),
            "they are in another version of the format");
    // These bounds keep the layout's arithmetic from overflowing.
    require(header.rows && header.inputs && header.rows <= size && header.inputs <= size,
            "their sizes are impossible");
    if (is_windowed(header.format)) {
        require(header.steps <= size, "their sizes are impossible");
    } else {
        const Spans& spans = header.spans;
        require((spans.inputs == 32 || spans.inputs == 64 || spans.inputs == 128) &&
                    (spans.zero_points < kInScales ||
                     (spans.zero_points == kInScales && spans.scale_bytes == 2)) &&
                    (spans.scale_bytes == 0 || spans.scale_bytes == 2 || spans.scale_bytes == 4) &&
                    header.rows / 4 <= size / header.inputs,
                "their spans are impossible");
    }
    return header;
}

}  // namespace

uint64_t checksum(const uint8_t* packed, size_t size) {
    // Each round is a bijection, so a change within one word always shows. Four lanes keep up with memory.
    const auto mix = [](uint64_t state, uint64_t word) {
        state = (state ^ word) * 0x9E3779B97F4A7C15u;
        return state ^ (state >> 29);
    };
    uint64_t lanes[4] = {1, 2, 3, 4}, words[4];
    size_t at = sizeof(Header::checksum);
    for (; at + sizeof words <= size; at += sizeof words) {
        std::memcpy(words, packed + at, sizeof words);
        for (int lane = 0; lane < 4; ++lane) lanes[lane] = mix(lanes[lane], words[lane]);
    }
    uint64_t sum = size;
    for (; at < size; ++at) sum = mix(sum, packed[at]);
    for (const uint64_t lane : lanes) sum = mix(sum, lane);
    return sum;
}

void seal(Header header, std::vector<uint8_t>& packed) {
    std::memcpy(header.magic, kMagic, sizeof kMagic);
    header.version = version_of(header);
    std::memcpy(packed.data(), &header, sizeof header);
    header.checksum = checksum(packed.data(), packed.size());
    std::memcpy(packed.data(), &header, sizeof header);
}

PackedIndex::PackedIndex(const uint8_t* packed, size_t size)
    : header(read_header(packed, size)), layout(header) {
    require(layout.size == size, "their length does not match their header");
    require(reinterpret_cast<uintptr_t>(packed) % alignof(float) == 0, "they are misaligned");
    require(checksum(packed, size) == header.checksum, "their checksum differs");
    if (!is_windowed(header.format)) return;

    counts.assign(packed + layout.counts, packed + layout.counts + layout.blocks * layout.spans);
    size_t steps = 0;
    for (auto block = counts.begin(); block != counts.end(); block += layout.spans) {
        steps_before.push_back(steps);
        steps = std::accumulate(block, block + layout.spans, steps);
    }
    require(steps == header.steps, "their steps do not add up");

    order.resize(header.rows);
    std::memcpy(order.data(), packed + layout.order, order.size() * sizeof(uint32_t));
    std::vector<bool> seen(header.rows);
    for (const uint32_t row : order) {
        require(row < header.rows && !seen[row], "their rows are no permutation");
        seen[row] = true;
    }
    if (std::is_sorted(order.begin(), order.end())) order.clear();
}

}  // namespace ovbench
