/* Runs a project's kernel on a test's arrays. */
#pragma once

#include <cstring>

#include "op_host/tk_shapes.h"
#include "simulator.h"

/* Each tensor has its rank and its sizes in `description`. It returns null, or what went wrong. */
template <class Host>
const char* run_on_arrays(const int64_t* description, uint8_t* const* arrays) {
    using namespace tk_host;
    Ports ports = Host::inputs();
    const size_t count = ports.size();
    for (const Port& port : Host::outputs()) ports.push_back(port);
    Shapes inputs, outputs, inferred;
    for (size_t n = 0; n < ports.size(); ++n, description += 1 + description[0]) {
        (n < count ? inputs : outputs).emplace_back(description + 1, description + 1 + description[0]);
    }
    typename Host::Tiling tiling{};
    if (const char* error = Host::make_tiling(inputs, {simulator::cube_cores, 2 * simulator::cube_cores}, tiling))
        return error;
    if (Host::infer_shapes(inputs, inferred) || inferred != outputs) return "the outputs have other shapes";

    const auto bytes = [&](size_t n) {
        return elements(n < count ? inputs[n] : outputs[n - count]) * (ports[n].type == Type::float16 ? 2 : 4);
    };
    std::vector<uint8_t*> tensors;
    for (size_t n = 0; n <= ports.size(); ++n) {
        tensors.push_back(
            static_cast<uint8_t*>(simulator::allocate_global(n < ports.size() ? bytes(n) : tiling.workspace_bytes)));
        if (n < count && bytes(n) != 0) std::memcpy(tensors[n], arrays[n], bytes(n));
    }
    launch(tiling, tensors.data(), tensors.back(), nullptr);
    for (size_t n = count; n < ports.size(); ++n) {
        if (bytes(n) != 0) std::memcpy(arrays[n], tensors[n], bytes(n));
    }
    for (uint8_t* tensor : tensors) simulator::free_global(tensor);
    return simulator::fault();
}
