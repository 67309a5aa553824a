// No profiler is ever attached to the emulation.
#pragma once

inline int nvtxRangePushA(const char *) { return 0; }
inline int nvtxRangePop() { return 0; }
