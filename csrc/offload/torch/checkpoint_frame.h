// Tells torch's frame of a region's saves only when it has to answer a read.
//
// Its pack hook is written in Python, and costs as much as all else that is done for a save. It
// keeps only the order of the saves and their metadata, so it can be called late, on empty aliases.
#pragma once

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/python_variable.h>

#include <deque>
#include <thread>

#include "raw_tensors.h"

namespace tse::offload {

class CheckpointFrame {
 public:
  // What torch's pack hook has returned. It is null until that has been called.
  using Holder = std::shared_ptr<py::object>;

  CheckpointFrame(py::object pack, py::object unpack)
      : pack_(std::move(pack)), unpack_(std::move(unpack)) {}

  Holder pack(py::handle tensor, bool may_wait) {
    auto holder = std::make_shared<py::object>();
    if (const at::Tensor& saved = THPVariable_Unpack(tensor.ptr());
        may_wait && THPVariable_CheckExact(tensor.ptr()) && is_plain_dense(saved)) {
      waiting_.emplace_back(holder, alias_on(*saved.unsafeGetTensorImpl(), {}));
    } else {
      catch_up();
      *holder = pack_(tensor);
    }
    return holder;
  }

  py::object unpack(const Holder& holder) {
    catch_up();
    return unpack_(*holder);
  }

 private:
  // The order is all that pairs a save with the second run's, so threads must not take turns.
  void catch_up() {
    while (is_catching_up_) {
      const py::gil_scoped_release no_gil;
      std::this_thread::yield();
    }
    is_catching_up_ = true;
    const auto ends = c10::make_scope_exit([&] { is_catching_up_ = false; });
    for (; !waiting_.empty(); waiting_.pop_front()) {
      py::object packed = pack_(waiting_.front().second);
      if (const Holder holder = waiting_.front().first.lock()) {
        *holder = std::move(packed);
      }
    }
  }

  const py::object pack_, unpack_;
  std::deque<std::pair<std::weak_ptr<py::object>, at::Tensor>> waiting_;
  bool is_catching_up_ = false;
};

}  // namespace tse::offload
