#include "copy_stream.h"

#include <c10/core/StreamGuard.h>

#include <algorithm>

#include "offload/base/python_calls.h"
#include "offload/torch/backends.h"
#include "offload/torch/raw_tensors.h"

namespace tse::offload {

// Making an event is dear, and one may be recorded again as soon as its waits have been queued.
struct CopyStream::EventPool {
  std::vector<std::unique_ptr<c10::Event>> spare;
  std::vector<std::unique_ptr<Timing>> timings;
  Birthplace birthplace;

  ~EventPool() {
    if (birthplace.is_inherited()) {  // Destroying an event would use the device.
      std::for_each(spare.begin(), spare.end(), [](auto& event) { (void)event.release(); });
      std::for_each(timings.begin(), timings.end(), [](auto& timing) { (void)timing.release(); });
    }
  }
};

namespace {

// torch's own caching allocators do, and those are the ones that keep its statistics. An allocator
// that the user has plugged in may ignore the call in silence.
bool honours_record_stream(c10::Device device) {
  try {
    return compat::allocator_counts(device).has_value();
  } catch (const c10::Error&) {
    return false;
  }
}

}  // namespace

Transfer::~Transfer() {
  if (!done || birthplace.is_inherited()) {
    return;
  }
  try {
    if (unused_on && honours_record_stream(storage.device())) {
      const OwnOps own;
      byte_tensor(storage, 0, storage.nbytes()).record_stream(*unused_on);
      return;
    }
    for (const auto& stream : waiters) {
      done->block(stream);
    }
  } catch (const c10::Error&) {
    // The device has failed, and its next op will say so.
  }
}

CopyStream::CopyStream(c10::Device on, bool use_streams)
    : device(on), events_(std::make_shared<EventPool>()) {
  try {
    const auto stream = c10::impl::getDeviceGuardImpl(device.type())->getNewStream(device, 0);
    record(stream);
    stream_ = use_streams ? std::optional(stream) : std::nullopt;
  } catch (const c10::Error&) {
    has_streams_ = false;
  }
}

void CopyStream::note_compute_stream() {
  const auto stream = compute_stream();
  if (stream && std::count(compute_streams_.begin(), compute_streams_.end(), *stream) == 0) {
    compute_streams_.push_back(*stream);
  }
}

std::shared_ptr<Transfer> CopyStream::copy_out(const c10::Storage& source, const HostBuffer& to) {
  note_compute_stream();
  return copy(source, to, /*out=*/true, compute_streams_);
}

std::shared_ptr<Transfer> CopyStream::copy_in(const c10::Storage& to, const HostBuffer& source) {
  const auto owner = compute_stream();
  return copy(to, source, /*out=*/false, owner ? Streams{*owner} : Streams{});
}

void prepare_use(const c10::Storage& storage, const c10::Event* filled, c10::Stream owner) {
  const auto stream = current_stream(owner.device());
  if (filled != nullptr) {
    filled->block(stream);
  }
  if (owner != stream) {
    const OwnOps own;
    byte_tensor(storage, 0, storage.nbytes()).record_stream(stream);
  }
}

py::object CopyStream::idle_point() {
  return make_callable([event = stream_ ? record(*stream_) : nullptr, on = device](const auto&) {
    // This stays the I/O thread's device. With any other current, CUDA would make a context there.
    c10::impl::getDeviceGuardImpl(on.type())->setDevice(on);
    if (event) {
      const py::gil_scoped_release no_gil;
      event->synchronize();
    }
    return py::none();
  });
}

double CopyStream::seconds_per_byte() {
  auto& timings = events_->timings;
  while (!timings.empty() && timings.front()->ended.query()) {
    const Timing& timing = *timings.front();
    const double rate = timing.began.elapsedTime(timing.ended) / 1e3 / double(timing.nbytes);
    seconds_per_byte_ = seconds_per_byte_ == 0 ? rate : std::min(seconds_per_byte_, rate);
    timings.erase(timings.begin());
  }
  return seconds_per_byte_;
}

double CopyStream::measure(const c10::Storage& source, const HostBuffer& to) {
  if (stream_) {
    copy_out(source, to);
    const py::gil_scoped_release no_gil;
    stream_->synchronize();
  }
  return seconds_per_byte();
}

std::shared_ptr<c10::Event> CopyStream::record(c10::Stream stream) {
  auto& spare = events_->spare;
  if (spare.empty()) {
    spare.push_back(std::make_unique<c10::Event>(device.type()));
  }
  spare.back()->record(stream);
  std::shared_ptr<c10::Event> event(spare.back().release(), [pool = events_](c10::Event* used) {
    pool->spare.emplace_back(used);
  });
  spare.pop_back();
  return event;
}

std::shared_ptr<Transfer> CopyStream::copy(
    const c10::Storage& storage, const HostBuffer& buffer, bool out, Streams waiters) {
  const OwnOps own;
  const auto copy_pieces = [&](bool non_blocking) {
    size_t start = 0;
    for (const auto& piece : buffer.pieces) {
      const auto on_host = byte_tensor(piece.slab, piece.start, piece.nbytes);
      const auto on_device = byte_tensor(storage, start, piece.nbytes);
      (out ? on_host : on_device).copy_(out ? on_device : on_host, non_blocking);
      start += piece.nbytes;
    }
  };
  for (const auto& compute : waiters) {
    const auto worker = stream_.value_or(current_stream(device));
    if (worker != compute) {
      record(compute)->block(worker);
    }
  }
  auto transfer = std::make_shared<Transfer>();
  transfer->storage = storage;
  if (!stream_) {
    const py::gil_scoped_release no_gil;
    copy_pieces(/*non_blocking=*/false);
    return transfer;
  }
  // Only a large copy shows the link's rate, so each new size is timed.
  const size_t nbytes = buffer.nbytes;
  std::unique_ptr<Timing> timing;
  if (out && nbytes > largest_timed_bytes_ + largest_timed_bytes_ / 4) {
    timing.reset(new Timing{
        {device.type(), compat::kTimedEvent}, {device.type(), compat::kTimedEvent}, nbytes});
    timing->began.record(*stream_);
    largest_timed_bytes_ = nbytes;
  }
  const c10::StreamGuard on_own_stream(*stream_);
  copy_pieces(/*non_blocking=*/true);
  transfer->done = record(*stream_);
  transfer->waiters = std::move(waiters);
  transfer->unused_on = out ? std::nullopt : stream_;
  if (timing) {
    timing->ended.record(*stream_);
    events_->timings.push_back(std::move(timing));
  }
  return transfer;
}

}  // namespace tse::offload
