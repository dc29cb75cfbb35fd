// Orders copies between an accelerator and the host against the work on that accelerator.
//
// Note [Ordering copies with compute]
// ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
// Copies run on a stream of their own, but their device memory is always allocated by a compute
// stream, whose allocator may hand it out again the moment that it is freed. Three waits make that
// safe, and none of them blocks the host:
//
// 1. A copy waits for the compute streams. On the way out, they wrote its source. On the way back,
//    they may still be using the memory that has just been allocated as its destination.
// 2. The compute streams wait for a copy before its device memory is dropped. torch does not say
//    which stream allocated a tensor, so on the way out this means every stream that has saved one.
//    A prefetch that nobody used may be last in a long queue, so there the allocator waits instead.
// 3. A stream waits for a copy before it uses the result. The result is then an ordinary tensor of
//    the stream that allocated it, free to outlive its backward node. Only use on another stream
//    needs `record_stream`.
//
// Host buffers need no waits between copies, as one stream runs them all in order.
#pragma once

#include <c10/core/Event.h>

#include "offload/base/process.h"
#include "offload/base/streams.h"
#include "pinned_pool.h"

namespace tse::offload {

using Streams = c10::SmallVector<c10::Stream, 2>;

// A copy that may still be running, and the device storage that it reads or writes.
struct Transfer {
  c10::Storage storage;
  std::shared_ptr<c10::Event> done;  // Null if the copy was blocking.
  Streams waiters;
  std::optional<c10::Stream> unused_on;  // The stream that runs a prefetch, until that is used.
  Birthplace birthplace;

  ~Transfer();  // The second wait.
};

// The third wait. It lets the current stream use a storage that `owner` allocated.
void prepare_use(const c10::Storage& storage, const c10::Event* filled, c10::Stream owner);

// One device's stream for copies. Without streams, each copy is done when its call returns.
class CopyStream {
 public:
  CopyStream(c10::Device device, bool use_streams);

  void note_compute_stream();

  std::shared_ptr<Transfer> copy_out(const c10::Storage& source, const HostBuffer& to);
  // The current stream must have just allocated the destination.
  std::shared_ptr<Transfer> copy_in(const c10::Storage& to, const HostBuffer& source);

  // A Python callable that blocks until the copies so far have finished with their host buffers.
  py::object idle_point();

  // The best rate among the copies that were timed, or 0 if none of them has ended.
  double seconds_per_byte();
  // The same, after it has waited for this copy out. It is still 0 without a stream for copies.
  double measure(const c10::Storage& source, const HostBuffer& to);

  bool has_own_stream() const {
    return stream_.has_value();
  }

  std::optional<c10::Stream> compute_stream() const {
    return has_streams_ ? std::optional(current_stream(device)) : std::nullopt;
  }

  const c10::Device device;

 private:
  struct EventPool;
  struct Timing {
    c10::Event began, ended;
    size_t nbytes;
  };

  std::shared_ptr<c10::Event> record(c10::Stream stream);
  std::shared_ptr<Transfer> copy(
      const c10::Storage& storage, const HostBuffer& buffer, bool out, Streams waiters);

  bool has_streams_ = true;
  std::optional<c10::Stream> stream_;
  Streams compute_streams_;
  std::shared_ptr<EventPool> events_;
  double seconds_per_byte_ = 0;
  size_t largest_timed_bytes_ = 0;
};

}  // namespace tse::offload
