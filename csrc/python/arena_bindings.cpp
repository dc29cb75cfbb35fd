// The arena, which Python calls the block pool. torch_storage_ext/_C.pyi describes each function.
#include "bindings.h"
#include "convert.h"
#include "offload/cpu/arena.h"

namespace tse::python {
namespace {

PyObject* py_lease_block_pool(PyObject* const* /*args*/) {
  static char name[] = "torch_storage_ext.block_pool_lease";
  PyObject* lease = checked(PyCapsule_New(name, name, [](PyObject*) { arena::release(); }));
  arena::acquire();
  return lease;
}

PyObject* py_block_pool_stats(PyObject* const* /*args*/) {
  const auto stats = arena::stats();
  return Py_BuildValue(
      "Nnn",
      PyBool_FromLong(stats.serving),
      static_cast<Py_ssize_t>(stats.live_bytes),
      static_cast<Py_ssize_t>(stats.cached_bytes));
}

PyObject* py_take_block_pool_peak(PyObject* const* /*args*/) {
  return PyLong_FromSize_t(arena::take_peak_live_bytes());
}

PyObject* py_trim_block_pool(PyObject* const* args) {
  const auto keep_cached_bytes = py::handle(args[0]).cast<size_t>();
  {
    const py::gil_scoped_release no_gil;
    arena::trim(keep_cached_bytes);
  }
  Py_RETURN_NONE;
}

}  // namespace

std::vector<FunctionSpec> arena_functions() {
  return {
      {"lease_block_pool", {}, 0, py_lease_block_pool},
      {"block_pool_stats", {}, 0, py_block_pool_stats},
      {"take_block_pool_peak", {}, 0, py_take_block_pool_peak},
      {"trim_block_pool", {"keep_cached_bytes"}, 1, py_trim_block_pool},
  };
}

}  // namespace tse::python
