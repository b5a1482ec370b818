#include "kernels/cuda/cuda_device.h"

// The module's one public symbol.
extern "C" [[gnu::visibility("default")]] const auto caravan_find_gpus = &caravan::FindGpus;
