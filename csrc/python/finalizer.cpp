#include "finalizer.h"

#include <torch/csrc/utils/object_ptr.h>

#include "convert.h"

namespace tse::python {
namespace {

constexpr const char* kFinalizerName = "torch_storage_ext.finalizer";

// Clears the current exception and returns it, or null.
THPObjectPtr take_exception() {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  return THPObjectPtr(value);
}

int raise_pending(void* argument) {
  THPObjectPtr exception(static_cast<PyObject*>(argument));
  PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(exception.get())), exception.get());
  return -1;
}

void raise_later(THPObjectPtr exception) {
  if (exception && Py_AddPendingCall(raise_pending, exception.get()) == 0) {
    exception.release();
  }
}

void run_finalizer(PyObject* capsule) {
  if (!Py_IsInitialized()) {
    return;  // The interpreter is exiting, and the system is about to reclaim everything.
  }
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  {
    THPObjectPtr callback(static_cast<PyObject*>(PyCapsule_GetPointer(capsule, kFinalizerName)));
    raise_later(call_despite_interrupts(callback.get()));
  }
  PyErr_Restore(type, value, traceback);
}

}  // namespace

THPObjectPtr call_despite_interrupts(PyObject* callback) {
  // A callback that fails this many times in a row has a fault, and is not being interrupted.
  constexpr int kAttempts = 4;
  THPObjectPtr interrupt;
  for (int attempt = 1; !THPObjectPtr(PyObject_CallNoArgs(callback)); ++attempt) {
    if (attempt == kAttempts) {
      PyErr_WriteUnraisable(callback);
      return {};
    }
    interrupt = take_exception();
  }
  return interrupt;
}

PyObject* make_finalizer(PyObject* callback) {
  TORCH_CHECK_TYPE(PyCallable_Check(callback), "callback must be callable");
  PyObject* capsule = checked(PyCapsule_New(callback, kFinalizerName, run_finalizer));
  Py_INCREF(callback);
  return capsule;
}

}  // namespace tse::python
