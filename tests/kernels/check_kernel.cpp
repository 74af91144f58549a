// Holds every path of this CPU against a plain dense product, without OpenVINO, so that it also runs
// under sanitizers and emulators. Prints the paths that it checked.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <stdexcept>
#include <thread>

#include "product.hpp"

using namespace ovbench;

namespace {

std::mt19937 random_bits(0);

int between(int low, int high) {
    return low + int(random_bits() % (high - low + 1));
}

void expect(bool holds, const char* what) {
    if (!holds) throw std::logic_error(what);
}

std::vector<const IsaKernels*> paths() {
#ifdef EMULATED
    return {&amx_path(), &kAvx512Vnni, &kAvxVnni, &kAvx512};
#else
    return usable_paths();
#endif
}

const Threads kTwoThreads{2, [](const std::function<void()>& work) {
                              std::thread other(work);
                              work();
                              other.join();
                          }};

std::vector<float> run(const IsaKernels& path, const std::vector<uint8_t>& packed,
                       const std::vector<float>& x, size_t tokens) {
    const PackedIndex packed_index(packed.data(), packed.size());
    std::vector<float> y(tokens * packed_index.header.rows, NAN);
    const Product product{{&packed_index, packed.data()}, x.data(), tokens, y.data()};
    static Scratch scratch;
    Team team;
    kTwoThreads.run_on_each([&] {
        // Planning for many threads gives the narrow panels.
        team.join(tokens % 3 == 1 ? 64 : 2,
                  [&](const Threads& threads) { multiply(path, &product, bool(tokens), scratch, threads); });
    });
    return y;
}

struct Matrix {
    size_t rows, inputs;
    std::vector<int> weights;
    std::vector<uint8_t> packed;
};

Matrix windowed(size_t rows, size_t inputs, int low, int high, int most_zeros) {
    std::vector<int8_t> weights(rows * inputs);
    for (size_t row = 0; row < rows; ++row) {
        const int zeros = between(0, most_zeros);
        for (size_t input = 0; input < inputs; ++input)
            weights[row * inputs + input] = between(0, 99) < zeros ? 0 : between(low, high);
    }
    const std::vector<float> ones(std::max(rows, inputs), 1), zeros(rows);
    return {rows,
            inputs,
            {weights.begin(), weights.end()},
            pack_windowed({weights.data(), rows, inputs, ones.data(), zeros.data(), ones.data()})};
}

// With `extreme`, every code is that far from its zero point, which is where sums would saturate.
Matrix grouped(Format format, size_t rows, size_t groups, size_t length, int extreme = 0) {
    const size_t inputs = groups * length, bits = format == kInt4 || format == kTwoOfFour ? 4 : 8;
    const int top = format == kInt8Narrow ? 128
                    : format == kInt5     ? 31
                                          : (1 << bits) - 1,
              shared = between(-top, top);
    std::vector<uint8_t> codes(rows * inputs), zeros(rows * groups);
    std::vector<float> scales(zeros.size());
    std::vector<int> weights(codes.size());
    for (size_t group = 0; group < zeros.size(); ++group) {
        zeros[group] = extreme ? top * (extreme < 0) : shared >= 0 ? shared : between(0, top);
        scales[group] = between(0, 1) ? 1 : -1;
        for (size_t input = 0, at = group * length, first = 0, second = 0; input < length; ++input, ++at) {
            if (input % 4 == 0) first = between(0, 3), second = between(0, 3);
            const bool is_kept = format != kTwoOfFour || input % 4 == first || input % 4 == second;
            codes[at] = !is_kept ? zeros[group] : extreme ? top * (extreme > 0) : between(0, top);
            weights[at] = (codes[at] - zeros[group]) * scales[group];
        }
    }
    const std::vector<float> ones(inputs, 1), biases(rows);
    return {rows, inputs, weights,
            pack_grouped({codes.data(), rows, inputs, groups, bits, zeros.data(), scales.data(),
                          biases.data(), ones.data()},
                         format == kTwoOfFour)};
}

Matrix any_matrix(Format format, size_t rows, size_t inputs) {
    const int largest = format == kWindowedNarrow ? 64 : 128;
    if (is_windowed(format)) return windowed(rows, inputs, -largest, std::min(largest, 127), between(0, 300));
    const size_t length = between(0, 2) ? kChunk * between(1, 8) : inputs;
    return grouped(format, rows, ceil_div(inputs, length), length);
}

// Each chunk holds a 127, so its scale is 1, and sums below 2^24 are exact in floats.
void check_exact(const Matrix& matrix, size_t tokens, int lowest_input) {
    const size_t rows = matrix.rows, inputs = matrix.inputs;
    std::vector<float> x(tokens * inputs), expected(tokens * rows);
    for (size_t at = 0; at < x.size(); ++at)
        x[at] = (at % inputs % kChunk ? between(lowest_input, 127) : 127) * (at / inputs % 2 ? -1 : 1);
    for (size_t at = 0; at < expected.size(); ++at) {
        const int* weights = &matrix.weights[at % rows * inputs];
        const float* own = &x[at / rows * inputs];
        int sum = 0;
        for (size_t input = 0; input < inputs; ++input) sum += weights[input] * int(own[input]);
        expected[at] = sum;
    }
    for (const IsaKernels* path : paths())
        expect(run(*path, matrix.packed, x, tokens) == expected, path->name);
}

void check_paths_agree_on_floats(const Matrix& matrix, size_t tokens) {
    std::vector<float> x(tokens * matrix.inputs);
    for (size_t at = matrix.inputs; at < x.size(); ++at) x[at] = between(-9999, 9999) / 777.0f;
    x.back() = NAN;
    const auto plain = run(kPlain, matrix.packed, x, tokens);
    for (const IsaKernels* path : paths()) {
        const auto y = run(*path, matrix.packed, x, tokens);
        expect(std::equal(y.begin(), y.end() - matrix.rows, plain.begin()), "the paths differ");
        expect(y.front() == 0 && std::isnan(y.back()), "zeros or NaN got lost");
    }
}

bool loads(const std::vector<uint8_t>& packed) try {
    const Header header = PackedIndex(packed.data(), packed.size()).header;
    std::vector<float> x(3 * header.inputs, 1);
    run(*paths()[0], packed, x, 3);
    if (has_plain_rows(header)) unpack_row(header, packed.data(), header.rows - 1, x.data());
    return true;
} catch (const std::runtime_error&) {
    return false;
}

// A changed byte must be refused. With the checksum mended too, it may run, but only within bounds.
void check_damage(const std::vector<uint8_t>& intact) {
    expect(loads(intact), "intact data was refused");
    for (int trial = 0; trial < 3000; ++trial) {
        expect(!loads({intact.begin(), intact.begin() + between(0, intact.size() - 1)}),
               "truncated data was taken");
        auto damaged = intact;
        const size_t reach = trial % 2 ? sizeof(Header) : intact.size();
        for (int changes = between(1, 3); changes || damaged == intact; changes -= changes > 0)
            damaged[between(0, reach - 1)] ^= between(0, 1) ? 1 << between(0, 7) : between(1, 255);
        expect(!loads(damaged), "damaged data was taken");
        const uint64_t mended = checksum(damaged.data(), damaged.size());
        std::memcpy(damaged.data(), &mended, sizeof mended);
        loads(damaged);
    }
}

// The products of one decoded token that run together, by their rows and inputs, in 4 bits.
void check_many_cores_have_work() {
    using Shapes = std::vector<std::pair<size_t, size_t>>;
    const Shapes of_qwen2[] = {{{1536, 1536}, {256, 1536}, {256, 1536}},
                               {{1536, 1536}},
                               {{8960, 1536}, {8960, 1536}},
                               {{1536, 8960}}};
    const Shapes of_qwen3_moe[] = {{{4096, 2048}, {512, 2048}, {512, 2048}},
                                   {{2048, 4096}},
                                   Shapes(8, {768, 2048}),
                                   Shapes(8, {2048, 768})};
    for (const auto* model : {of_qwen2, of_qwen3_moe}) {
        for (const Shapes* shapes = model; shapes != model + 4; ++shapes) {
            std::vector<Work> works;
            for (const auto& [rows, inputs] : *shapes)
                works.push_back({rows / kRows, kRows * inputs * 17 / 32, 4, 1});
            std::vector<Panel> panels;
            cut_panels(works, 64, panels);
            size_t loads[64] = {}, all = 0;
            for (const Panel& panel : panels)
                *std::min_element(loads, loads + 64) += panel.end_block - panel.first_block;
            for (const Work& work : works) all += work.blocks;
            expect(std::accumulate(loads, loads + 64, size_t(0)) == all, "blocks got lost");
            expect(std::count(loads, loads + 64, 0) <= 6, "cores are idle");
            expect(*std::max_element(loads, loads + 64) <= all / 64 * 3 / 2 + 1, "a core has too much");
        }
    }
}

void check_a_wrong_path_is_named() {
    IsaKernels wrong = kPlain;
    wrong.of_format[kTwoOfFour] = kPlain.of_format[kInt4];
    wrong.of_format[kTwoOfFour].tilings[0].multiply = [](const Block*, const Spans&, const Tile&,
                                                         float* totals) { std::fill_n(totals, kRows, 0.0f); };
    try {
        require_agreement(wrong);
    } catch (const std::runtime_error& error) {
        return expect(std::strstr(error.what(), "2:4"), error.what());
    }
    expect(false, "a wrong path passed");
}

}  // namespace

// With any argument, it also damages packed matrices.
int main(int arguments, char**) {
    for (uint32_t index = 0; index < kFormats; ++index) {
        const auto format = Format(index);
        for (size_t tokens = 0; tokens <= 2 * kMostTokens + 2; tokens += tokens < 18 ? 1 : 14)
            check_exact(any_matrix(format, between(1, 70), between(1, 500)), tokens, -127);
        for (const int extreme : {-1, 1}) {
            if (!is_windowed(format)) check_exact(grouped(format, 16, 2, 256, extreme), 16, 127);
        }
        check_exact(any_matrix(format, 100, 600), 35, -127);
        for (const size_t span : {32, 64, 128}) {
            if (!is_windowed(format)) check_exact(grouped(format, 35, 5, span), 20, -127);
        }
        for (const size_t tokens : {7, 21, 55})
            check_paths_agree_on_floats(any_matrix(format, 40, 700), tokens);
        if (arguments > 1) check_damage(any_matrix(format, 21, 130).packed);
    }
    for (const int weight : {-128, -65, -64, 64, 65, 127})
        check_exact(windowed(16, 512, weight, weight, 0), 2, 127);
    check_many_cores_have_work();
    check_a_wrong_path_is_named();
    for (const IsaKernels* path : paths()) {
        require_agreement(*path);
        std::printf("%s\n", path->name);
    }
}
