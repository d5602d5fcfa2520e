// The provider that runs this model's TensorRT engines. Build it against the release of TensorRT for RTX that built
// them, as example.c shows. Then, before the model is opened:
//
//     extern const tensorkiln_provider NAME_tensorrt;  // In C++, extern "C".
//     NAME_set_provider(&NAME_tensorrt);
//
// An engine's tensors are named by number: the operands, the results, and then any empty ones that only carry a size.
// `prepare` gets the shape of each, one after another.
#include <NvInferRuntime.h>

#include <algorithm>
#include <cstdio>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "NAME.h"

namespace {

thread_local char first_error[sizeof(tensorkiln_outcome::message)];

struct Log final : nvinfer1::ILogger {
    void log(Severity severity, const char *message) noexcept override {
        if (severity <= Severity::kERROR && !*first_error) std::snprintf(first_error, sizeof first_error, "%s", message);
    }
} logger;

// Each is destroyed before what made it.
struct Engine {
    std::unique_ptr<nvinfer1::IRuntime> runtime;
    std::unique_ptr<nvinfer1::ICudaEngine> engine;
};

struct Tensor {
    std::string name;
    nvinfer1::Dims shape;
    bool is_input;
};

struct Instance {
    std::unique_ptr<nvinfer1::IRuntimeConfig> config;
    std::unique_ptr<nvinfer1::IExecutionContext> context;
    std::vector<Tensor> tensors;
    size_t workspace_size = 0;
};

template <typename Result> Result check(Result result, const char *what) {
    if (!result) throw std::runtime_error(std::string("cannot ") + what + (*first_error ? ": " : "") + first_error);
    return result;
}

// No exception may pass through C.
template <typename Work> void report(tensorkiln_outcome *outcome, tensorkiln_status failure, Work work) noexcept {
    try {
        *first_error = '\0';
        work();
        outcome->status = TENSORKILN_OK;
    } catch (const std::exception &error) {
        outcome->status = failure;
        std::snprintf(outcome->message, sizeof outcome->message, "%s", error.what());
    }
}

void open_engine(void *, const void *code, size_t size, void **subgraph, tensorkiln_outcome *outcome) {
    report(outcome, TENSORKILN_NO_DEVICE, [&] {
        auto made = std::make_unique<Engine>();
        made->runtime.reset(check(nvinfer1::createInferRuntime(logger), "start TensorRT"));
        made->engine.reset(check(made->runtime->deserializeCudaEngine(code, size), "load an engine"));
        *subgraph = made.release();
    });
}

void close_engine(void *subgraph) { delete static_cast<Engine *>(subgraph); }

void create(void *subgraph, void **instance, tensorkiln_outcome *outcome) {
    report(outcome, TENSORKILN_DEVICE_FAILED, [&] {
        nvinfer1::ICudaEngine &engine = *static_cast<Engine *>(subgraph)->engine;
        auto made = std::make_unique<Instance>();
        made->config.reset(check(engine.createRuntimeConfig(), "configure an engine"));
        made->config->setExecutionContextAllocationStrategy(nvinfer1::ExecutionContextAllocationStrategy::kUSER_MANAGED);
        made->context.reset(check(engine.createExecutionContext(made->config.get()), "make an execution context"));
        for (int32_t number = 0; number < engine.getNbIOTensors(); number++) {
            std::string name = std::to_string(number);
            bool is_input = engine.getTensorIOMode(name.c_str()) == nvinfer1::TensorIOMode::kINPUT;
            made->tensors.push_back({name, engine.getTensorShape(name.c_str()), is_input});
        }
        *instance = made.release();
    });
}

void destroy(void *instance) { delete static_cast<Instance *>(instance); }

void prepare(void *instance, const int64_t *sizes, size_t *workspace_size, tensorkiln_outcome *outcome) {
    report(outcome, TENSORKILN_DEVICE_FAILED, [&] {
        Instance &own = *static_cast<Instance *>(instance);
        for (Tensor &tensor : own.tensors) {
            for (int32_t axis = 0; axis < tensor.shape.nbDims; axis++) tensor.shape.d[axis] = *sizes++;
            if (tensor.is_input)
                check(own.context->setInputShape(tensor.name.c_str(), tensor.shape), "set an input's shape");
        }
        for (const Tensor &tensor : own.tensors) {
            nvinfer1::Dims shape = own.context->getTensorShape(tensor.name.c_str());
            if (shape.nbDims != tensor.shape.nbDims || !std::equal(shape.d, shape.d + shape.nbDims, tensor.shape.d))
                throw std::runtime_error("an engine would give a result another shape than the model does");
        }
        *workspace_size = own.workspace_size = own.context->updateDeviceMemorySizeForShapes();
    });
}

void run(void *instance, void *const *buffers, void *workspace, void *stream, tensorkiln_outcome *outcome) {
    report(outcome, TENSORKILN_DEVICE_FAILED, [&] {
        Instance &own = *static_cast<Instance *>(instance);
        for (size_t number = 0; number < own.tensors.size(); number++) {
            const Tensor &tensor = own.tensors[number];
            // One that carries a size has no buffer, and even an empty tensor must have an address.
            bool is_empty = std::count(tensor.shape.d, tensor.shape.d + tensor.shape.nbDims, 0) > 0;
            void *address = is_empty ? workspace : buffers[number];
            check(own.context->setTensorAddress(tensor.name.c_str(), address), "set a tensor's address");
        }
        own.context->setDeviceMemoryV2(workspace, static_cast<int64_t>(own.workspace_size));
        check(own.context->enqueueV3(static_cast<cudaStream_t>(stream)), "run an engine");
    });
}

}  // namespace

extern "C" __attribute__((visibility("default"))) const tensorkiln_provider NAME_tensorrt = {
    TENSORKILN_PROVIDER_VERSION, "tensorrt", nullptr, open_engine, close_engine, create, destroy, prepare, run};
