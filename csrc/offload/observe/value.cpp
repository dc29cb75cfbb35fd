#include "value.h"

#include <c10/util/flat_hash_map.h>

namespace tse::offload {
namespace {

// A value's watch keeps other storages from appearing at its key.
struct Tracked {
  ska::flat_hash_map<const c10::StorageImpl*, std::shared_ptr<Value>> values;
  size_t sweep_at = 0;
  int open_blocks = 0;
};

Tracked& tracked() {
  static auto* all = new Tracked;
  return *all;
}

// Removes the values of dead storages, and with `everything` the other values too.
void sweep_tracked(bool everything) {
  auto& all = tracked();
  std::vector<std::shared_ptr<Value>> removed;  // Destroyed last, as that can let other threads in.
  for (auto it = all.values.begin(); it != all.values.end();) {
    if (everything || it->second->watch.has_died()) {
      removed.push_back(std::move(it->second));
      it = all.values.erase(it);
    } else {
      ++it;
    }
  }
  if (everything) {
    all.values.shrink_to_fit();  // A sweep takes as long as the table is large.
  }
  all.sweep_at = 2 * all.values.size() + 64;
  for (const auto& value : removed) {
    // A record that is ours alone, but has not been seen to be yet, can still be sealed.
    if (const auto record = value->record.lock(); !record || !record->is_sole_owner()) {
      value->spoil();
    }
  }
}

}  // namespace

bool Value::is_intact() const {
  return !is_spoiled && (is_sealed || watch.is_untouched());
}

void Value::seal() {
  if (!is_sealed) {
    const bool intact = is_intact();
    const bool is_tracked = !is_spoiled;
    is_spoiled = !intact;
    is_sealed = true;
    watch = {};
    auto& values = tracked().values;
    if (const auto entry = values.find(key);
        is_tracked && entry != values.end() && entry->second.get() == this) {
      const auto last_reference = std::move(entry->second);
      values.erase(entry);
    }
  }
}

void Value::spoil() {
  is_spoiled = true;
  watch = {};
}

void begin_tracking() {
  ++tracked().open_blocks;
}

void end_tracking() {
  // Each second run of a region ends here, so this must not look at the values of an open block.
  if (--tracked().open_blocks == 0) {
    sweep_tracked(/*everything=*/true);
  }
}

std::shared_ptr<Value> track(const c10::Storage& storage) {
  if (tracked().values.size() >= tracked().sweep_at) {
    sweep_tracked(/*everything=*/false);
  }
  const auto* key = storage.unsafeGetStorageImpl();
  auto value = std::make_shared<Value>(Value{WriteWatch(storage), key, storage.nbytes()});
  if (const auto overwritten = std::exchange(tracked().values[key], value)) {
    overwritten->spoil();
  }
  return value;
}

std::shared_ptr<Value> tracked_value(const c10::Storage& storage) {
  const auto found = tracked().values.find(storage.unsafeGetStorageImpl());
  return found == tracked().values.end() ? nullptr : found->second;
}

}  // namespace tse::offload
