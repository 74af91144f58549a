// What the OpenVINO operations share: checked matrices, tensors as f32, and the threads.
#pragma once

#include <sys/mman.h>

#include <cerrno>
#include <cstring>
#include <openvino/core/parallel.hpp>
#include <openvino/op/constant.hpp>

#include "stages.hpp"

namespace ovbench {

// In a virtual machine, walking the tables of small pages costs up to a quarter of a token. This is only
// advice, so it may cover the matrix's neighbours, and the weights stay the file's own pages.
inline void ask_for_huge_pages(const uint8_t* packed, size_t size) {
    constexpr size_t kHugePage = 2 << 20;
    constexpr int kCollapse = 25;  // MADV_COLLAPSE, from Linux 6.1.
    const uintptr_t start = reinterpret_cast<uintptr_t>(packed), first = start / kHugePage * kHugePage;
    const size_t length = ceil_div(start + size - first, kHugePage) * kHugePage;
    madvise(reinterpret_cast<void*>(first), length, MADV_HUGEPAGE);
    for (int tries = 0; tries < 3; ++tries) {
        if (madvise(reinterpret_cast<void*>(first), length, kCollapse) == 0 || errno != EAGAIN) break;
    }
}

// The CPU plugin clones an operation for every shape inference, so each matrix is checked only once.
inline const PackedIndex* checked(const ov::Node& node, size_t input,
                                  std::shared_ptr<const PackedIndex>& known) {
    if (const auto* constant = ov::as_type<ov::op::v0::Constant>(node.get_input_node_ptr(input))) {
        const auto* packed = static_cast<const uint8_t*>(constant->get_data_ptr());
        const size_t size = constant->get_byte_size();
        if (!known || size != known->layout.size || std::memcmp(packed, &known->header, sizeof(Header))) {
            ask_for_huge_pages(packed, size);
            known = std::make_shared<const PackedIndex>(packed, size);
        }
    }
    return known.get();
}

inline bool is_float(const ov::element::Type& type) {
    return type == ov::element::f32 || type == ov::element::bf16 || type == ov::element::f16;
}

// The memory of one call. Each thread keeps it for the next, as fresh memory costs a page fault every 4 KB.
struct Memory {
    Workspace workspace;
    std::vector<PackedMatrix> matrices;
    std::vector<Stage> stages;
    std::vector<float*> results;
    std::vector<std::vector<float>> copies;
    std::vector<std::pair<const float*, ov::Tensor*>> narrow_outputs;
};

class Call : public Memory {
public:
    // It is moved out, as a thread that waits for others may meanwhile run another request's call.
    Call() : Memory(std::move(kept())) {
        matrices.clear(), stages.clear(), results.clear(), narrow_outputs.clear();
    }
    ~Call() { kept() = std::move(*this); }

    const float* input(const ov::Tensor& tensor) {
        if (tensor.get_element_type() == ov::element::f32) return static_cast<const float*>(tensor.data());
        float* wide = copy_for(tensor);
        as_halves(tensor, [&](const auto* halves) { std::copy_n(halves, tensor.get_size(), wide); });
        return wide;
    }

    // It gets the shape of `like`, with `width` at its end.
    float* output(ov::Tensor& tensor, const ov::Shape& like, size_t width) {
        const ov::Shape& now = tensor.get_shape();
        if (now.size() != like.size() || now.back() != width ||
            !std::equal(like.begin(), like.end() - 1, now.begin())) {
            ov::Shape shape = like;
            shape.back() = width;
            tensor.set_shape(shape);
        }
        if (tensor.get_element_type() == ov::element::f32) return static_cast<float*>(tensor.data());
        float* wide = copy_for(tensor);
        narrow_outputs.emplace_back(wide, &tensor);
        return wide;
    }

    // `work` gets the path and the threads, and fills the outputs.
    template <class Task>
    void run(const Task& work) {
        static const IsaKernels& path = chosen_path();
        const size_t count = parallel_get_max_threads();
        Team team;
        ov::parallel_nt(
            count, [&](int, int) { team.join(count, [&](const Threads& threads) { work(path, threads); }); });
        finish();
    }

    void finish() {
        for (const auto& output : narrow_outputs)
            as_halves(*output.second,
                      [&](auto* halves) { std::copy_n(output.first, output.second->get_size(), halves); });
    }

private:
    static Memory& kept() {
        thread_local Memory memory;
        return memory;
    }

    template <class Use>
    static void as_halves(const ov::Tensor& tensor, const Use& use) {
        void* data = const_cast<void*>(tensor.data());
        tensor.get_element_type() == ov::element::f16 ? use(static_cast<ov::float16*>(data))
                                                      : use(static_cast<ov::bfloat16*>(data));
    }

    float* copy_for(const ov::Tensor& tensor) {
        if (used_ == copies.size()) copies.emplace_back();
        copies[used_].resize(tensor.get_size());
        return copies[used_++].data();
    }

    size_t used_ = 0;
};

}  // namespace ovbench
