#pragma once

#include <torch/csrc/python_headers.h>
#include <torch/csrc/utils/object_ptr.h>

namespace tse::python {

// Returns an object that calls `callback()` when it is destroyed. The callback must be idempotent,
// and must not refer to the object's owner: the cycle collector cannot see that reference.
//
// Note [Finalizers must not swallow Ctrl-C]
// ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
// Python raises a signal handler's exception in the next Python code that runs. During a backward
// pass that is usually whatever cleans up after a saved tensor, and an exception in __del__ or in
// a weak reference's callback is printed and dropped, with the clean-up left half done. So the
// offloader uses neither of those. This finalizer runs an interrupted callback again, and passes
// the exception on to the code that runs next.
PyObject* make_finalizer(PyObject* callback);

// Calls an idempotent callback until it has run to its end. Returns the exception that interrupted
// it, or null.
THPObjectPtr call_despite_interrupts(PyObject* callback);

}  // namespace tse::python
