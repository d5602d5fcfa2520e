#pragma once

inline int aclnnInit(const char*) { return 0; }
inline int aclnnFinalize() { return 0; }
