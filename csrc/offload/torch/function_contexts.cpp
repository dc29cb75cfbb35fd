#include "function_contexts.h"

#include <torch/csrc/autograd/python_variable.h>

#include <map>

#include "offload/base/python_calls.h"

namespace tse::offload {
namespace {

struct SeenContext {
  size_t number;
  py::object weak;
};

struct SeenContexts {
  size_t count = 0, sweep_at = 0;
  std::vector<SeenContext> all;                    // In the order of their numbers.
  std::vector<py::object> unread;                  // Those whose attributes may still change.
  std::multimap<uintptr_t, py::object> addresses;  // What the others hold that might be one.
};

SeenContexts& seen_contexts() {
  static auto* seen = new SeenContexts;
  return *seen;
}

// Null if it has died. This runs no Python code, so no other thread can come between.
THPFunction* context_behind(const py::object& weak) {
  const py::object context = call_checked(PyObject_CallNoArgs(weak.ptr()));
  return context.is_none() ? nullptr : reinterpret_cast<THPFunction*>(context.ptr());
}

void forget_dead_contexts() {
  auto& [count, sweep_at, all, unread, addresses] = seen_contexts();
  const auto is_dead = [](const py::object& weak) { return context_behind(weak) == nullptr; };
  all.erase(
      std::remove_if(all.begin(), all.end(), [&](auto& each) { return is_dead(each.weak); }),
      all.end());
  unread.erase(std::remove_if(unread.begin(), unread.end(), is_dead), unread.end());
  for (auto entry = addresses.begin(); entry != addresses.end();) {
    entry = is_dead(entry->second) ? addresses.erase(entry) : std::next(entry);
  }
  sweep_at = 2 * all.size() + addresses.size() + 64;
}

struct NumberSearch {
  std::vector<uintptr_t> found;
  int levels = 6;
};

// Looks into containers, and into other objects that nothing else holds, unlike a module.
int find_numbers(PyObject* object, void* untyped) {
  constexpr uintptr_t kLowestAddress = 1 << 16;
  auto& search = *static_cast<NumberSearch*>(untyped);
  uintptr_t number = 0;
  if (PyLong_Check(object)) {
    number = uintptr_t(PyLong_AsUnsignedLongLongMask(object));
  } else if (Py_buffer view; PyObject_CheckBuffer(object)) {
    // A pointer of ctypes, or an integer of NumPy.
    if (PyObject_GetBuffer(object, &view, PyBUF_SIMPLE) < 0) {
      PyErr_Clear();
      return 0;
    }
    if (view.len == sizeof(number)) {
      std::memcpy(&number, view.buf, sizeof(number));
    }
    PyBuffer_Release(&view);
  } else if (
      search.levels > 0 && PyObject_IS_GC(object) &&
      !PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(THPVariableClass)) &&
      (Py_REFCNT(object) == 1 || PyTuple_Check(object) || PyList_Check(object) ||
       PyDict_Check(object))) {
    --search.levels;
    Py_TYPE(object)->tp_traverse(object, find_numbers, untyped);
    ++search.levels;
  }
  if (number >= kLowestAddress) {
    search.found.push_back(number);
  }
  return 0;
}

std::vector<uintptr_t> numbers_on(THPFunction& context) {
  NumberSearch search;
  auto* object = reinterpret_cast<PyObject*>(&context);
  Py_TYPE(object)->tp_traverse(object, find_numbers, &search);
  return std::move(search.found);
}

}  // namespace

void watch_function_contexts() {
  if (static bool are_watched = false; std::exchange(are_watched, true)) {
    return;
  }
  py::module_::import("torch.autograd.function").attr("BackwardCFunction").attr("__init__") =
      make_method([](auto arguments) {
        // A Function that is applied under `no_grad` has no backward.
        if (at::GradMode::is_enabled() && THPFunction_Check(arguments.at(0))) {
          const py::object weak = call_checked(PyWeakref_NewRef(arguments[0], nullptr));
          auto& seen = seen_contexts();
          if (seen.all.size() >= seen.sweep_at) {
            forget_dead_contexts();
          }
          seen.all.push_back({seen.count++, weak});
          seen.unread.push_back(weak);
        }
        return py::none();
      });
}

size_t function_contexts_so_far() {
  return seen_contexts().count;
}

std::vector<py::object> function_contexts_since(size_t count) {
  std::vector<py::object> contexts;
  const auto& all = seen_contexts().all;
  for (auto each = all.rbegin(); each != all.rend() && each->number >= count; ++each) {
    if (auto* context = context_behind(each->weak)) {
      contexts.push_back(py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(context)));
    }
  }
  return contexts;
}

bool a_context_points_into(const void* start, size_t nbytes) {
  auto& seen = seen_contexts();
  const auto first = reinterpret_cast<uintptr_t>(start);
  bool does = false;
  for (const py::object& weak : std::exchange(seen.unread, {})) {
    THPFunction* context = context_behind(weak);
    if (context == nullptr) {
      continue;
    }
    const bool forward_is_running = context->output_info.empty();
    for (const uintptr_t number : numbers_on(*context)) {
      if (forward_is_running) {
        does |= number - first < nbytes;
      } else {
        seen.addresses.emplace(number, weak);
      }
    }
    if (forward_is_running) {
      seen.unread.push_back(weak);
    }
  }
  auto entry = seen.addresses.lower_bound(first);
  while (!does && entry != seen.addresses.end() && entry->first - first < nbytes) {
    const THPFunction* context = context_behind(entry->second);
    does = context != nullptr && !context->has_freed_buffers;
    entry = does ? entry : seen.addresses.erase(entry);
  }
  return does;
}

}  // namespace tse::offload
