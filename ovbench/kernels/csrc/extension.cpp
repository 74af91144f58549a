// The OpenVINO operation, and the two C functions that ovbench's Python calls.
#include <cstring>
#include <openvino/core/extension.hpp>
#include <openvino/core/op_extension.hpp>
#include <openvino/core/parallel.hpp>
#include <openvino/op/constant.hpp>
#include <openvino/op/op.hpp>

#include "product.hpp"

namespace ovbench {
namespace {

// Calls `use` with a null pointer of the C++ type that stands for a 16-bit float type.
template <class Use>
void with_half_type(ov::element::Type type, const Use& use) {
    type == ov::element::bf16 ? use(static_cast<ov::bfloat16*>(nullptr))
                              : use(static_cast<ov::float16*>(nullptr));
}

// Inputs: x [..., inputs], then packed matrices (u8). Outputs: one [..., rows] for each matrix, of x's type.
class SparseLinear : public ov::op::Op {
public:
    OPENVINO_OP("SparseLinear", "ovbench");

    bool visit_attributes(ov::AttributeVisitor& visitor) override {
        visitor.on_attribute("rows", rows_);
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
        const ov::Dimension inputs = shape[shape.size() - 1];
        indexes_.resize(rows_.size());
        for (size_t index = 0; index < rows_.size(); ++index) {
            if (const PackedIndex* packed_index = check_matrix(index)) {
                NODE_VALIDATION_CHECK(this,
                                      packed_index->header.rows == rows_[index] &&
                                          inputs.compatible(packed_index->header.inputs),
                                      "has a packed matrix of another shape than its graph");
            }
            shape[shape.size() - 1] = rows_[index];
            set_output_type(index, type, shape);
        }
    }

    std::shared_ptr<ov::Node> clone_with_new_inputs(const ov::OutputVector& inputs) const override {
        auto clone = std::make_shared<SparseLinear>();
        clone->rows_ = rows_;
        clone->indexes_ = indexes_;
        clone->set_arguments(inputs);
        clone->constructor_validate_and_infer_types();
        return clone;
    }

    bool has_evaluate() const override { return true; }

    bool evaluate(ov::TensorVector& outputs, const ov::TensorVector& inputs) const override {
        static const IsaKernels& path = chosen_path();
        const ov::Tensor& x = inputs[0];
        const bool is_f32 = x.get_element_type() == ov::element::f32;
        ov::Shape shape = x.get_shape();
        const size_t width = shape.back();
        std::vector<std::vector<float>> staged(is_f32 ? 0 : rows_.size());
        std::vector<Projection> projections;
        for (size_t index = 0; index < rows_.size(); ++index) {
            const PackedIndex* packed_index = indexes_[index].get();
            const ov::Tensor& packed = inputs[index + 1];
            OPENVINO_ASSERT(packed_index && packed_index->layout.size == packed.get_byte_size() &&
                                packed_index->header.inputs == width,
                            get_friendly_name(), " needs constant packed matrices that fit its input");
            shape.back() = packed_index->header.rows;
            if (outputs[index].get_shape() != shape) outputs[index].set_shape(shape);
            if (!is_f32) staged[index].resize(outputs[index].get_size());
            float* y = is_f32 ? static_cast<float*>(outputs[index].data()) : staged[index].data();
            projections.push_back({packed_index, static_cast<const uint8_t*>(packed.data()), y});
        }
        const size_t tokens = x.get_size() / width;
        const Threads pool{size_t(parallel_get_max_threads()), [](const std::function<void()>& work) {
                               ov::parallel_nt(0, [&](int, int) { work(); });
                           }};
        if (is_f32) {
            project(path, static_cast<const float*>(x.data()), tokens, projections, pool);
            return true;
        }
        with_half_type(x.get_element_type(), [&](auto* half) {
            const auto* values = static_cast<const std::remove_pointer_t<decltype(half)>*>(x.data());
            project(path, std::vector<float>(values, values + x.get_size()).data(), tokens, projections,
                    pool);
            for (size_t index = 0; index < staged.size(); ++index) {
                std::copy(staged[index].begin(), staged[index].end(),
                          static_cast<decltype(half)>(outputs[index].data()));
            }
        });
        return true;
    }

private:
    // The CPU plugin clones the operation for every shape inference, so each matrix is checked only once.
    const PackedIndex* check_matrix(size_t index) {
        auto& packed_index = indexes_[index];
        if (const auto* constant = ov::as_type<ov::op::v0::Constant>(get_input_node_ptr(index + 1))) {
            const auto* packed = static_cast<const uint8_t*>(constant->get_data_ptr());
            const size_t size = constant->get_byte_size();
            if (!packed_index || size != packed_index->layout.size ||
                std::memcmp(packed, &packed_index->header, sizeof(Header))) {
                packed_index = std::make_shared<const PackedIndex>(packed, size);
            }
        }
        return packed_index.get();
    }

    std::vector<int64_t> rows_;
    std::vector<std::shared_ptr<const PackedIndex>> indexes_;
};

}  // namespace
}  // namespace ovbench

OPENVINO_CREATE_EXTENSIONS(
    std::vector<ov::Extension::Ptr>({std::make_shared<ov::OpExtension<ovbench::SparseLinear>>()}));

// Hands the packed bytes to `receive`. Without memory for them, it does not call it.
OPENVINO_EXTENSION_C_API void ovbench_sparse_pack(const int8_t* weights, size_t rows, size_t inputs,
                                                  const float* scales, const float* biases,
                                                  const float* multipliers,
                                                  void (*receive)(const uint8_t*, size_t)) try {
    const std::vector<uint8_t> packed = ovbench::pack({weights, rows, inputs, scales, biases, multipliers});
    receive(packed.data(), packed.size());
} catch (const std::bad_alloc&) {
}

// The path's name, or with a leading '!' why there is none.
OPENVINO_EXTENSION_C_API const char* ovbench_sparse_path() try {
    return ovbench::chosen_path().name;
} catch (const std::runtime_error& error) {
    static const std::string problem = std::string("!") + error.what();
    return problem.c_str();
}
