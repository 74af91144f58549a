#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "matrix.hpp"

namespace ovbench {
namespace {

constexpr size_t kLongestSpan = 128;  // The sum of its activations must fit 16 bits.
constexpr size_t kSpanOfWholeRows = 64;
constexpr int kNotHalf = -1;

// The bits of the f16 that is exactly this value.
int as_half(float value) {
    const float size = std::fabs(value);
    if (!(size <= 65504)) return kNotHalf;
    const int exponent = size > 0 ? std::max(std::ilogb(size), -14) : -14;
    const float units = std::ldexp(size, 10 - exponent);
    if (units != std::floor(units)) return kNotHalf;
    return std::signbit(value) << 15 | (((exponent + 14) << 10) + int(units));
}

bool is_two_of_four(const GroupedMatrix& matrix) {
    const size_t length = matrix.inputs / matrix.groups;
    for (size_t group = 0; group < matrix.rows * matrix.groups; ++group) {
        const uint8_t *codes = matrix.codes + group * length, zero = matrix.zero_points[group];
        for (size_t at = 0; at < length; at += 4) {
            const size_t count = std::min<size_t>(4, length - at);
            if (count - std::count(codes + at, codes + at + count, zero) > 2) return false;
        }
    }
    return true;
}

// One row's part of a chunk.
void put_chunk(uint32_t format, const uint8_t* codes, uint8_t zero, uint8_t* lines) {
    const auto put_nibble = [&](size_t index, uint8_t code) {
        lines[index / 8 * kLine + index % 4] |= code << (index / 4 % 2 * 4);
    };
    if (format == kInt4) {
        for (size_t input = 0; input < kChunk; ++input) put_nibble(input, codes[input]);
    } else if (format == kInt5) {
        for (size_t input = 0; input < kChunk; ++input) {
            put_nibble(input, codes[input] & 15);
            lines[4 * kLine + input % 4] |= codes[input] >> 4 << (input / 4);
        }
    } else if (format == kTwoOfFour) {
        for (size_t index = 0; index < kChunk / 2; index += 2, codes += 4) {
            size_t first = 0, second = 3;
            while (first < 2 && codes[first] == zero) ++first;
            while (second > first + 1 && codes[second] == zero) --second;
            put_nibble(index, codes[first]);
            put_nibble(index + 1, codes[second]);
            lines[2 * kLine + index % 4] |= first << (index / 4 * 2);
            lines[2 * kLine + index % 4 + 1] |= second << (index / 4 * 2);
        }
    } else {
        for (size_t input = 0; input < kChunk; input += 4)
            std::memcpy(lines + input / 4 * kLine, codes + input, 4);
    }
}

// Also what is taken from every code and zero point, so that narrow weights start at 0.
std::pair<Header, uint8_t> choose_form(const GroupedMatrix& matrix, bool skips_zeros) {
    const size_t groups = matrix.rows * matrix.groups;
    Header header{0, {}, 0, uint32_t(matrix.rows), uint32_t(matrix.inputs), kInt4, {}};
    uint8_t lowest = 0;
    if (matrix.bits == 8) {
        uint8_t low = UINT8_MAX, high = 0;
        for (const auto& [values, count] :
             {std::pair(matrix.codes, matrix.rows * matrix.inputs), {matrix.zero_points, groups}}) {
            for (size_t at = 0; at < count; ++at)
                low = std::min(low, values[at]), high = std::max(high, values[at]);
        }
        header.format = high < 32 && matrix.groups > 1           ? kInt5
                        : high - low <= 2 * kLargestNarrowWeight ? kInt8Narrow
                                                                 : kInt8Full;
        lowest = header.format == kInt8Narrow ? low : 0;
    } else if (skips_zeros && is_two_of_four(matrix)) {
        header.format = kTwoOfFour;
    }
    const bool is_half = std::none_of(matrix.scales, matrix.scales + groups,
                                      [](float scale) { return as_half(scale) == kNotHalf; });
    const uint8_t first = matrix.zero_points[0];
    const int mask = header.format == kInt5 ? 31 : 15;
    const bool is_in_scales =
        is_half && matrix.groups > 1 && (matrix.bits == 4 || header.format == kInt5) &&
        std::equal(matrix.scales, matrix.scales + groups, matrix.zero_points,
                   [&](float scale, uint8_t zero) { return (as_half(scale) & mask) == zero; });
    const bool is_shared =
        size_t(std::count(matrix.zero_points, matrix.zero_points + groups, first)) == groups;
    header.spans = {uint16_t(matrix.groups > 1 ? std::gcd(matrix.inputs / matrix.groups, kLongestSpan)
                                               : kSpanOfWholeRows),
                    uint8_t(matrix.groups == 1 ? 0
                            : is_half          ? 2
                                               : 4),
                    is_shared      ? kOneForAll
                    : is_in_scales ? kInScales
                                   : kByteForEachRow,
                    uint8_t(first - lowest),
                    {}};
    return {header, lowest};
}

void put_row(const GroupedMatrix& matrix, size_t row, const Header& header, uint8_t lowest, uint8_t* span) {
    const Layout layout(header);
    const size_t lane = row % kRows, scale_bytes = header.spans.scale_bytes;
    for (size_t start = 0; start < matrix.inputs; start += layout.span, span += layout.span_bytes) {
        const size_t group = row * matrix.groups + start / (matrix.inputs / matrix.groups);
        const uint8_t zero = matrix.zero_points[group] - lowest;
        const uint16_t half = scale_bytes == 2 ? as_half(matrix.scales[group]) : 0;
        std::memcpy(span + lane * scale_bytes,
                    scale_bytes == 2 ? static_cast<const void*>(&half) : matrix.scales + group, scale_bytes);
        if (header.spans.zero_point_bytes()) span[kRows * scale_bytes + lane] = zero;
        uint8_t codes[kLongestSpan];
        const size_t length = std::min(layout.span, matrix.inputs - start);
        for (size_t at = 0; at < length; ++at)
            codes[at] = matrix.codes[row * matrix.inputs + start + at] - lowest;
        std::fill(codes + length, codes + layout.span, zero);
        uint8_t* lines = span + kRows * (scale_bytes + header.spans.zero_point_bytes()) + 4 * lane;
        for (size_t at = 0; at < layout.span; at += kChunk, lines += chunk_bytes(header.format))
            put_chunk(header.format, codes + at, zero, lines);
    }
}

}  // namespace

std::vector<uint8_t> pack_grouped(const GroupedMatrix& matrix, bool skips_zeros) {
    const auto [header, lowest] = choose_form(matrix, skips_zeros);
    const Layout layout(header);
    std::vector<uint8_t> packed(layout.size);
    const std::vector<float> ones(matrix.rows, 1);
    std::memcpy(&packed[layout.multipliers], matrix.multipliers, matrix.inputs * sizeof(float));
    std::memcpy(&packed[layout.scales], matrix.groups == 1 ? matrix.scales : ones.data(),
                matrix.rows * sizeof(float));
    std::memcpy(&packed[layout.biases], matrix.biases, matrix.rows * sizeof(float));
    for (size_t row = 0; row < matrix.rows; ++row)
        put_row(matrix, row, header, lowest,
                &packed[layout.stream + row / kRows * layout.spans * layout.span_bytes]);
    seal(header, packed);
    return packed;
}

void unpack_row(const Header& header, const uint8_t* packed, size_t row, float* weights) {
    const Layout layout(header);
    const size_t lane = row % kRows, lines = kRows * header.spans.zero_point_bytes();
    const uint8_t* span = packed + layout.stream + row / kRows * layout.spans * layout.span_bytes;
    const int zero = lines ? span[lane] : header.spans.zero_point;
    const float scale = reinterpret_cast<const float*>(packed + layout.scales)[row];
    for (size_t start = 0; start < header.inputs; start += layout.span, span += layout.span_bytes) {
        for (size_t at = 0; at < std::min(layout.span, header.inputs - start); ++at)
            weights[start + at] = (span[lines + at / 4 * kLine + 4 * lane + at % 4] - zero) * scale;
    }
}

}  // namespace ovbench
