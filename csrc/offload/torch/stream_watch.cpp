#include "stream_watch.h"

#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/python_variable.h>

#include <mutex>

#include "hooks.h"
#include "offload/base/process.h"
#include "offload/base/streams.h"
#include "raw_tensors.h"

namespace tse::offload {
namespace {

struct StreamUses {
  const void* address = nullptr;  // Tells the storage from a dead one that had the same key.
  c10::SmallVector<c10::Stream, 2> streams;
};

struct StreamLease {
  ~StreamLease();
  std::shared_ptr<void> callback;
};

struct WatchedStreams {
  std::mutex mutex;  // For `uses`. The GIL guards the rest.
  ska::flat_hash_map<const c10::StorageImpl*, StreamUses> uses;
  bool were_switched = false;
  std::weak_ptr<StreamLease> lease;
  std::weak_ptr<void> callback;
};

WatchedStreams& watched_streams() {
  static auto* all = new WatchedStreams;
  return *all;
}

StreamLease::~StreamLease() {
  if (std::exchange(callback, nullptr)) {
    const std::scoped_lock lock(watched_streams().mutex);
    watched_streams().uses.clear();
  }
}

void note_stream_use(const at::Tensor& tensor) {
  auto* storage = storage_under(tensor).unsafeGetStorageImpl();
  if (!is_plain_dense(tensor) || storage->device_type() == c10::kCPU) {
    return;
  }
  const c10::Stream stream = current_stream(storage->device());
  const void* address = compat::peek_data_ptr(*storage).get();
  const std::scoped_lock lock(watched_streams().mutex);
  StreamUses& uses = watched_streams().uses[storage];
  if (std::exchange(uses.address, address) != address) {
    uses.streams.clear();
  }
  if (std::find(uses.streams.begin(), uses.streams.end(), stream) == uses.streams.end()) {
    uses.streams.push_back(stream);
  }
}

std::unique_ptr<at::ObserverContext> note_streams_of(const at::RecordFunction& call) {
  if (!OwnOps::are_running()) {
    const c10::ArrayRef<c10::IValue> inputs(call.inputs().data(), call.inputs().size());
    for_each_tensor(inputs, note_stream_use);
  }
  return nullptr;
}

PyCFunction torch_data_ptr = nullptr, torch_enter_stream = nullptr;

PyObject* data_ptr_on_a_stream(PyObject* tensor, PyObject* unused) {
  HANDLE_TH_ERRORS
  PyObject* address = torch_data_ptr(tensor, unused);
  if (address != nullptr && !watched_streams().lease.expired()) {
    note_stream_use(THPVariable_Unpack(tensor));
  }
  return address;
  END_HANDLE_TH_ERRORS
}

void note_uses_if_needed() {
  auto& all = watched_streams();
  if (const auto lease = all.lease.lock(); lease && !lease->callback && all.were_switched) {
    lease->callback =
        compat::share_global_callback(all.callback, at::RecordFunctionCallback(note_streams_of));
  }
}

void note_stream_switch() {
  if (!std::exchange(watched_streams().were_switched, true)) {
    note_uses_if_needed();
    torch_data_ptr =
        compat::replace_method("TensorBase", "data_ptr", METH_NOARGS, data_ptr_on_a_stream);
  }
}

PyObject* enter_stream_noted(PyObject* stream, PyObject* unused) {
  HANDLE_TH_ERRORS
  note_stream_switch();
  return torch_enter_stream(stream, unused);
  END_HANDLE_TH_ERRORS
}

// Returns false if the accelerator's module may switch streams in some other way.
bool wrap_stream_switches() {
  const py::object torch = py::module_::import("torch"), native = torch.attr("_C");
  const py::object accelerator = torch.attr("accelerator");
  if (!accelerator.attr("is_available")().cast<bool>()) {
    return true;
  }
  const auto type = accelerator.attr("current_accelerator")().attr("type").cast<std::string>();
  const std::string own_name = "_" + type + "_setStream";
  for (const char* name : {own_name.c_str(), "_accelerator_setStream"}) {
    if (const py::object set = py::getattr(native, name, py::none()); !set.is_none()) {
      native.attr(name) = py::cpp_function(
          [set](const py::args& args, const py::kwargs& kwargs) {
            note_stream_switch();
            return set(*args, **kwargs);
          },
          py::name(name));
    }
  }
  torch_enter_stream =
      compat::replace_method("Stream", "__enter__", METH_NOARGS, enter_stream_noted);
  const py::object common = accelerator.attr("set_stream");
  return (torch_enter_stream != nullptr || !py::hasattr(native.attr("Stream"), "__enter__")) &&
         (py::hasattr(native, own_name.c_str()) ||
          py::getattr(torch.attr("get_device_module")(), "set_stream", common).is(common));
}

}  // namespace

std::shared_ptr<void> watch_streams() {
  if (static bool are_wrapped = false;
      !std::exchange(are_wrapped, true) && !wrap_stream_switches()) {
    note_stream_switch();
  }
  auto lease = watched_streams().lease.lock();
  if (!lease) {
    watched_streams().lease = lease = std::make_shared<StreamLease>();
    note_uses_if_needed();
  }
  return lease;
}

void wait_for_users(const c10::Storage& storage) {
  auto& all = watched_streams();
  if (!all.were_switched || storage.device_type() == c10::kCPU) {
    return;
  }
  StreamUses uses;
  {
    const std::scoped_lock lock(all.mutex);
    if (const auto found = all.uses.find(storage.unsafeGetStorageImpl()); found != all.uses.end()) {
      uses = std::move(found->second);
      all.uses.erase(found);
    }
  }
  if (uses.address == compat::peek_data_ptr(*storage.unsafeGetStorageImpl()).get()) {
    for (const c10::Stream stream : uses.streams) {
      wait_for_stream(current_stream(storage.device()), stream);
      keep_for_stream(storage, stream);  // torch does not say which stream allocated it.
    }
  }
}

}  // namespace tse::offload
