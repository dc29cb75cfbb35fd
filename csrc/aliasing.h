// Besides computing values, an op on plain tensors shares storages, bumps versions and changes
// layouts. These functions do the same for a wrapper subclass whose __torch_dispatch__ ran the op
// on its inner tensors. Nothing here uses Python.
#pragma once

#include <c10/core/TensorImpl.h>

namespace tse {

// Note [What autograd does around __torch_dispatch__]
// ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
// Most ops have a kernel above __torch_dispatch__ that bumps the versions of what they write and
// ties their views' version counters to the base's. The others (foreach ops, out= lists, composite
// ops in inference mode, many custom ops) rely on the ops that they call in turn. For a wrapper,
// those calls see only inner tensors and run with that kernel switched off, so the job is ours.

// Gives `tensor` the version counter of `source`, or makes it an inference tensor if that is one.
void follow_version(c10::TensorImpl& tensor, const c10::TensorImpl& source);

// Makes `view`, a wrapper, an alias of `base`. Like a plain view, it is then an inference tensor
// exactly if its base is one, whatever the current mode.
void make_alias(c10::TensorImpl& view, const c10::TensorImpl& base, bool share_version);

// Bumps the tensor's version, unless it is an inference tensor and has none.
void record_write(c10::TensorImpl& tensor);

enum class LayoutChange { kNone, kStrides, kSizes, kUnknown };

// How the layouts differ. Symbolic ones give kUnknown, because comparing them would add guards.
LayoutChange compare_layouts(const c10::TensorImpl& before, const c10::TensorImpl& after);

}  // namespace tse
