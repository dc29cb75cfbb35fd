#include "process.h"

#include <ATen/ops/empty.h>
#include <torch/csrc/Exceptions.h>

#include <chrono>

#if __has_include(<pthread.h>)
#include <pthread.h>
#endif

namespace tse::offload {
namespace {

int forks_so_far() {
  static int forks = 0;
#if __has_include(<pthread.h>)
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++forks; });
#endif
  return forks;
}

thread_local int own_ops_depth = 0;

c10::impl::LocalDispatchKeySet plain_dispatch() {
  auto keys = c10::impl::tls_local_dispatch_key_set();
  keys.included_ = c10::default_included_set;
  keys.excluded_ = c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                   c10::autocast_dispatch_keyset | c10::python_ks;
  return keys;
}

}  // namespace

Birthplace::Birthplace() : forks_(forks_so_far()) {}

bool Birthplace::is_inherited() const {
  return forks_ != forks_so_far();
}

OwnOps::OwnOps() : keys_(plain_dispatch()) {
  ++own_ops_depth;
}

OwnOps::~OwnOps() {
  --own_ops_depth;
}

bool OwnOps::are_running() {
  return own_ops_depth > 0;
}

double now_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

py::object make_callable(CallableBody body) {
  static PyMethodDef definition = {
      "callable",
      [](PyObject* self, PyObject* arguments) -> PyObject* {
        try {
          const auto& held = *static_cast<CallableBody*>(PyCapsule_GetPointer(self, nullptr));
          return held(py::reinterpret_borrow<py::tuple>(arguments)).release().ptr();
        } catch (...) {
          torch::translate_exception_to_python(std::current_exception());
          return nullptr;
        }
      },
      METH_VARARGS,
      nullptr};
  const py::capsule self(new CallableBody(std::move(body)), [](void* held) {
    delete static_cast<CallableBody*>(held);
  });
  return py::reinterpret_steal<py::object>(PyCFunction_New(&definition, self.ptr()));
}

void warn(const std::string& message) {
  if (PyErr_WarnEx(PyExc_RuntimeWarning, message.c_str(), 1) < 0) {
    throw py::error_already_set();
  }
}

c10::Storage allocate_storage(c10::Device device, size_t nbytes) {
  const OwnOps own;
  return at::empty({int64_t(nbytes)}, at::TensorOptions(device).dtype(at::kByte)).storage();
}

at::Tensor tensor_on(
    const c10::Storage& storage,
    c10::ScalarType dtype,
    c10::IntArrayRef sizes,
    c10::IntArrayRef strides,
    int64_t offset) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(storage),
      c10::DispatchKeySet(c10::computeDispatchKey(dtype, c10::kStrided, storage.device())),
      c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

c10::Storage clone_range(const c10::Storage& storage, size_t start, size_t stop) {
  const OwnOps own;
  auto clone = allocate_storage(storage.device(), stop);
  byte_tensor(clone, start, stop - start).copy_(byte_tensor(storage, start, stop - start));
  return clone;
}

}  // namespace tse::offload
