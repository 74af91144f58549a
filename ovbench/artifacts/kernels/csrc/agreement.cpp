// A compiler or a CPU that this build has not met must not give wrong numbers in silence.
#include <stdexcept>
#include <string>

#include "product.hpp"

namespace ovbench {
namespace {

constexpr size_t kCheckedRows = 2 * kRows + 1, kCheckedInputs = 320, kCheckedGroups = 5;

uint32_t scrambled(size_t index) {
    return uint32_t((index + 1) * (index + 77) * 0x9E3779B97F4A7C15u >> 40);
}

std::vector<uint8_t> some_matrix(uint32_t format, const std::vector<float>& floats) {
    const size_t bits = format == kInt4 || format == kTwoOfFour ? 4 : 8,
                 length = kCheckedInputs / kCheckedGroups;
    const uint32_t levels = format == kWindowedNarrow || format == kInt8Narrow ? 129
                            : format == kInt5                                  ? 32
                                                                               : 1 << bits;
    std::vector<uint8_t> codes(kCheckedRows * kCheckedInputs), zeros(codes.size() / length);
    for (size_t at = 0; at < zeros.size(); ++at)
        zeros[at] = is_windowed(format) ? levels / 2 : scrambled(at) % levels;
    for (size_t at = 0; at < codes.size(); ++at) {
        const bool is_pruned =
            (is_windowed(format) || format == kTwoOfFour) && (at + scrambled(at / 4)) % 4 < 2;
        codes[at] =
            (is_pruned ? zeros[at / length] : scrambled(at) % levels) - is_windowed(format) * levels / 2;
    }
    const float* any = floats.data();
    std::vector<float> scales(any, any + zeros.size());
    for (size_t at = 0; format == kInt5 && at < zeros.size(); ++at)  // They hold the zero points.
        scales[at] = (1024 + 32 * (scrambled(at) % 31) + zeros[at]) / 2048.0f;
    if (is_windowed(format))
        return pack_windowed(
            {reinterpret_cast<const int8_t*>(codes.data()), kCheckedRows, kCheckedInputs, any, any, any});
    return pack_grouped({codes.data(), kCheckedRows, kCheckedInputs, kCheckedGroups, bits, zeros.data(),
                         scales.data(), any, any},
                        format == kTwoOfFour);
}

void require_equal(bool is_equal, const IsaKernels& path, const char* loop) {
    if (!is_equal) {
        throw std::runtime_error(std::string("The kernel's ") + path.name +
                                 " path disagrees with its plain path on " + loop +
                                 " layers. Name another compiler in CXX or another path in "
                                 "OVBENCH_SPARSE_PATH, or use --kernel stock.");
    }
}

}  // namespace

void require_agreement(const IsaKernels& path) {
    std::vector<float> floats(kMostTokens * kCheckedInputs);
    for (size_t at = 0; at < floats.size(); ++at) floats[at] = (int(scrambled(at) % 2001) - 1000) / 512.0f;
    std::vector<float> gated(floats), plainly(floats);
    path.gate(gated.data(), floats.data() + 1, floats.size() - 1);
    kPlain.gate(plainly.data(), floats.data() + 1, floats.size() - 1);
    require_equal(gated == plainly, path, "SwiGLU");
    Scratch scratch;
    for (uint32_t format = 0; format < kFormats; ++format) {
        const std::vector<uint8_t> packed = some_matrix(format, floats);
        const PackedIndex packed_index(packed.data(), packed.size());
        const auto outputs = [&](const IsaKernels& own, size_t tokens) {
            std::vector<float> y(tokens * kCheckedRows);
            const Product product{{&packed_index, packed.data()}, floats.data(), tokens, y.data()};
            multiply(own, &product, 1, scratch, {1, nullptr});
            return y;
        };
        const Loops& loops = path.of_format[format];
        const std::vector<float> expected = outputs(kPlain, loops.tilings[loops.count - 1].tokens);
        for (size_t index = 0; index < loops.count; ++index) {
            const std::vector<float> found = outputs(path, loops.tilings[index].tokens);
            require_equal(std::equal(found.begin(), found.end(), expected.begin()), path,
                          kFormatNames[format]);
        }
        if (const size_t tokens = kLeastTilesToExpand * loops.tilings[loops.count - 1].tokens + 1;
            loops.expand)
            require_equal(outputs(path, tokens) == outputs(kPlain, tokens), path, kFormatNames[format]);
    }
}

}  // namespace ovbench
