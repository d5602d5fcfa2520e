/* Enough of the toolkit's registry to hold one operator's definition, and to call its functions. */
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace ge {
enum graphStatus { GRAPH_SUCCESS, GRAPH_FAILED };
enum DataType { DT_FLOAT, DT_FLOAT16 };
enum Format { FORMAT_ND };
}  // namespace ge

namespace gert {

struct Shape {
    std::vector<int64_t> sizes;
    size_t GetDimNum() const { return sizes.size(); }
    int64_t GetDim(size_t axis) const { return sizes.at(axis); }
    void SetDimNum(size_t rank) { sizes.resize(rank); }
    void SetDim(size_t axis, int64_t size) { sizes.at(axis) = size; }
    const Shape& GetOriginShape() const { return *this; }
};

struct InferShapeContext {
    std::vector<Shape> inputs, outputs;
    const Shape* GetInputShape(size_t n) const { return &inputs.at(n); }
    Shape* GetOutputShape(size_t n) { return &outputs.at(n); }
};

struct InferDataTypeContext {
    std::vector<ge::DataType> outputs;
    void SetOutputDataType(size_t n, ge::DataType type) { outputs.at(n) = type; }
};

struct TilingContext : InferShapeContext {
    std::vector<uint8_t> record;
    uint32_t blocks = 0;
    size_t workspace_bytes = 0;
    void* GetPlatformInfo() const { return nullptr; }
    void SetBlockDim(uint32_t count) { blocks = count; }
    void SetScheduleMode(uint32_t) {}
    size_t* GetWorkspaceSizes(size_t) { return &workspace_bytes; }
    template <class Record>
    Record* GetTilingData() {
        record.resize(sizeof(Record));
        return reinterpret_cast<Record*>(record.data());
    }
};

}  // namespace gert

namespace ops {

enum Option { REQUIRED };

struct OpParamDef {
    ge::DataType type = ge::DT_FLOAT;
    OpParamDef& ParamType(Option) { return *this; }
    OpParamDef& Format(std::vector<ge::Format>) { return *this; }
    OpParamDef& AutoContiguous() { return *this; }
    OpParamDef& DataType(std::vector<ge::DataType> types) {
        type = types.at(0);
        return *this;
    }
};

struct OpDef {
    std::vector<OpParamDef> inputs, outputs;
    ge::graphStatus (*shape_rule)(gert::InferShapeContext*) = nullptr;
    ge::graphStatus (*type_rule)(gert::InferDataTypeContext*) = nullptr;
    ge::graphStatus (*tiling_rule)(gert::TilingContext*) = nullptr;

    explicit OpDef(const char*) {}
    OpParamDef& Input(const char*) { return *inputs.emplace(inputs.end()); }
    OpParamDef& Output(const char*) { return *outputs.emplace(outputs.end()); }
    OpDef& SetInferShape(decltype(shape_rule) rule) { return shape_rule = rule, *this; }
    OpDef& SetInferDataType(decltype(type_rule) rule) { return type_rule = rule, *this; }
    OpDef& SetTiling(decltype(tiling_rule) rule) { return tiling_rule = rule, *this; }
    OpDef& AICore() { return *this; }
    OpDef& AddConfig(const char*) { return *this; }
};

}  // namespace ops

#define OP_ADD(Operator) const Operator definition(#Operator)
