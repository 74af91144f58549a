// Holds every path of this CPU against a plain dense product, without OpenVINO, so that it also runs
// under sanitizers and emulators. Prints the paths that it checked.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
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

const Threads kTwoThreads{2, [](const std::function<void()>& work) {
                              std::thread other(work);
                              work();
                              other.join();
                          }};

std::vector<float> run(const IsaKernels& path, const std::vector<uint8_t>& packed,
                       const std::vector<float>& x, size_t tokens) {
    const PackedIndex packed_index(packed.data(), packed.size());
    std::vector<float> y(tokens * packed_index.header.rows, NAN);
    project(path, x.data(), tokens, {{&packed_index, packed.data(), y.data()}}, kTwoThreads);
    return y;
}

std::vector<uint8_t> pack_plainly(const std::vector<int8_t>& weights, size_t rows, size_t inputs) {
    const std::vector<float> ones(std::max(rows, inputs), 1), zeros(rows);
    return pack({weights.data(), rows, inputs, ones.data(), zeros.data(), ones.data()});
}

// Each group holds a 127, so its scale is 1, and sums below 2^24 are exact in floats.
void check_exact(size_t rows, size_t inputs, size_t tokens, int low, int high, int most_zeros,
                 int lowest_input) {
    std::vector<int8_t> weights(rows * inputs);
    for (size_t row = 0; row < rows; ++row) {
        const int zeros = between(0, most_zeros);
        for (size_t input = 0; input < inputs; ++input) {
            weights[row * inputs + input] = between(0, 99) < zeros ? 0 : between(low, high);
        }
    }
    std::vector<float> x(tokens * inputs), expected(tokens * rows);
    for (size_t at = 0; at < x.size(); ++at) {
        x[at] = (at % inputs % kGroup ? between(lowest_input, 127) : 127) * (at / inputs % 2 ? -1 : 1);
    }
    for (size_t at = 0; at < expected.size(); ++at) {
        int sum = 0;
        for (size_t input = 0; input < inputs; ++input) {
            sum += weights[at % rows * inputs + input] * int(x[at / rows * inputs + input]);
        }
        expected[at] = sum;
    }
    const auto packed = pack_plainly(weights, rows, inputs);
    for (const IsaKernels* path : usable_paths())
        expect(run(*path, packed, x, tokens) == expected, path->name);
}

void check_paths_agree_on_floats() {
    const size_t rows = 40, inputs = 700, tokens = 7;
    std::vector<int8_t> weights(rows * inputs);
    for (auto& weight : weights) weight = between(0, 2) ? 0 : between(-63, 64);
    std::vector<float> x(tokens * inputs);
    for (size_t at = inputs; at < x.size(); ++at) x[at] = between(-9999, 9999) / 777.0f;
    x.back() = NAN;
    const auto packed = pack_plainly(weights, rows, inputs);
    const auto plain = run(kPlain, packed, x, tokens);
    for (const IsaKernels* path : usable_paths()) {
        const auto y = run(*path, packed, x, tokens);
        expect(std::equal(y.begin(), y.end() - rows, plain.begin()), "the paths differ");
        expect(y.front() == 0 && std::isnan(y.back()), "zeros or NaN got lost");
    }
}

// A changed byte must be refused. With the checksum mended too, it may run, but only within bounds.
void check_damage() {
    const size_t rows = 37, inputs = 300;
    std::vector<int8_t> weights(rows * inputs);
    for (auto& weight : weights) weight = between(0, 19) ? 0 : between(-64, 64);
    const auto intact = pack_plainly(weights, rows, inputs);
    const auto loads = [](const std::vector<uint8_t>& packed) {
        try {
            const std::vector<float> x(4 * PackedIndex(packed.data(), packed.size()).header.inputs, 1);
            run(*usable_paths()[0], packed, x, 4);
            return true;
        } catch (const std::runtime_error&) {
            return false;
        }
    };
    expect(loads(intact), "intact data was refused");
    for (size_t at = 0; at < intact.size(); ++at) {
        expect(!loads({intact.begin(), intact.begin() + at}), "truncated data was taken");
        auto damaged = intact;
        damaged[at] ^= between(1, 255);
        expect(!loads(damaged), "damaged data was taken");
        const uint64_t mended = checksum(damaged.data(), damaged.size());
        std::memcpy(damaged.data(), &mended, sizeof mended);
        loads(damaged);
    }
}

}  // namespace

int main() {
    for (int trial = 0; trial < 120; ++trial) {
        const int largest = trial % 2 ? 64 : 128;
        check_exact(between(1, 70), between(1, 800), between(0, 20), -largest, std::min(largest, 127),
                    between(0, 300), -127);
    }
    for (const int weight : {-128, -65, -64, 64, 65, 127}) check_exact(16, 512, 2, weight, weight, 0, 127);
    check_exact(300, 1000, 40, -63, 64, 150, -127);
    check_paths_agree_on_floats();
    check_damage();
    for (const IsaKernels* path : usable_paths()) std::printf("%s\n", path->name);
}
