#include "value.h"

#include <ATen/Parallel.h>

#include <cfenv>
#include <limits>
#include <unordered_map>

#include "checksum.h"
#include "observer.h"
#include "offload/base/raw_tensors.h"

namespace tse::offload {
namespace {

// Each entry has a weak reference, which keeps other storages from appearing at its address. A
// value gives that up once it is no longer tracked, or its storage could be taken for a CUDA
// graph's.
struct Tracked {
  std::unordered_map<const c10::StorageImpl*, std::shared_ptr<Value>> values;
  std::unordered_multimap<const c10::StorageImpl*, std::weak_ptr<OutsideInput>> outside;
  size_t sweep_at = 0;
  int open_blocks = 0;
};

Tracked& tracked() {
  static auto* all = new Tracked;
  return *all;
}

// Removes the entries of dead storages, and with `everything` the other values too.
void sweep_tracked(bool everything) {
  auto& all = tracked();
  std::vector<std::shared_ptr<Value>> removed;  // Destroyed last, as that can let other threads in.
  for (auto it = all.values.begin(); it != all.values.end();) {
    if (everything || it->second->storage.expired()) {
      removed.push_back(std::move(it->second));
      it = all.values.erase(it);
    } else {
      ++it;
    }
  }
  for (auto it = all.outside.begin(); it != all.outside.end();) {
    it = it->second.expired() ? all.outside.erase(it) : std::next(it);
  }
  all.sweep_at = 2 * (all.values.size() + all.outside.size()) + 64;
  for (const auto& value : removed) {
    // A record that is ours alone, but has not been seen to be yet, can still be sealed.
    if (const auto record = value->record.lock(); !record || !record->is_sole_owner()) {
      value->spoil();
      value->storage.reset();
    }
  }
}

const void* address_of(c10::StorageImpl& storage) {
  return compat::peek_data_ptr(storage).get();
}

bool flushes_denormals() {
  volatile float smallest = std::numeric_limits<float>::min();
  return smallest / 2 == 0;
}

}  // namespace

NumericSettings NumericSettings::now(c10::Device device) {
  const auto& context = at::globalContext();
  const auto bits = [](auto... flags) {
    uint64_t all = 0;
    ((all = 2 * all + flags), ...);
    return all;
  };
  return {
      {uint64_t(device.is_cpu() ? at::get_num_threads() : 0),
       device.is_cpu() && flushes_denormals(),
       uint64_t(device.is_cpu() ? std::fegetround() : 0),
       uint64_t(c10::get_default_dtype_as_scalartype()),
       bits(
           context.userEnabledMkldnn(), context.deterministicMkldnn(), context.userEnabledNNPACK()),
       context.deterministicAlgorithms(),
       compat::precision_settings(),
       bits(context.userEnabledCuDNN(), context.deterministicCuDNN(), context.benchmarkCuDNN())}};
}

const char* NumericSettings::difference(const NumericSettings& other, const OpInfo& op) const {
  static constexpr const char* kNames[] = {
      "torch.set_num_threads",
      "torch.set_flush_denormal",
      "the processor's rounding mode",
      "torch.set_default_dtype",
      "torch.backends.mkldnn",
      "torch.use_deterministic_algorithms",
      "the precision of matrix products",
      "torch.backends.cudnn"};
  // The last three only choose among the algorithms of BLAS and convolution libraries.
  const bool uses_library = op.arithmetic != OpInfo::Arithmetic::kNone || op.is_uncertain;
  const auto end = values.end() - (uses_library ? 0 : 3);
  const auto differing = std::mismatch(values.begin(), end, other.values.begin()).first;
  return differing == end ? nullptr : kNames[differing - values.begin()];
}

Snapshot Snapshot::of(const c10::Storage& original, size_t start, size_t stop, size_t itemsize) {
  const size_t nbytes = stop - start;
  const auto* first = static_cast<const char*>(original.data()) + start;
  const size_t offset = uintptr_t(first) % (original.device().is_cpu() ? 64 : 256) / itemsize;
  const size_t lead = offset * itemsize;
  const auto copy = allocate_storage(original.device(), lead + nbytes);
  if (original.device().is_cpu()) {
    std::copy_n(first, nbytes, static_cast<char*>(copy.mutable_data()) + lead);
  } else {
    const OwnOps own;
    byte_tensor(copy, lead, nbytes).copy_(byte_tensor(original, start, nbytes));
  }
  return {copy, int64_t(offset)};
}

c10::Storage OutsideInput::present() const {
  if (snapshot.storage) {
    return snapshot.storage;
  }
  const c10::Storage alive(storage.lock());
  const bool is_there = alive && !is_lost && alive.nbytes() >= stop &&
                        address_of(*alive.unsafeGetStorageImpl()) == address;
  return is_there ? alive : c10::Storage();
}

bool Value::is_intact() const {
  if (is_sealed || is_spoiled) {
    return !is_spoiled;
  }
  const auto alive = storage.lock();
  // Giving a storage to NumPy makes it fixed in size, which shows even with no barrier.
  return alive && alive->resizable() && alive->nbytes() == nbytes &&
         address_of(*alive) == address && compat::write_barrier_stands(*alive);
}

void Value::seal() {
  if (is_sealed) {
    return;
  }
  const bool intact = is_intact();
  spoil();
  is_spoiled = !intact;
  is_sealed = true;
  const auto entry = tracked().values.extract(storage._unsafe_get_target());
  storage.reset();
}

void Value::spoil() {
  if (const auto alive = is_spoiled ? nullptr : storage.lock()) {
    compat::clear_write_barrier(*alive);
  }
  is_spoiled = true;
}

void begin_tracking() {
  ++tracked().open_blocks;
}

void end_tracking() {
  sweep_tracked(/*everything=*/--tracked().open_blocks == 0);
}

std::shared_ptr<Value> track(const c10::Storage& storage) {
  if (tracked().values.size() + tracked().outside.size() >= tracked().sweep_at) {
    sweep_tracked(/*everything=*/false);
  }
  auto& impl = *storage.unsafeGetStorageImpl();
  auto value = std::make_shared<Value>(
      Value{storage.getWeakStorageImpl(), address_of(impl), storage.nbytes()});
  compat::set_write_barrier(impl);
  if (const auto overwritten = std::exchange(tracked().values[&impl], value)) {
    overwritten->storage.reset();
  }
  return value;
}

std::shared_ptr<Value> tracked_value(const c10::Storage& storage) {
  const auto found = tracked().values.find(storage.unsafeGetStorageImpl());
  return found == tracked().values.end() ? nullptr : found->second;
}

std::shared_ptr<OutsideInput> track_outside(const c10::Storage& storage, const Operand& operand) {
  auto input = std::make_shared<OutsideInput>(OutsideInput{
      storage.getWeakStorageImpl(),
      address_of(*storage.unsafeGetStorageImpl()),
      operand.start,
      operand.stop,
      c10::elementSize(operand.dtype),
      checksum(storage, operand.start, operand.stop)});
  tracked().outside.emplace(storage.unsafeGetStorageImpl(), input);
  return input;
}

size_t tracking_reference_count(const c10::Storage& storage) {
  const auto* key = storage.unsafeGetStorageImpl();
  const auto [first, last] = tracked().outside.equal_range(key);
  const auto is_live = [](const auto& entry) { return !entry.second.expired(); };
  return tracked().values.count(key) + std::count_if(first, last, is_live);
}

std::shared_ptr<Value> before_write(const c10::Storage& storage) {
  std::vector<std::shared_ptr<OutsideInput>> readers;
  for (auto [it, end] = tracked().outside.equal_range(storage.unsafeGetStorageImpl()); it != end;) {
    if (auto input = it->second.lock()) {
      readers.push_back(std::move(input));
    }
    it = tracked().outside.erase(it);
  }
  for (const auto& input : readers) {
    input->is_lost = true;
  }
  // A recurrent layer reads one weight many times, and one copy serves all those readers.
  std::map<std::array<size_t, 3>, std::pair<at::Tensor, Snapshot>> by_range;
  for (const auto& input : readers) {
    if (input->programs == 0 || storage.nbytes() < input->stop) {
      continue;
    }
    auto& [sums, snapshot] = by_range[{input->start, input->stop, input->itemsize}];
    if (!sums.defined()) {
      sums = checksum(storage, input->start, input->stop);
    }
    // If the bytes are gone already, this may be the write that puts them back, as FSDP's is.
    if (is_same_checksum(input->checksum, sums)) {
      if (!snapshot.storage) {
        snapshot = Snapshot::of(storage, input->start, input->stop, input->itemsize);
      }
      input->snapshot = snapshot;
    }
  }
  auto value = tracked_value(storage);
  const bool was_intact = value && value->is_intact();
  distrust(storage);
  return was_intact ? value : nullptr;
}

void distrust(const c10::Storage& storage) {
  if (const auto value = tracked_value(storage)) {
    value->spoil();
  }
}

}  // namespace tse::offload
