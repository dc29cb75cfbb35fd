#include "pinned_homes.h"

#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/llvmMathExtras.h>

#include "fork_safe_mutex.h"
#include "offload/torch/backends.h"
#include "pinned_weight.h"

namespace tse::offload {
namespace {

// Libraries choose their kernels by the alignment of an address, up to this.
constexpr size_t kHomeAlignmentBytes = 256;

size_t slot_bytes(size_t nbytes) {
  return (nbytes + kHomeAlignmentBytes - 1) / kHomeAlignmentBytes * kHomeAlignmentBytes;
}

using SizeCounts = std::map<size_t, size_t, std::greater<>>;

struct SlabFill {
  size_t slab_bytes;
  size_t used_bytes = 0;
  SizeCounts counts;

  double share() const {
    return double(used_bytes) / double(slab_bytes);
  }
};

// Takes the largest of the waiting sizes that fits, again and again.
SlabFill fill_slab(const SizeCounts& waiting, size_t slab_bytes) {
  SlabFill fill{slab_bytes, 0, {}};
  for (auto next = waiting.begin(); next != waiting.end();) {
    const auto [size, count] = *next;
    const size_t taken = std::min(count, (slab_bytes - fill.used_bytes) / size);
    fill.counts[size] = taken;
    fill.used_bytes += taken * size;
    next = waiting.lower_bound(std::min(size - 1, slab_bytes - fill.used_bytes));
  }
  return fill;
}

// The smallest slab that comes out nearly full, or else the fullest.
SlabFill choose_slab(const SizeCounts& waiting, size_t least_bytes) {
  const size_t smallest = c10::llvm::PowerOf2Ceil(std::max(waiting.begin()->first, least_bytes));
  SlabFill best = fill_slab(waiting, smallest);
  for (size_t size = 2 * smallest; best.share() < 15. / 16 && size <= 16 * smallest; size *= 2) {
    if (SlabFill fill = fill_slab(waiting, size); fill.share() > best.share()) {
      best = std::move(fill);
    }
  }
  return best;
}

void synchronize_device(c10::Device device) {
  c10::impl::getDeviceGuardImpl(device.type())->synchronizeDevice(device.index());
}

}  // namespace

struct PinnedHomes::Slab {
  Slab(c10::Device on, size_t nbytes) : device(on) {
    const OwnOps own;
    const c10::DeviceGuard on_device(device);  // Pinning makes a context on the current device.
    const py::gil_scoped_release no_gil;
    const auto options = at::TensorOptions(at::kByte).pinned_memory(true);
    memory = std::move(at::empty({int64_t(nbytes)}, options).storage().mutable_data_ptr());
  }

  ~Slab() {
    if (!birthplace.is_inherited()) {
      try {
        const c10::DeviceGuard on_device(device);
        synchronize_device(device);  // The allocator knows nothing of the kernels that use it.
        memory.clear();
        compat::empty_pinned_cache(device.type());
      } catch (const c10::Error&) {
        // The device has failed, or the process is ending.
      }
    }
    (void)memory.release_context();
  }

  const c10::Device device;
  const Birthplace birthplace;
  c10::DataPtr memory;
};

// A DataPtr whose context is its address is one that torch can clone lazily, so each home's slab is
// looked up here. A home may be freed on any thread.
struct PinnedHomes::Living {
  static auto& slabs() {
    static auto* by_home = new std::unordered_map<void*, std::shared_ptr<Slab>>;
    return *by_home;
  }

  static void free(void* home) {
    std::unique_lock lock(fork_safe_mutex<Living>());
    const auto entry = slabs().extract(home);
    lock.unlock();
  }
};

PinnedHomes::PinnedHomes(c10::Device device, const std::vector<size_t>& sizes) : device_(device) {
  SizeCounts waiting;
  size_t waiting_bytes = 0;
  for (const size_t size : sizes) {
    if (size > 0) {
      ++waiting[slot_bytes(size)];
      waiting_bytes += slot_bytes(size);
    }
  }
  const size_t least_bytes = waiting_bytes / 1024;  // Small weights share their calls to pin.
  while (!waiting.empty()) {
    const SlabFill fill = choose_slab(waiting, std::min(least_bytes, waiting_bytes / 2));
    const auto slab = std::make_shared<PlannedSlab>(PlannedSlab{fill.slab_bytes, {}});
    size_t start = 0;
    for (const auto& [size, count] : fill.counts) {
      for (size_t i = 0; i < count; ++i, start += size) {
        slots_[size].push_back({slab, start});
      }
      if ((waiting[size] -= count) == 0) {
        waiting.erase(size);
      }
    }
    waiting_bytes -= fill.used_bytes;
    planned_bytes_ += fill.slab_bytes;
  }
}

void PinnedHomes::synchronize_once() {
  if (!has_synchronized_) {
    synchronize_device(device_);
    has_synchronized_ = true;
  }
}

c10::DataPtr PinnedHomes::allocate(size_t nbytes) {
  synchronize_once();
  auto& slots = slots_[slot_bytes(nbytes)];
  if (slots.empty()) {
    const size_t slab_bytes = c10::llvm::PowerOf2Ceil(slot_bytes(nbytes));
    slots.push_back({std::make_shared<PlannedSlab>(PlannedSlab{slab_bytes, {}}), 0});
  }
  const Slot slot = slots.front();
  slots.pop_front();
  auto slab = slot.slab->pinned.lock();
  if (!slab) {
    try {
      slot.slab->pinned = slab = std::make_shared<Slab>(device_, slot.slab->nbytes);
    } catch (...) {
      slots.push_front(slot);
      throw;
    }
  }
  void* home = static_cast<char*>(slab->memory.get()) + slot.start;
  const std::lock_guard lock(fork_safe_mutex<Living>());
  Living::slabs().emplace(home, std::move(slab));
  return {home, home, &Living::free, device_};
}

bool PinnedHomes::is_home(const c10::DataPtr& memory) {
  return memory.get_deleter() == &Living::free;
}

std::shared_ptr<Weight> PinnedHomes::make_weight(const c10::Storage& storage, Weight::Kind kind) {
  TORCH_CHECK(storage.device() == device_, "these homes are for ", device_);
  if (!storage.resizable()) {  // Another library or process has the address.
    return nullptr;
  }
  return std::make_shared<PinnedWeight>(storage, kind, shared_from_this());
}

}  // namespace tse::offload
