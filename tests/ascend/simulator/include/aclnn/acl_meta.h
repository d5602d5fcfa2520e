/* Tensors' descriptions, and what the two functions that the toolkit would generate do with a definition. */
#pragma once

#include "acl/acl.h"
#include "register/op_def_registry.h"

struct aclTensor {
    gert::Shape shape;
    ge::DataType type;
    uint8_t* memory;
};

struct aclOpExecutor {
    gert::TilingContext context;
    std::vector<uint8_t*> tensors;
};

inline aclTensor* aclCreateTensor(const int64_t* sizes, uint64_t rank, aclDataType type, const int64_t*, int64_t,
                                  aclFormat, const int64_t*, uint64_t, void* memory) {
    const ge::DataType own = type == ACL_FLOAT16 ? ge::DT_FLOAT16 : ge::DT_FLOAT;
    return new aclTensor{{{sizes, sizes + rank}}, own, static_cast<uint8_t*>(memory)};
}

inline int aclDestroyTensor(const aclTensor* tensor) {
    delete tensor;
    return 0;
}

/* It also fails if inference does not give the outputs that the caller has. */
inline int prepare(const ops::OpDef& definition, std::vector<aclTensor*> tensors, uint64_t* bytes,
                   aclOpExecutor** made) {
    aclOpExecutor& executor = *(*made = new aclOpExecutor);
    const size_t inputs = definition.inputs.size(), outputs = definition.outputs.size();
    gert::InferDataTypeContext types{std::vector<ge::DataType>(outputs)};
    bool is_right = tensors.size() == inputs + outputs && definition.type_rule(&types) == ge::GRAPH_SUCCESS;
    for (size_t n = 0; is_right && n < tensors.size(); ++n) {
        (n < inputs ? executor.context.inputs : executor.context.outputs).push_back(tensors[n]->shape);
        executor.tensors.push_back(tensors[n]->memory);
        const ge::DataType declared = n < inputs ? definition.inputs[n].type : definition.outputs[n - inputs].type;
        is_right = tensors[n]->type == declared && (n < inputs || types.outputs[n - inputs] == declared);
    }
    gert::InferShapeContext shapes{executor.context.inputs, std::vector<gert::Shape>(outputs)};
    is_right = is_right && definition.shape_rule(&shapes) == ge::GRAPH_SUCCESS;
    for (size_t n = 0; is_right && n < outputs; ++n)
        is_right = shapes.outputs[n].sizes == tensors[inputs + n]->shape.sizes;
    is_right = is_right && definition.tiling_rule(&executor.context) == ge::GRAPH_SUCCESS;
    *bytes = executor.context.workspace_bytes;
    return !is_right;
}
