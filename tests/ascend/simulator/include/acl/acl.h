/* The runtime's calls that a project's programs make. A launch runs at once, and the next wait reports its fault. */
#pragma once

#include "simulator.h"

using aclrtStream = void*;
using aclFloat16 = uint16_t;
enum aclrtMemMallocPolicy { ACL_MEM_MALLOC_HUGE_FIRST };
enum aclrtMemcpyKind { ACL_MEMCPY_HOST_TO_DEVICE, ACL_MEMCPY_DEVICE_TO_HOST };
enum aclDataType { ACL_FLOAT, ACL_FLOAT16 };
enum aclFormat { ACL_FORMAT_ND };

inline int aclInit(const char*) { return 0; }
inline int aclFinalize() { return 0; }
inline int aclrtSetDevice(int) { return 0; }
inline int aclrtResetDevice(int) { return 0; }
inline int aclrtCreateStream(aclrtStream*) { return 0; }
inline int aclrtDestroyStream(aclrtStream) { return 0; }
inline int aclrtSynchronizeStream(aclrtStream) { return simulator::fault() != nullptr; }

inline int aclrtMalloc(void** memory, size_t bytes, aclrtMemMallocPolicy) {
    *memory = simulator::allocate_global(bytes);
    return bytes == 0;
}

inline int aclrtFree(void* memory) {
    simulator::free_global(memory);
    return 0;
}

inline int aclrtMemcpy(void* target, size_t room, const void* source, size_t bytes, aclrtMemcpyKind) {
    __builtin_memcpy(target, source, bytes);
    return bytes > room;
}

inline aclFloat16 aclFloatToFloat16(float value) {
    return __builtin_bit_cast(aclFloat16, static_cast<_Float16>(value));
}
inline float aclFloat16ToFloat(aclFloat16 value) { return __builtin_bit_cast(_Float16, value); }
