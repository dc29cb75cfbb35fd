#include <pybind11/pybind11.h>
#include <torch/csrc/Storage.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "storage.h"
#include "torch_compat.h"

namespace tse {
namespace {

// Numbers storages in the order in which they are first asked about.
//
// The table is keyed by address, and each entry holds a weak reference. That keeps the StorageImpl
// struct allocated, though not its data, so no new storage can appear at an address in the table.
// Dead entries are swept whenever the table has doubled, which costs O(1) per call on average.
class StorageIds {
 public:
  uint64_t get(const c10::Storage& storage) {
    std::vector<WeakStorage> dead;  // Destroyed after unlocking: a destructor may run Python.
    const std::lock_guard<std::mutex> lock(mutex_);
    const c10::StorageImpl* key = storage.unsafeGetStorageImpl();
    if (const auto found = entries_.find(key); found != entries_.end()) {
      return found->second.id;
    }
    if (entries_.size() >= sweep_at_) {
      dead = sweep();
    }
    entries_.emplace(key, Entry{storage.getWeakStorageImpl(), ++last_id_});
    return last_id_;
  }

 private:
  using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;
  struct Entry {
    WeakStorage storage;
    uint64_t id;
  };
  static constexpr size_t kSmallestSweep = 256;

  std::vector<WeakStorage> sweep() {
    std::vector<WeakStorage> dead;
    for (auto it = entries_.begin(); it != entries_.end();) {
      if (it->second.storage.expired()) {
        dead.push_back(std::move(it->second.storage));
        it = entries_.erase(it);
      } else {
        ++it;
      }
    }
    sweep_at_ = std::max(kSmallestSweep, 2 * entries_.size());
    return dead;
  }

  std::mutex mutex_;
  std::unordered_map<const c10::StorageImpl*, Entry> entries_;
  size_t sweep_at_ = kSmallestSweep;
  uint64_t last_id_ = 0;
};

// On a torch where StorageIds would keep Python objects alive, the id is an attribute of the
// storage's Python object, which lasts as long as the storage. This is slower, and has to create
// that object.
uint64_t id_kept_on_python_object(const c10::Storage& storage) {
  const pybind11::gil_scoped_acquire gil;
  static uint64_t last_id = 0;
  const auto object = pybind11::reinterpret_steal<pybind11::object>(THPStorage_Wrap(storage));
  if (!object) {
    throw pybind11::error_already_set();
  }
  const pybind11::object attributes = object.attr("__dict__");
  return attributes.attr("setdefault")("_torch_storage_ext_id", ++last_id).cast<uint64_t>();
}

}  // namespace

uint64_t storage_id(const c10::Storage& storage) {
  if constexpr (compat::kWeakReferenceKeepsPythonObject) {
    return id_kept_on_python_object(storage);
  }
  static auto* ids = new StorageIds;  // Never destroyed: Python may be gone by then.
  return ids->get(storage);
}

}  // namespace tse
