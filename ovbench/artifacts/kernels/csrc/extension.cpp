// The OpenVINO operations, and the C functions that ovbench's Python calls.
#include <openvino/core/extension.hpp>
#include <openvino/core/op_extension.hpp>
#include <openvino/op/op.hpp>

#include "evaluation.hpp"

namespace ovbench {
namespace {

// Inputs: packed matrices. Its output is a byte that means nothing. OpenVINO makes a node of each input of an
// operation on every call, which for a block's seven matrices was a tenth of a small model's token.
class PackedMatrices : public ov::op::Op {
public:
    OPENVINO_OP("PackedMatrices", "ovbench");

    bool visit_attributes(ov::AttributeVisitor&) override { return true; }
    void validate_and_infer_types() override { set_output_type(0, ov::element::u8, ov::Shape{1}); }
    bool can_constant_fold(const ov::OutputVector&) const override { return false; }
    bool has_evaluate() const override { return true; }
    bool evaluate(ov::TensorVector&, const ov::TensorVector&) const override { return true; }

    std::shared_ptr<ov::Node> clone_with_new_inputs(const ov::OutputVector& inputs) const override {
        auto clone = std::make_shared<PackedMatrices>();
        clone->set_arguments(inputs);
        clone->constructor_validate_and_infer_types();
        return clone;
    }
};

// The stages of stages.hpp. Inputs: x [..., inputs], PackedMatrices, the residual if a stage adds, the norms'
// gammas end to end, and if it rotates, cos and then sin. Outputs, of x's type: the stream if a stage adds,
// and the results of a last stage that does not.
class PackedStages : public ov::op::Op {
public:
    OPENVINO_OP("PackedStages", "ovbench");

    bool visit_attributes(ov::AttributeVisitor& visitor) override {
        Plan plan = *plan_;
        visitor.on_attribute("rows", plan.rows);
        visitor.on_attribute("matrices", plan.matrices);
        visitor.on_attribute("gated", plan.gated);
        visitor.on_attribute("epsilons", plan.epsilons);
        visitor.on_attribute("adding", plan.adding);
        visitor.on_attribute("rotated", plan.rotated);
        if (held_ && held_->size() != plan.rows.size()) held_.reset();
        plan_ = std::make_shared<const Plan>(std::move(plan));
        return true;
    }

    void validate_and_infer_types() override {
        const Plan& plan = *plan_;
        const size_t count = plan.matrices.size();
        ov::PartialShape shape = get_input_partial_shape(0);
        const ov::element::Type type = get_input_element_type(0);
        NODE_VALIDATION_CHECK(this, plan.is_sound() && get_input_size() == plan.inputs(matrix_inputs()),
                              "needs a packed matrix for each entry of `rows`, and stages that fit together");
        NODE_VALIDATION_CHECK(this, is_float(type), "takes f32, bf16 or f16");
        NODE_VALIDATION_CHECK(this, shape.rank().is_static() && shape.size() > 0,
                              "needs an input of known rank");
        hold_matrices();
        ov::Dimension width = shape[shape.size() - 1];
        auto next_output = [&, output = 0](int64_t rows) mutable {
            shape[shape.size() - 1] = rows;
            set_output_type(output++, type, shape);
        };
        for (size_t stage = 0, matrix = 0; stage < count; ++stage) {
            const bool adds = int64_t(stage) < plan.adding;
            for (int64_t own = 0; own < plan.matrices[stage]; ++own, ++matrix) {
                const bool is_down = plan.gated[stage] && own == 2;
                if (const PackedIndex* index = held_ ? (*held_)[matrix].index.get() : nullptr) {
                    NODE_VALIDATION_CHECK(
                        this,
                        index->header.rows == plan.rows[matrix] &&
                            (is_down ? plan.rows[matrix - 1] : width).compatible(index->header.inputs),
                        "has a packed matrix of another shape than its graph");
                }
                if ((is_down || !plan.gated[stage]) && (!adds || !stage)) next_output(plan.rows[matrix]);
            }
            width = plan.rows[matrix - 1];
        }
    }

    std::shared_ptr<ov::Node> clone_with_new_inputs(const ov::OutputVector& inputs) const override {
        return clone_as<PackedStages>(inputs);
    }

    bool has_evaluate() const override { return true; }

    bool evaluate(ov::TensorVector& outputs, const ov::TensorVector& inputs) const override {
        const Plan& plan = *plan_;
        const ov::Shape& shape = inputs[0].get_shape();
        size_t width = shape.back(), next = 1 + matrix_inputs();
        Call call;
        const auto require = [&](bool holds) {
            OPENVINO_ASSERT(holds, get_friendly_name(),
                            " needs constant packed matrices that fit its inputs");
        };
        const auto next_input = [&](size_t size) {
            require(inputs[next].get_size() == size && is_float(inputs[next].get_element_type()));
            return call.input(inputs[next++]);
        };
        require(held_ != nullptr);
        for (const Held& held : *held_)
            call.matrices.push_back({held.index.get(), held.constant->get_data_ptr<uint8_t>()});
        Run run{nullptr, plan.matrices.size(), inputs[0].get_size() / width, call.input(inputs[0])};
        if (plan.adding) {
            const size_t rows = plan.rows[plan.matrices[0] - 1];
            run.residual = next_input(run.tokens * rows);
            run.stream = call.output(outputs[0], shape, rows);
        }
        const PackedMatrix* matrices = call.matrices.data();
        size_t gammas = plan.has_norms() ? inputs[next].get_size() : 0;
        const float* gamma = gammas ? next_input(gammas) : nullptr;
        for (size_t stage = 0; stage < run.count; matrices += plan.matrices[stage++]) {
            const size_t count = plan.matrices[stage];
            const bool is_gated = plan.gated[stage], adds = int64_t(stage) < plan.adding;
            for (size_t own = 0; own < count - is_gated; ++own)
                require(matrices[own].index->header.inputs == width);
            const float epsilon = plan.epsilons[stage];
            call.stages.push_back({matrices, count, is_gated, adds, epsilon < 0 ? nullptr : gamma, epsilon});
            if (!(epsilon < 0)) require(gammas >= width), gammas -= width, gamma += width;
            width = matrices[count - 1].index->header.rows;
            for (size_t own = 2 * is_gated; own < count && !adds; ++own) {
                ov::Tensor& output = outputs[bool(plan.adding) + call.results.size()];
                call.results.push_back(call.output(output, shape, matrices[own].index->header.rows));
            }
        }
        if (plan.rotated && run.tokens) {
            const size_t size = inputs[next].get_size() / 2, head_size = inputs[next].get_shape().back();
            const Stage& last = call.stages.back();
            for (size_t own = 0; own < last.count; ++own)
                require(size >= head_size && size &&
                        !(plan.rotated >> own & 1 && last.matrices[own].index->header.rows % head_size));
            const float* cos = next_input(2 * size);
            run.rotation = {cos, cos + size, size / head_size, head_size, uint64_t(plan.rotated)};
        }
        run.stages = call.stages.data(), run.results = call.results.data();
        call.run([&](const IsaKernels& path, const Threads& threads) {
            run_stages(path, run, call.workspace, threads);
        });
        return true;
    }

protected:
    struct Plan {
        std::vector<int64_t> rows;             // Of each matrix.
        std::vector<int64_t> matrices, gated;  // These and the next are of each stage.
        std::vector<float> epsilons;           // Negative where it has no norm.
        int64_t adding = 0;                    // So many stages add.
        int64_t rotated = 0;

        bool has_norms() const {
            return std::any_of(epsilons.begin(), epsilons.end(),
                               [](float epsilon) { return !(epsilon < 0); });
        }

        size_t inputs(size_t of_matrices) const {
            return 1 + of_matrices + bool(adding) + has_norms() + bool(rotated);
        }

        bool is_sound() const {
            const int64_t count = matrices.size();
            if (!count || gated.size() != matrices.size() || epsilons.size() != matrices.size()) return false;
            if (adding < count - 1 || adding > count || (rotated && (adding == count || gated.back())))
                return false;
            int64_t end = 0;
            for (int64_t stage = 0; stage < count; end += matrices[stage++]) {
                const int64_t own = matrices[stage];
                if (own < 1 || own > std::min<int64_t>(63, rows.size() - end)) return false;
                if (gated[stage] ? own != 3 || rows[end] != rows[end + 1] : stage < adding && own != 1)
                    return false;
                if (stage < adding && rows[end + own - 1] != rows[matrices[0] - 1]) return false;
            }
            return end == int64_t(rows.size());
        }
    };

    struct Held {
        std::shared_ptr<const ov::op::v0::Constant> constant;
        std::shared_ptr<const PackedIndex> index;
    };

    virtual size_t matrix_inputs() const { return 1; }
    virtual const ov::Node* matrix_holder() const {
        return ov::as_type<PackedMatrices>(get_input_node_ptr(1));
    }

    // A clone for inferring shapes has no holder, and keeps what it was given.
    void hold_matrices() {
        const ov::Node* holder = matrix_holder();
        if (!holder) return;
        const size_t count = plan_->rows.size(), first = holder == this;
        NODE_VALIDATION_CHECK(this, holder->get_input_size() == first + count,
                              "needs a matrix for each of `rows`");
        std::vector<Held> held(count);
        for (size_t matrix = 0; matrix < count; ++matrix) {
            auto& [constant, index] = held[matrix];
            constant =
                ov::as_type_ptr<ov::op::v0::Constant>(holder->get_input_node_shared_ptr(first + matrix));
            if (!constant) return;
            index = held_ && held_->size() == count ? (*held_)[matrix].index : nullptr;
            checked(*holder, first + matrix, index);
        }
        held_ = std::make_shared<const std::vector<Held>>(std::move(held));
    }

    template <class Operation>
    std::shared_ptr<ov::Node> clone_as(const ov::OutputVector& inputs) const {
        auto clone = std::make_shared<Operation>();
        PackedStages& own = *clone;
        own.plan_ = plan_, own.held_ = held_;
        clone->set_arguments(inputs);
        clone->constructor_validate_and_infer_types();
        return clone;
    }

    static inline const auto kNoPlan = std::make_shared<const Plan>();
    std::shared_ptr<const Plan> plan_ = kNoPlan;
    std::shared_ptr<const std::vector<Held>> held_;
};

// One stage without a norm or a residual, as a packed folder stores it. Inputs: x and the packed matrices.
class SparseLinear : public PackedStages {
public:
    OPENVINO_OP("SparseLinear", "ovbench", PackedStages);

    bool visit_attributes(ov::AttributeVisitor& visitor) override {
        std::vector<int64_t> rows = plan_->rows;
        bool gated = !plan_->gated.empty() && plan_->gated[0];
        visitor.on_attribute("rows", rows);
        visitor.on_attribute("gated", gated);
        plan_ = std::make_shared<const Plan>(Plan{rows, {int64_t(rows.size())}, {gated}, {-1}});
        return true;
    }

    std::shared_ptr<ov::Node> clone_with_new_inputs(const ov::OutputVector& inputs) const override {
        return clone_as<SparseLinear>(inputs);
    }

private:
    size_t matrix_inputs() const override { return plan_->rows.size(); }
    const ov::Node* matrix_holder() const override { return this; }
};

// Inputs: tokens, and the packed matrix of a head that is tied to the embedding. Output: their rows.
// Those are f32, or have the type of a third input, which OpenVINO converts with the rest of the graph.
class PackedRows : public ov::op::Op {
public:
    OPENVINO_OP("PackedRows", "ovbench");

    bool visit_attributes(ov::AttributeVisitor& visitor) override {
        visitor.on_attribute("width", width_);
        return true;
    }

    void validate_and_infer_types() override {
        NODE_VALIDATION_CHECK(this, get_input_size() >= 2 && get_input_partial_shape(0).rank().is_static(),
                              "needs tokens of known rank, and a packed matrix");
        if (checked(*this, 1, index_)) {
            NODE_VALIDATION_CHECK(this, has_plain_rows(index_->header) && index_->header.inputs == width_,
                                  "has a packed matrix of another shape than its graph");
        }
        ov::PartialShape shape = get_input_partial_shape(0);
        shape.push_back(width_);
        set_output_type(0, get_input_size() > 2 ? get_input_element_type(2) : ov::element::f32, shape);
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
        Call call;
        const bool is_narrow = inputs[0].get_element_type() == ov::element::i32;
        float* weights = call.output(outputs[0], shape, width_);
        for (size_t at = 0; at < inputs[0].get_size(); ++at, weights += width_) {
            const uint64_t row =
                is_narrow ? inputs[0].data<const int32_t>()[at] : inputs[0].data<const int64_t>()[at];
            if (row < index_->header.rows) {
                unpack_row(index_->header, static_cast<const uint8_t*>(inputs[1].data()), row, weights);
            } else {  // As OpenVINO's Gather does.
                std::fill_n(weights, width_, 0.0f);
            }
        }
        call.finish();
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
        Call call;
        const float* given = call.input(x);
        float* y = call.output(outputs[0], x.get_shape(), rows_);
        const auto* packed = static_cast<const uint8_t*>(inputs[1].data());
        const int32_t* ends = inputs[2].data<const int32_t>();
        std::vector<Product>& products = call.workspace.products;
        products.clear();
        size_t first = 0;
        for (const Expert& expert : *experts_) {
            const size_t end = *ends++, width = x.get_shape()[1];
            OPENVINO_ASSERT(first <= end && end <= tokens && expert.packed_index.header.inputs == width,
                            get_friendly_name(), " was given tokens that do not fit its experts");
            if (end > first)
                products.push_back({{&expert.packed_index, packed + expert.start},
                                    given + first * width,
                                    end - first,
                                    y + first * rows_});
            first = end;
        }
        call.run([&](const IsaKernels& path, const Threads& threads) {
            multiply(path, products.data(), products.size(), call.workspace.scratch, threads);
        });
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

    int64_t rows_ = 0;
    std::vector<int64_t> sizes_;
    size_t bytes_ = 0;
    std::shared_ptr<const std::vector<Expert>> experts_;
};

}  // namespace
}  // namespace ovbench

OPENVINO_CREATE_EXTENSIONS(
    std::vector<ov::Extension::Ptr>({std::make_shared<ov::OpExtension<ovbench::SparseLinear>>(),
                                     std::make_shared<ov::OpExtension<ovbench::PackedStages>>(),
                                     std::make_shared<ov::OpExtension<ovbench::PackedMatrices>>(),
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
