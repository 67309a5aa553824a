// No profiler is ever attached, but planted faults wait for the end of the start-up's range.
#pragma once

int nvtxRangePushA(const char *name);
int nvtxRangePop();
