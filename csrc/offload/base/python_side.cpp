#include "python_side.h"

#include <torch/csrc/Device.h>

namespace tse::offload {
namespace {

// For the names that every save needs, which are made once and never freed.
template <typename... Names>
std::array<py::handle, sizeof...(Names)> lasting(Names... names) {
  return {interned(names).release()...};
}

template <typename Result>
Result attribute_of(const py::object& object, const char* name) {
  return object.attr(interned(name)).cast<Result>();
}

template <typename... Arguments>
py::object call_method(const py::object& object, const char* name, Arguments&&... arguments) {
  return object.attr(interned(name))(std::forward<Arguments>(arguments)...);
}

Window window_of(const py::object& setup, const char* name) {
  const auto [nbytes, count] = attribute_of<std::pair<size_t, size_t>>(setup, name);
  return {nbytes, count};
}

// The owner and the pieces, as the disk takes them.
py::tuple to_python(HostBytes bytes) {
  py::list pieces;
  for (const auto& [data, nbytes] : bytes.pieces) {
    pieces.append(py::memoryview::from_memory(data, py::ssize_t(nbytes)));
  }
  const py::capsule owner(new std::shared_ptr<void>(std::move(bytes.owner)), [](void* held) {
    delete static_cast<std::shared_ptr<void>*>(held);
  });
  return py::make_tuple(owner, pieces);
}

}  // namespace

py::handle Stats::name_of(Reason reason) {
  static const auto names = lasting(
      "parameter",
      "in use",
      "newest",
      "fits",
      "small",
      "paused",
      "unsupported",
      "not owned",
      "disk not enabled",
      "not recomputable");
  return names[size_t(reason)];
}

void Stats::add(Total total, size_t nbytes) const {
  static const auto names = lasting("bytes_offloaded", "bytes_restored", "bytes_recomputed");
  const py::handle name = names[size_t(total)];
  totals_.attr(name) = py::getattr(totals_, name) + py::object(py::int_(nbytes));
}

void Stats::add_kept(Reason reason, int64_t nbytes) const {
  static const auto names = lasting("bytes_kept");
  const py::object kept = totals_.attr(names[0]);
  const py::handle key = name_of(reason);
  PyObject* before = PyDict_GetItem(kept.ptr(), key.ptr());
  nbytes += before == nullptr ? 0 : py::handle(before).cast<int64_t>();
  if (nbytes != 0) {
    PyDict_SetItem(kept.ptr(), key.ptr(), py::int_(nbytes).ptr());
  } else if (before != nullptr) {
    PyDict_DelItem(kept.ptr(), key.ptr());
  }
}

double Stats::stall_seconds() const {
  static const auto names = lasting("stall_seconds");
  const py::error_scope keeps_the_current_exception;
  const double seconds = PyFloat_AsDouble(py::getattr(totals_, names[0], py::float_(0.0)).ptr());
  PyErr_Clear();  // The user may have put anything there, and a destructor may be asking.
  return seconds;
}

int64_t Stats::failed_write_bytes() const {
  const auto kept = attribute_of<py::object>(totals_, "bytes_kept");
  return call_method(kept, "get", "write failed", 0).cast<int64_t>();
}

bool PyRead::has_succeeded() const {
  return call_method(job, "has_succeeded").cast<bool>();
}

bool PySpill::is_done() const {
  return call_method(spill, "is_done").cast<bool>();
}

void PySpill::finish() const {
  call_method(spill, "finish");
}

PyRead PySpill::start_read(HostBytes target, const py::object& wait_for_device) const {
  return {call_method(spill, "start_read", to_python(std::move(target)), wait_for_device)};
}

void PySpill::finish_read(const PyRead& read) const {
  call_method(spill, "finish_read", read.job);
}

PySpill PyDisk::write(HostBytes source, const py::object& wait_for_device) const {
  return {call_method(disk, "write", to_python(std::move(source)), wait_for_device)};
}

double PyDisk::seconds_per_byte() const {
  return call_method(disk, "seconds_per_byte").cast<double>();
}

std::pair<std::optional<size_t>, size_t> PyLimit::begin_step(size_t used_bytes) const {
  return call_method(limit, "begin_step", used_bytes)
      .cast<std::pair<std::optional<size_t>, size_t>>();
}

bool PyLimit::is_worth_a_warning(size_t peak_bytes, size_t limit_bytes) const {
  return call_method(limit, "is_worth_a_warning", peak_bytes, limit_bytes).cast<bool>();
}

void PyLimit::warn_of_miss(const py::dict& step) const {
  call_method(limit, "warn_of_miss", step);
}

PySetup::PySetup(py::object setup)
    : stats(attribute_of<py::object>(setup, "stats")),
      min_bytes(attribute_of<size_t>(setup, "min_bytes")),
      keep_bytes(attribute_of<size_t>(setup, "keep_bytes")),
      disk_window(window_of(setup, "disk_window")),
      accelerator_window(window_of(setup, "accelerator_window")),
      is_budget(!attribute_of<py::object>(setup, "make_limit").is_none()),
      offloads(attribute_of<bool>(setup, "offload")),
      recomputes(attribute_of<bool>(setup, "recompute")),
      pins(attribute_of<bool>(setup, "pin_memory")),
      uses_streams(attribute_of<bool>(setup, "use_streams")),
      has_block_pool(attribute_of<bool>(setup, "block_pool")),
      is_cpu_only(attribute_of<bool>(setup, "is_cpu_only")),
      setup_(std::move(setup)) {}

void PySetup::begin_block() const {
  call_method(setup_, "begin_block");
}

bool PySetup::serves(c10::Device device) const {
  return call_method(setup_, "serves", device).cast<bool>();
}

PyLimit PySetup::limit_on(c10::Device device) const {
  return {call_method(setup_, "make_limit", device)};
}

AllocatorCounts PySetup::allocator_counts(c10::Device device) const {
  const auto [current, peak, total, reserved, stranded, failures, allocations] =
      call_method(setup_, "allocator_counts", device).cast<std::array<int64_t, 7>>();
  return {current, peak, total, reserved, stranded, failures, allocations};
}

PyDisk PySetup::cpu_disk() const {
  return {call_method(setup_, "cpu_disk")};
}

PyDisk PySetup::overflow_disk() const {
  return {call_method(setup_, "overflow_disk")};
}

size_t PySetup::host_limit_bytes() const {
  return call_method(setup_, "host_limit_bytes").cast<size_t>();
}

size_t PySetup::data_bytes(const at::Tensor& tensor) const {
  return call_method(setup_, "data_bytes", tensor).cast<size_t>();
}

std::vector<at::Tensor> movable_parts(const at::Tensor& tensor) {
  if (!tensor.key_set().has(c10::DispatchKey::Python)) {
    return {};
  }
  const auto module = py::module_::import("torch_storage_ext._torch.autograd");
  return call_method(module, "movable_parts", tensor).cast<std::vector<at::Tensor>>();
}

}  // namespace tse::offload
