// Tells an accelerator's weights of their uses. See Note [Uses that nobody foresaw].
#pragma once

#include <memory>

namespace tse::offload {

// While anybody holds the result, `begin_op` and `end_op` are called around each op of any thread.
std::shared_ptr<void> hook_ops();

// From now on, `before_write` is called when a watched weight's write barrier falls.
void hook_writes();

}  // namespace tse::offload
