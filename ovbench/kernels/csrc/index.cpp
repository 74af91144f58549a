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
        throw std::runtime_error(std::string("The packed sparse weights are damaged: ") + problem +
                                 ". Delete the folder that holds them, and ovbench packs them again.");
    }
}

Header read_header(const uint8_t* packed, size_t size) {
    Header header;
    require(size >= sizeof header, "they are truncated");
    std::memcpy(&header, packed, sizeof header);
    require(std::memcmp(header.magic, kMagic, sizeof kMagic) == 0, "their header is missing");
    require(header.version == kVersion, "they are in another version of the format");
    // These bounds keep the layout's arithmetic from overflowing.
    require(
        header.rows && header.inputs && header.rows <= size && header.inputs <= size && header.steps <= size,
        "their sizes are impossible");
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

PackedIndex::PackedIndex(const uint8_t* packed, size_t size)
    : header(read_header(packed, size)), layout(header.rows, header.inputs, header.steps) {
    require(layout.size == size, "their length does not match their header");
    require(reinterpret_cast<uintptr_t>(packed) % alignof(float) == 0, "they are misaligned");
    require(checksum(packed, size) == header.checksum, "their checksum differs");

    counts.assign(packed + layout.counts, packed + layout.counts + layout.blocks * layout.groups);
    size_t steps = 0;
    for (auto block = counts.begin(); block != counts.end(); block += layout.groups) {
        steps_before.push_back(steps);
        steps = std::accumulate(block, block + layout.groups, steps);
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
