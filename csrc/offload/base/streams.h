// Small things that several parts of the engine do with an accelerator's streams.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/Storage.h>

namespace tse::offload {

inline c10::Stream current_stream(c10::Device device) {
  return c10::impl::getDeviceGuardImpl(device.type())->getStream(device);
}

// What `waiter` is given from now on runs after what `other` has been given so far.
inline void wait_for_stream(c10::Stream waiter, c10::Stream other) {
  if (waiter != other) {
    c10::Event reached(other.device_type());
    reached.record(other);
    reached.block(waiter);
  }
}

// Keeps the storage's memory from being used again until `stream` is done with it.
inline void keep_for_stream(const c10::Storage& storage, c10::Stream stream) {
  if (storage.device() == stream.device() && !stream.device().is_cpu()) {
    c10::impl::getDeviceGuardImpl(stream.device_type())
        ->recordDataPtrOnStream(storage.data_ptr(), stream);
  }
}

}  // namespace tse::offload
