// Cuts the products that run together into tasks for the threads.
#pragma once

#include <algorithm>
#include <vector>

#include "format.hpp"

namespace ovbench {

struct Work {
    size_t blocks, block_bytes;
    size_t together;  // The blocks that its loop takes at once.
    size_t tiles;     // Of tokens.
};

struct Panel {
    size_t work, first_block, end_block;
};

// Panels shrink towards the end, so that the threads finish together.
inline void cut_panels(const std::vector<Work>& works, size_t threads, std::vector<Panel>& panels) {
    // Blocks that stay in the second-level cache while all tokens pass over them.
    constexpr size_t kPanelBytes = 256 * 1024;
    // In a shorter run, the reads that come before the first prefetch lands weigh too much.
    constexpr size_t kShortRunBytes = 128 * 1024;
    size_t all = 0;
    for (const Work& work : works) all += work.blocks * work.block_bytes;
    size_t left = all;
    panels.clear();
    for (const Work& work : works) {
        // A single tile reads each weight once, and long runs suit the prefetchers.
        const size_t most_bytes = work.tiles > 1 ? kPanelBytes : SIZE_MAX;
        const size_t least_bytes = std::min(kShortRunBytes / work.tiles, all / threads);
        const size_t share = std::max<size_t>(1, all / threads / work.block_bytes);
        const size_t step = share < work.together ? 1 : work.together;
        for (size_t first = 0, last; first < work.blocks; first = last) {
            const size_t bytes = std::clamp(left / (2 * threads), least_bytes, most_bytes);
            const size_t steps =
                std::clamp<size_t>(ceil_div(bytes, step * work.block_bytes), 1, share / step);
            last = std::min(work.blocks, first + step * steps);
            panels.push_back({size_t(&work - works.data()), first, last});
            left -= (last - first) * work.block_bytes;
        }
    }
}

}  // namespace ovbench
