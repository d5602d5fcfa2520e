#pragma once

#include "simulator.h"

namespace platform_ascendc {

struct PlatformAscendC {
    explicit PlatformAscendC(void*) {}
    uint32_t GetCoreNumAic() const { return simulator::cube_cores; }
    uint32_t GetCoreNumAiv() const { return 2 * simulator::cube_cores; }
    uint32_t GetLibApiWorkSpaceSize() const { return simulator::SYSTEM_WORKSPACE_BYTES; }
};

struct PlatformAscendCManager {
    static PlatformAscendC* GetInstance() {
        static PlatformAscendC platform(nullptr);
        return &platform;
    }
};

}  // namespace platform_ascendc
