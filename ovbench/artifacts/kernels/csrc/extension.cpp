// The OpenVINO operations, and the C functions that ovbench's Python calls.
#include <sys/mman.h>

#include <cerrno>
#include <cstring>
#include <openvino/core/extension.hpp>
#include <openvino/core/op_extension.hpp>
#include <openvino/core/parallel.hpp>
#include <openvino/op/constant.hpp>
#include <openvino/op/op.hpp>

#include "product.hpp"

namespace ovbench {
namespace {

// In a virtual machine, walking the tables of small pages costs up to a quarter of a token. This is only
// advice, so it may cover the matrix's neighbours, and the weights stay the file's own pages.
void ask_for_huge_pages(const uint8_t* packed, size_t size) {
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
const PackedIndex* checked(const ov::Node& node, size_t input, std::shared_ptr<const PackedIndex>& known) {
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

Threads all_threads() {
    return {size_t(parallel_get_max_threads()),
            [](const std::function<void()>& work) { ov::parallel_nt(0, [&](int, int) { work(); }); }};
}

// Inputs: x [..., inputs], then packed matrices (u8). Outputs: one [..., rows] for each matrix, of x's type.
// When `gated`, the matrices are a SwiGLU network's gate, up and down, and the last one's output is the only
// one.
class SparseLinear : public ov::op::Op {
public:
    OPENVINO_OP("SparseLinear", "ovbench");

    bool visit_attributes(ov::AttributeVisitor& visitor) override {
        visitor.on_attribute("rows", rows_);
        visitor.on_attribute("gated", gated_);
        return true;
    }

    void validate_and_infer_types() override {
        ov::PartialShape shape = get_input_partial_shape(0);
        const ov::element::Type type = get_input_element_type(0);
        NODE_VALIDATION_CHECK(this, !rows_.empty() && get_input_size() == rows_.size() + 1,
                              "needs a packed matrix for each entry of `rows`");
        NODE_VALIDATION_CHECK(
            this, type == ov::element::f32 || type == ov::element::bf16 || type == ov::element::f16,
            "takes f32, bf16 or f16");
        NODE_VALIDATION_CHECK(this, shape.rank().is_static() && shape.size() > 0,
                              "needs an input of known rank");
        NODE_VALIDATION_CHECK(
            this, !gated_ || (type == ov::element::f32 && rows_.size() == 3 && rows_[0] == rows_[1]),
            "is gated, which takes f32 and three matrices that fit together");
        const ov::Dimension inputs = shape[shape.size() - 1];
        indexes_.resize(rows_.size());
        for (size_t index = 0; index < rows_.size(); ++index) {
            if (const PackedIndex* packed_index = checked(*this, index + 1, indexes_[index])) {
                NODE_VALIDATION_CHECK(
                    this,
                    packed_index->header.rows == rows_[index] &&
                        (is_down(index) ? rows_[0] : inputs).compatible(packed_index->header.inputs),
                    "has a packed matrix of another shape than its graph");
            }
            shape[shape.size() - 1] = rows_[index];
            set_output_type(gated_ ? 0 : index, type, shape);
        }
    }

    std::shared_ptr<ov::Node> clone_with_new_inputs(const ov::OutputVector& inputs) const override {
        auto clone = std::make_shared<SparseLinear>();
        clone->rows_ = rows_;
        clone->gated_ = gated_;
        clone->indexes_ = indexes_;
        clone->set_arguments(inputs);
        clone->constructor_validate_and_infer_types();
        return clone;
    }

    bool has_evaluate() const override { return true; }

    bool evaluate(ov::TensorVector& outputs, const ov::TensorVector& inputs) const override {
        static const IsaKernels& path = chosen_path();
        const ov::Tensor& x = inputs[0];
        const bool is_f16 = x.get_element_type() == ov::element::f16;
        ov::Shape shape = x.get_shape();
        const size_t width = shape.back();
        std::vector<std::vector<float>> staged(is_f16 ? rows_.size() : 0);
        std::vector<Projection> projections;
        for (size_t index = 0; index < rows_.size(); ++index) {
            const PackedIndex* packed_index = indexes_[index].get();
            const ov::Tensor& packed = inputs[index + 1];
            OPENVINO_ASSERT(packed_index && packed_index->layout.size == packed.get_byte_size() &&
                                packed_index->header.inputs == (is_down(index) ? rows_[0] : width),
                            get_friendly_name(), " needs constant packed matrices that fit its input");
            projections.push_back({packed_index, static_cast<const uint8_t*>(packed.data()), nullptr});
            if (gated_ && !is_down(index)) continue;
            ov::Tensor& y = outputs[gated_ ? 0 : index];
            shape.back() = packed_index->header.rows;
            if (y.get_shape() != shape) y.set_shape(shape);
            if (is_f16) staged[index].resize(y.get_size());
            projections.back().y = is_f16 ? staged[index].data() : y.data();
        }
        const size_t tokens = x.get_size() / width;
        const Threads pool = all_threads();
        if (gated_) {
            feed_forward(path, x.data<const float>(), tokens, projections[0], projections[1], projections[2],
                         pool);
            return true;
        }
        if (!is_f16) {
            const FloatType type =
                x.get_element_type() == ov::element::f32 ? FloatType::kF32 : FloatType::kBf16;
            project(path, {x.data(), tokens, type}, std::move(projections), pool);
            return true;
        }
        const auto* halves = static_cast<const ov::float16*>(x.data());
        const std::vector<float> widened(halves, halves + x.get_size());
        project(path, {widened.data(), tokens, FloatType::kF32}, std::move(projections), pool);
        for (size_t index = 0; index < staged.size(); ++index)
            std::copy(staged[index].begin(), staged[index].end(),
                      static_cast<ov::float16*>(outputs[index].data()));
        return true;
    }

private:
    bool is_down(size_t index) const { return gated_ && index == 2; }

    std::vector<int64_t> rows_;
    bool gated_ = false;
    std::vector<std::shared_ptr<const PackedIndex>> indexes_;
};

// Inputs: tokens, and the packed matrix of a head that is tied to the embedding. Output: their rows.
class PackedRows : public ov::op::Op {
public:
    OPENVINO_OP("PackedRows", "ovbench");

    bool visit_attributes(ov::AttributeVisitor& visitor) override {
        visitor.on_attribute("width", width_);
        return true;
    }

    void validate_and_infer_types() override {
        NODE_VALIDATION_CHECK(this, get_input_size() == 2 && get_input_partial_shape(0).rank().is_static(),
                              "needs tokens of known rank, and a packed matrix");
        if (checked(*this, 1, index_)) {
            NODE_VALIDATION_CHECK(this, has_plain_rows(index_->header) && index_->header.inputs == width_,
                                  "has a packed matrix of another shape than its graph");
        }
        ov::PartialShape shape = get_input_partial_shape(0);
        shape.push_back(width_);
        set_output_type(0, ov::element::f32, shape);
    }

    std::shared_ptr<ov::Node> clone_with_new_inputs(const ov::OutputVector& inputs) const override {
        auto clone = std::make_shared<PackedRows>();
        clone->width_ = width_;
        clone->index_ = index_;
        clone->set_arguments(inputs);
        clone->constructor_validate_and_infer_types();
        return clone;
    }

    bool has_evaluate() const override { return true; }

    bool evaluate(ov::TensorVector& outputs, const ov::TensorVector& inputs) const override {
        OPENVINO_ASSERT(index_ && index_->layout.size == inputs[1].get_byte_size(), get_friendly_name(),
                        " needs a constant packed matrix");
        ov::Shape shape = inputs[0].get_shape();
        shape.push_back(width_);
        if (outputs[0].get_shape() != shape) outputs[0].set_shape(shape);
        const bool is_narrow = inputs[0].get_element_type() == ov::element::i32;
        float* weights = outputs[0].data<float>();
        for (size_t at = 0; at < inputs[0].get_size(); ++at, weights += width_) {
            const uint64_t row =
                is_narrow ? inputs[0].data<const int32_t>()[at] : inputs[0].data<const int64_t>()[at];
            if (row < index_->header.rows) {
                unpack_row(index_->header, static_cast<const uint8_t*>(inputs[1].data()), row, weights);
            } else {  // As OpenVINO's Gather does.
                std::fill_n(weights, width_, 0.0f);
            }
        }
        return true;
    }

private:
    int64_t width_ = 0;
    std::shared_ptr<const PackedIndex> index_;
};

// GroupedMatMul on packed matrices. Inputs: x [tokens, inputs] sorted by expert, the experts' matrices one
// after the other, each from the start of a line, and where each expert's tokens end.
class PackedExperts : public ov::op::Op {
public:
    OPENVINO_OP("PackedExperts", "ovbench");

    bool visit_attributes(ov::AttributeVisitor& visitor) override {
        visitor.on_attribute("rows", rows_);
        visitor.on_attribute("sizes", sizes_);
        return true;
    }

    void validate_and_infer_types() override {
        NODE_VALIDATION_CHECK(this, get_input_size() == 3 && get_input_partial_shape(0).rank() == 2,
                              "needs rows of tokens, packed matrices, and the experts' ends");
        const auto* constant = ov::as_type<ov::op::v0::Constant>(get_input_node_ptr(1));
        if (constant && (!experts_ || bytes_ != constant->get_byte_size())) index(*constant);
        set_output_type(0, get_input_element_type(0), {get_input_partial_shape(0)[0], rows_});
    }

    std::shared_ptr<ov::Node> clone_with_new_inputs(const ov::OutputVector& inputs) const override {
        auto clone = std::make_shared<PackedExperts>();
        clone->rows_ = rows_, clone->sizes_ = sizes_, clone->bytes_ = bytes_, clone->experts_ = experts_;
        clone->set_arguments(inputs);
        clone->constructor_validate_and_infer_types();
        return clone;
    }

    bool has_evaluate() const override { return true; }

    bool evaluate(ov::TensorVector& outputs, const ov::TensorVector& inputs) const override {
        const ov::Tensor& x = inputs[0];
        const size_t tokens = x.get_shape()[0];
        OPENVINO_ASSERT(
            experts_ && bytes_ == inputs[1].get_byte_size() && inputs[2].get_size() == sizes_.size(),
            get_friendly_name(), " needs constant packed matrices, and an end for each");
        if (outputs[0].get_shape() != ov::Shape{tokens, size_t(rows_)})
            outputs[0].set_shape({tokens, size_t(rows_)});
        if (x.get_element_type() != ov::element::f16) {
            const bool is_wide = x.get_element_type() == ov::element::f32;
            multiply(x.data(), outputs[0].data(), is_wide ? FloatType::kF32 : FloatType::kBf16, inputs);
            return true;
        }
        const auto* halves = static_cast<const ov::float16*>(x.data());
        const std::vector<float> widened(halves, halves + x.get_size());
        std::vector<float> staged(outputs[0].get_size());
        multiply(widened.data(), staged.data(), FloatType::kF32, inputs);
        std::copy(staged.begin(), staged.end(), static_cast<ov::float16*>(outputs[0].data()));
        return true;
    }

private:
    struct Expert {
        size_t start;
        PackedIndex packed_index;
    };

    void index(const ov::op::v0::Constant& constant) {
        const auto* packed = static_cast<const uint8_t*>(constant.get_data_ptr());
        ask_for_huge_pages(packed, bytes_ = constant.get_byte_size());
        std::vector<Expert> experts;
        size_t start = 0;
        for (const int64_t size : sizes_) {
            NODE_VALIDATION_CHECK(this, size > 0 && start <= bytes_ && size_t(size) <= bytes_ - start,
                                  "has fewer packed bytes than its experts take");
            experts.push_back({start, PackedIndex(packed + start, size)});
            NODE_VALIDATION_CHECK(this, experts.back().packed_index.header.rows == rows_,
                                  "has a packed matrix of another shape than its graph");
            start += ceil_div(size, kLine) * kLine;
        }
        experts_ = std::make_shared<const std::vector<Expert>>(std::move(experts));
    }

    void multiply(const void* x, void* y, FloatType type, const ov::TensorVector& inputs) const {
        static const IsaKernels& path = chosen_path();
        const size_t tokens = inputs[0].get_shape()[0], width = inputs[0].get_shape()[1];
        const size_t bytes = type == FloatType::kF32 ? 4 : 2;
        const int32_t* ends = inputs[2].data<const int32_t>();
        const Threads pool = all_threads();
        size_t first = 0;
        for (const Expert& expert : *experts_) {
            const size_t end = *ends++;
            OPENVINO_ASSERT(first <= end && end <= tokens && expert.packed_index.header.inputs == width,
                            get_friendly_name(), " was given tokens that do not fit its experts");
            if (end == first) continue;
            project(path, {static_cast<const uint8_t*>(x) + first * width * bytes, end - first, type},
                    {{&expert.packed_index, static_cast<const uint8_t*>(inputs[1].data()) + expert.start,
                      static_cast<uint8_t*>(y) + first * rows_ * bytes}},
                    pool);
            first = end;
        }
    }

    int64_t rows_ = 0;
    std::vector<int64_t> sizes_;
    size_t bytes_ = 0;
    std::shared_ptr<const std::vector<Expert>> experts_;
};

}  // namespace
}  // namespace ovbench

OPENVINO_CREATE_EXTENSIONS(
    std::vector<ov::Extension::Ptr>({std::make_shared<ov::OpExtension<ovbench::SparseLinear>>(),
                                     std::make_shared<ov::OpExtension<ovbench::PackedExperts>>(),
                                     std::make_shared<ov::OpExtension<ovbench::PackedRows>>()}));

using Receiver = void (*)(const uint8_t*, size_t);

// These two hand the packed bytes to `receive`. Without memory for them, they do not call it.
OPENVINO_EXTENSION_C_API void ovbench_pack_windowed(const int8_t* weights, size_t rows, size_t inputs,
                                                    const float* scales, const float* biases,
                                                    const float* multipliers, Receiver receive) try {
    const auto packed = ovbench::pack_windowed({weights, rows, inputs, scales, biases, multipliers});
    receive(packed.data(), packed.size());
} catch (const std::bad_alloc&) {
}

OPENVINO_EXTENSION_C_API void ovbench_pack_grouped(const uint8_t* codes, size_t rows, size_t inputs,
                                                   size_t groups, size_t bits, size_t skips_zeros,
                                                   const uint8_t* zero_points, const float* scales,
                                                   const float* biases, const float* multipliers,
                                                   Receiver receive) try {
    const auto packed = ovbench::pack_grouped(
        {codes, rows, inputs, groups, bits, zero_points, scales, biases, multipliers}, skips_zeros);
    receive(packed.data(), packed.size());
} catch (const std::bad_alloc&) {
}

OPENVINO_EXTENSION_C_API const char* ovbench_format_of(const ovbench::Header* packed) {
    return ovbench::kFormatNames[packed->format];
}

// The path's name, or with a leading '!' why there is none.
OPENVINO_EXTENSION_C_API const char* ovbench_sparse_path() try {
    return ovbench::chosen_path().name;
} catch (const std::runtime_error& error) {
    static const std::string problem = std::string("!") + error.what();
    return problem.c_str();
}
