// Two calls that the profiler's callbacks do not show. Each is wrapped for the whole process when
// it is first watched, and has one listener, which is called with the GIL.
#pragma once

#include <ATen/core/Tensor.h>

namespace tse::offload {

using TensorListener = void (*)(const at::Tensor&);

// Each tensor that a custom Function returns.
void watch_function_results(TensorListener listener);
// A tensor that `torch.utils.swap_tensors` is about to refuse, as others refer to it.
void watch_refused_swaps(TensorListener listener);

}  // namespace tse::offload
