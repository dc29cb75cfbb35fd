#include "weight.h"

#include <c10/util/flat_hash_map.h>

#include "fork_safe_mutex.h"
#include "offload/torch/hooks.h"

namespace tse::offload {
namespace {

// A change needs both the GIL and the mutex, so either is enough for a lookup. A Weight's weak
// reference keeps its key from being used again.
struct AllWeights {
  ska::flat_hash_map<const c10::StorageImpl*, Weight*> by_storage;
};

auto& weights_by_storage() {
  static auto* all = new AllWeights;
  return all->by_storage;
}

class NoDeparture final : public Departure {
 public:
  explicit NoDeparture(bool has_left) : has_left_(has_left) {}
  bool is_done() override {
    return true;
  }
  void finish() override {}
  bool has_let_go() const override {
    return has_left_;
  }

 private:
  const bool has_left_;
};

}  // namespace

Weight::Weight(const c10::Storage& storage, Kind kind)
    : device(storage.device()),
      nbytes(storage.nbytes()),
      kind(kind),
      storage_(storage.getWeakStorageImpl()),
      address_(storage.data()),
      deleter_(storage.data_ptr().get_deleter()) {
  const std::lock_guard lock(fork_safe_mutex<AllWeights>());
  weights_by_storage()[storage.unsafeGetStorageImpl()] = this;
}

Weight::~Weight() {
  const std::lock_guard lock(fork_safe_mutex<AllWeights>());
  if (of(storage_._unsafe_get_target()) == this) {
    weights_by_storage().erase(storage_._unsafe_get_target());
  }
}

Weight* Weight::of(const c10::StorageImpl* storage) {
  const auto found = weights_by_storage().find(storage);
  return found == weights_by_storage().end() ? nullptr : found->second;
}

bool Weight::exists_for(const c10::StorageImpl* storage) {
  const std::lock_guard lock(fork_safe_mutex<AllWeights>());
  return of(storage) != nullptr;
}

void Weight::release() {
  is_released_ = true;  // It stays listed, so that streams still wait for its last copy.
}

c10::Storage Weight::live_storage() const {
  if (is_released_ || birthplace_.is_inherited()) {
    return {};
  }
  c10::Storage storage(storage_.lock());
  if (!storage || storage.nbytes() != nbytes || of(storage.unsafeGetStorageImpl()) != this) {
    return {};
  }
  const auto& memory = compat::peek_data_ptr(*storage.unsafeGetStorageImpl());
  return memory.get() == address_ && memory.get_deleter() == deleter_ ? storage : c10::Storage();
}

c10::DataPtr Weight::exchange_memory(const c10::Storage& storage, c10::DataPtr memory) {
  address_ = memory.get();
  deleter_ = memory.get_deleter();
  return compat::exchange_data_ptr(*storage.unsafeGetStorageImpl(), std::move(memory));
}

std::shared_ptr<Departure> Weight::no_departure(bool has_left) {
  return std::make_shared<NoDeparture>(has_left);
}

std::shared_ptr<Weight> Homes::manage(const c10::Storage& storage, Weight::Kind kind) {
  auto& impl = *storage.unsafeGetStorageImpl();
  if (Weight* known = Weight::of(&impl); known && known->is_alive()) {
    return known->shared_from_this();
  }
  const auto& memory = compat::peek_data_ptr(impl);
  if (memory.get() == nullptr || storage.nbytes() == 0) {
    return nullptr;
  }
  if (compat::is_copy_on_write(memory)) {
    impl.mutable_data();  // It gets memory of its own.
  }
  return make_weight(storage, kind);
}

}  // namespace tse::offload
