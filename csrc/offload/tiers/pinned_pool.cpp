#include "pinned_pool.h"

#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>

#include "offload/base/python_calls.h"
#include "offload/torch/backends.h"

namespace tse::offload {

std::shared_ptr<HostBuffer> PinnedPool::allocate(size_t nbytes) {
  while (!has_room_for(nbytes)) {
    grow(round_up(nbytes) - free_bytes_);
  }
  std::shared_ptr<HostBuffer> buffer(
      new HostBuffer{nbytes, {}}, [pool = shared_from_this()](HostBuffer* dead) {
        for (const auto& piece : dead->pieces) {
          pool->add_free(
              piece.slab.unsafeGetStorageImpl(), piece.start, pool->round_up(piece.nbytes));
        }
        delete dead;
      });
  while (nbytes > 0) {
    // The smallest extent that has the bytes, or else all of the largest.
    const auto fitting = by_size_.lower_bound({round_up(nbytes), nullptr, 0});
    const auto [size, slab, start] = fitting != by_size_.end() ? *fitting : *by_size_.rbegin();
    const size_t taken = std::min(size, round_up(nbytes));
    remove_free(slab, start, size);
    if (taken < size) {
      add_free(slab, start + taken, size - taken);
    }
    buffer->pieces.push_back({slabs_.at(slab), start, std::min(taken, nbytes)});
    nbytes -= std::min(taken, nbytes);
  }
  return buffer;
}

PinnedPool::~PinnedPool() {
  try {
    if (slabs_.empty() || !*pin_ || birthplace_.is_inherited() || compat::is_capturing(device_)) {
      return;
    }
    // torch keeps a freed slab until the stream that last copied it has passed the free.
    slabs_.clear();
    const c10::DeviceGuard on_device(device_);
    c10::impl::getDeviceGuardImpl(device_.type())->synchronizeDevice(device_.index());
    compat::empty_pinned_cache(device_.type());
  } catch (const std::exception&) {
    // The device has failed or the process is ending, and torch's cache has the slabs.
  }
}

void PinnedPool::grow(size_t missing_bytes) {
  constexpr size_t kMaxSlabBytes = 1 << 30;
  // All that is reserved is about to be in use, with the missing bytes on top.
  const size_t spare_bytes = (reserved_bytes_ + missing_bytes) / 6;
  size_t nbytes = granule_bytes_;
  while (2 * nbytes <= std::min(missing_bytes + spare_bytes, kMaxSlabBytes)) {
    nbytes *= 2;
  }
  const bool pin = *pin_;
  c10::Storage slab;
  try {
    const OwnOps own;
    const c10::DeviceGuard on_device(device_);  // Pinning makes a context on the current device.
    const py::gil_scoped_release no_gil;
    slab = at::empty({int64_t(nbytes)}, at::TensorOptions(at::kByte).pinned_memory(pin)).storage();
  } catch (const c10::Error& error) {
    if (!pin) {
      throw;
    }
    if (std::exchange(*pin_, false)) {
      const std::string cause = error.what_without_backtrace();
      warn(
          "could not pin host memory (" + cause.substr(0, cause.find('\n')) +
          "). Activations go to pageable memory instead, where copies do not overlap compute.");
    }
    return;
  }
  slabs_.emplace(slab.unsafeGetStorageImpl(), slab);
  reserved_bytes_ += nbytes;
  add_free(slab.unsafeGetStorageImpl(), 0, nbytes);
}

void PinnedPool::add_free(Slab slab, size_t start, size_t nbytes) {
  if (const auto next = by_place_.find({slab, start + nbytes}); next != by_place_.end()) {
    const size_t size = next->second;
    remove_free(slab, start + nbytes, size);
    nbytes += size;
  }
  if (const auto after = by_place_.lower_bound({slab, start}); after != by_place_.begin()) {
    const auto [place, size] = *std::prev(after);
    if (place.first == slab && place.second + size == start) {
      remove_free(slab, place.second, size);
      start = place.second;
      nbytes += size;
    }
  }
  by_place_.emplace(std::pair(slab, start), nbytes);
  by_size_.emplace(nbytes, slab, start);
  free_bytes_ += nbytes;
}

void PinnedPool::remove_free(Slab slab, size_t start, size_t nbytes) {
  by_place_.erase({slab, start});
  by_size_.erase({nbytes, slab, start});
  free_bytes_ -= nbytes;
}

}  // namespace tse::offload
