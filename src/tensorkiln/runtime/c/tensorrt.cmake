# Adds the provider in NAME_tensorrt.cpp to NAME_library. The environment's TENSORRT_ROOT is the folder of
# TensorRT for RTX, and CUDA_HOME that of a CUDA toolkit, of which only the headers are used.
enable_language(CXX)
find_path(TENSORRT_HEADERS NvInferRuntime.h HINTS "$ENV{TENSORRT_ROOT}/include")
find_path(CUDA_HEADERS cuda_runtime_api.h HINTS "$ENV{CUDA_HOME}/include" /usr/local/cuda/include)
find_library(TENSORRT_LIBRARY tensorrt_rtx HINTS "$ENV{TENSORRT_ROOT}/lib")
if(NOT (TENSORRT_HEADERS AND TENSORRT_LIBRARY AND CUDA_HEADERS))
    message(FATAL_ERROR "NAME needs TensorRT for RTX and CUDA's headers: set TENSORRT_ROOT and CUDA_HOME.")
endif()
target_sources(NAME_library PRIVATE "${CMAKE_CURRENT_LIST_DIR}/NAME_tensorrt.cpp")
target_compile_features(NAME_library PRIVATE cxx_std_17)
target_include_directories(NAME_library SYSTEM PRIVATE "${TENSORRT_HEADERS}" "${CUDA_HEADERS}")
target_link_libraries(NAME_library PRIVATE "${TENSORRT_LIBRARY}")
