#include "write_watch.h"

#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/Storage.h>
#include <torch/library.h>

#include <mutex>

#include "callers.h"
#include "hooks.h"
#include "nodes.h"
#include "offload/base/process.h"
#include "offload/base/streams.h"

#if __has_include(<pthread.h>)
#include <pthread.h>
#endif

namespace tse::offload {

// What all the watches of one storage share. Its weak reference keeps `impl` a valid struct.
struct WatchedStorage : std::enable_shared_from_this<WatchedStorage> {
  explicit WatchedStorage(const c10::Storage& storage)
      : weak(storage.getWeakStorageImpl()), impl(*storage.unsafeGetStorageImpl()) {}
  ~WatchedStorage();

  void set_barrier();
  bool is_guarded() const {
    return is_excused || (has_barrier && compat::write_barrier_stands(impl));
  }
  void before_change(Intent intent);

  const c10::weak_intrusive_ptr<c10::StorageImpl> weak;
  c10::StorageImpl& impl;
  uint64_t touches = 0, writes = 0;  // Each write is also a touch.
  uint64_t replacements = 0;
  bool has_barrier = false;
  bool is_excused = false;  // A pure op has taken the barrier down, and will put it back.
  bool is_needed = false, was_freed = false;
  std::vector<std::weak_ptr<PreservedBytes>> preserved;  // Those that have no copy yet.
};

namespace {

using WatchedList = std::vector<std::weak_ptr<WatchedStorage>>;

// A barrier's callback may run without the GIL, so this has a lock of its own. Nothing that takes
// the GIL may be done under it, such as dropping a storage.
struct AllWatched {
  std::recursive_mutex mutex;
  ska::flat_hash_map<const c10::StorageImpl*, WatchedStorage*> by_storage;
  WatchedList touched;
  std::atomic<bool> has_touched = false, has_met_an_unseen_op = false;
  std::atomic<int64_t> frees = 0;
  std::atomic<void (*)(const c10::StorageImpl&)> listener = nullptr;
};

AllWatched& all_watched() {
  static auto* all = [] {
#if __has_include(<pthread.h>)
    pthread_atfork(
        [] { all_watched().mutex.lock(); },
        [] { all_watched().mutex.unlock(); },
        [] { new (&all_watched().mutex) std::recursive_mutex; });  // Its owner is not in the child.
#endif
    return new AllWatched;
  }();
  return *all;
}

using WatchLock = std::lock_guard<std::recursive_mutex>;

thread_local Intent thread_intent = Intent::kWrite;
thread_local WatchedList excused_here;

std::shared_ptr<WatchedStorage> find_watched(const c10::StorageImpl* storage) {
  const WatchLock lock(all_watched().mutex);
  const auto found = all_watched().by_storage.find(storage);
  return found == all_watched().by_storage.end() ? nullptr : found->second->weak_from_this().lock();
}

void set_barriers(WatchedList& list) {
  const WatchLock lock(all_watched().mutex);
  for (const auto& each : std::exchange(list, {})) {
    if (const auto watched = each.lock()) {
      watched->set_barrier();
    }
  }
}

// No observer runs in backward. There, a formula only reads what it was given, and a custom
// backward's own kernels are unknown. An op that Python code calls may well be a write.
Intent intent_in_backward() {
  const auto node = torch::autograd::get_current_node();
  if (!node) {
    return Intent::kWrite;
  }
  if (!compat::is_inside_a_kernel()) {
    return compat::is_built_in(*node) ? Intent::kWrite : Intent::kTouch;
  }
  const py::gil_scoped_acquire gil;
  return compat::autograd_is_the_caller() ? Intent::kTouch : Intent::kWrite;
}

void on_barrier(c10::StorageImpl* storage) {
  if (const auto watched = find_watched(storage)) {
    const Intent intent = thread_intent == Intent::kWrite ? intent_in_backward() : thread_intent;
    if (intent == Intent::kWrite) {
      all_watched().has_met_an_unseen_op = true;
    }
    watched->before_change(intent);
  }
}

PyCFunction torch_resize = nullptr;

PyObject* resize_watched(PyObject* self, PyObject* size) {
  HANDLE_TH_ERRORS
  if (const auto watched = find_watched(THPStorage_Unpack(self).unsafeGetStorageImpl())) {
    watched->before_change(Intent::kTouch);
    if (PyLong_Check(size) && PyObject_Not(size)) {
      const WatchLock lock(all_watched().mutex);
      watched->was_freed = true;
      all_watched().frees += watched->is_needed;
    }
  }
  return torch_resize(self, size);
  END_HANDLE_TH_ERRORS
}

void lazy_clone_watched(
    const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const auto& source = torch::jit::peek(*stack, 0, op.schema().arguments().size()).toTensor();
  if (const auto watched = find_watched(storage_under(source).unsafeGetStorageImpl())) {
    watched->before_change(Intent::kWrite);  // No write can be seen from now on.
    const WatchLock lock(all_watched().mutex);
    if (std::exchange(watched->has_barrier, false)) {
      compat::clear_write_barrier(watched->impl);
    }
  }
  op.redispatchBoxed(
      keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect),
      stack);
}

void wrap_ways_round_the_barrier() {
  static std::atomic<bool> are_wrapped = false;
  if (!are_wrapped && !are_wrapped.exchange(true)) {
    const py::gil_scoped_acquire gil;
    torch_resize = compat::replace_method("StorageBase", "resize_", METH_O, resize_watched);
    if (compat::kHasWriteBarrier) {
      auto* library = new torch::Library(
          torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
      library->impl(
          "_lazy_clone", torch::CppFunction::makeFromBoxedFunction<&lazy_clone_watched>());
    }
  }
}

}  // namespace

Intent exchange_intent(Intent intent) {
  if (!excused_here.empty()) {
    set_barriers(excused_here);
  }
  if (thread_intent == Intent::kTouch) {
    WriteWatch::restore_barriers();
  }
  return std::exchange(thread_intent, intent);
}

WatchedStorage::~WatchedStorage() {
  const WatchLock lock(all_watched().mutex);
  auto& by_storage = all_watched().by_storage;
  // Another thread may have begun to watch the storage while this was dying.
  if (const auto entry = by_storage.find(&impl);
      entry != by_storage.end() && entry->second == this) {
    by_storage.erase(entry);
    if (has_barrier) {
      compat::clear_write_barrier(impl);
    }
  }
}

void WatchedStorage::set_barrier() {
  is_excused = false;
  if (!is_guarded()) {
    has_barrier = compat::set_write_barrier(impl, on_barrier);
  }
}

void WatchedStorage::before_change(Intent intent) {
  std::vector<std::shared_ptr<PreservedBytes>> copied;  // Dropped after the lock.
  auto& all = all_watched();
  if (const auto listener = all.listener.load(); listener && intent != Intent::kRead) {
    listener(impl);
  }
  const WatchLock lock(all.mutex);
  if (intent == Intent::kRead) {
    is_excused = true;
    return excused_here.push_back(weak_from_this());
  }
  for (; !preserved.empty(); preserved.pop_back()) {
    if (const auto& bytes = copied.emplace_back(preserved.back().lock());
        bytes && bytes->bytes().storage) {
      // On the stream of the replays, the copy comes after those that have read the original.
      const Intent outer = std::exchange(thread_intent, Intent::kRead);
      const auto restores_intent = c10::make_scope_exit([&] { thread_intent = outer; });
      const c10::Stream writer = current_stream(bytes->stream_->device());
      const c10::StreamGuard on_stream(*bytes->stream_);
      bytes->copy_ = Snapshot::of(bytes->original_, bytes->start_, bytes->stop_, bytes->itemsize_);
      wait_for_stream(writer, *bytes->stream_);
    }
  }
  ++touches;
  writes += intent == Intent::kWrite;
  if (intent == Intent::kTouch) {
    all.touched.push_back(weak_from_this());
    all.has_touched = true;
  }
}

Snapshot PreservedBytes::bytes() const {
  const WatchLock lock(all_watched().mutex);
  if (copy_.storage) {
    return copy_;
  }
  const bool is_there = watched_->is_guarded() && original_.nbytes() >= stop_;
  return is_there ? Snapshot{original_, int64_t(start_ / itemsize_)} : Snapshot{};
}

WriteWatch::WriteWatch(const c10::Storage& storage) {
  wrap_ways_round_the_barrier();
  const WatchLock lock(all_watched().mutex);
  WatchedStorage*& entry = all_watched().by_storage[storage.unsafeGetStorageImpl()];
  if (entry == nullptr || !(watched_ = entry->weak_from_this().lock())) {
    watched_ = std::make_shared<WatchedStorage>(storage);
    watched_->has_barrier = entry != nullptr && entry->has_barrier;
    entry = watched_.get();
  }
  if (!watched_->is_excused) {
    watched_->set_barrier();
  }
  touches_ = watched_->touches;
  writes_ = watched_->writes;
  replacements_ = watched_->replacements;
}

void WriteWatch::announce_write(const c10::Storage& storage) {
  if (const auto watched = find_watched(storage.unsafeGetStorageImpl())) {
    watched->before_change(Intent::kWrite);
  }
}

void WriteWatch::set_listener(void (*listener)(const c10::StorageImpl&)) {
  all_watched().listener = listener;
}

void WriteWatch::announce_replacement(const c10::Storage& storage) {
  if (const auto watched = find_watched(storage.unsafeGetStorageImpl())) {
    const WatchLock lock(all_watched().mutex);
    ++watched->replacements;
  }
}

bool WriteWatch::has_met_an_unseen_op() {
  return all_watched().has_met_an_unseen_op;
}

bool WriteWatch::is_watched(const c10::Storage& storage) {
  return find_watched(storage.unsafeGetStorageImpl()) != nullptr;
}

void WriteWatch::restore_barriers() {
  if (auto& all = all_watched(); all.has_touched && all.has_touched.exchange(false)) {
    set_barriers(all.touched);
  }
}

int64_t WriteWatch::frees() {
  return all_watched().frees;
}

c10::Storage WriteWatch::storage() const {
  return watched_ ? c10::Storage(watched_->weak.lock()) : c10::Storage();
}

bool WriteWatch::has_died() const {
  return !watched_ || watched_->weak.expired();
}

bool WriteWatch::is_on(const c10::Storage& storage) const {
  return watched_ && &watched_->impl == storage.unsafeGetStorageImpl();
}

bool WriteWatch::is_untouched() const {
  if (!watched_) {
    return false;
  }
  const WatchLock lock(all_watched().mutex);
  auto& impl = watched_->impl;
  const auto& data = compat::peek_data_ptr(impl);
  // Others may have the address of memory that is NumPy's, shared or mapped, or that NumPy was
  // given.
  const bool is_private =
      impl.resizable() && (!data.device().is_cpu() || data.get() == data.get_context());
  return !watched_->weak.expired() && watched_->touches == touches_ && watched_->is_guarded() &&
         is_private;
}

bool WriteWatch::was_written() const {
  const WatchLock lock(all_watched().mutex);
  return watched_ && watched_->writes != writes_ && !watched_->was_freed;
}

bool WriteWatch::was_replaced() const {
  const WatchLock lock(all_watched().mutex);
  return watched_ && watched_->replacements != replacements_ && !watched_->was_freed;
}

void WriteWatch::mark_as_needed() {
  const WatchLock lock(all_watched().mutex);
  watched_->is_needed = true;
}

std::shared_ptr<PreservedBytes> WriteWatch::preserve(
    size_t start, size_t stop, size_t itemsize, c10::Stream stream) const {
  const c10::Storage original = storage();
  std::vector<std::shared_ptr<PreservedBytes>> others;  // Dropped after the lock.
  const WatchLock lock(all_watched().mutex);
  if (!original || !is_untouched() || original.nbytes() < stop) {
    return nullptr;
  }
  // A recurrent layer reads one weight many times, and one copy serves all those readers.
  auto& preserved = watched_->preserved;
  preserved.erase(
      std::remove_if(
          preserved.begin(), preserved.end(), [](const auto& each) { return each.expired(); }),
      preserved.end());
  for (const auto& each : preserved) {
    const auto& other = others.emplace_back(each.lock());
    if (other && std::tie(other->start_, other->stop_, other->itemsize_, other->stream_) ==
                     std::tie(start, stop, itemsize, stream)) {
      return other;
    }
  }
  auto bytes = std::make_shared<PreservedBytes>();
  bytes->watched_ = watched_;
  bytes->original_ = original;
  std::tie(bytes->start_, bytes->stop_, bytes->itemsize_, bytes->stream_) =
      std::tie(start, stop, itemsize, stream);
  preserved.push_back(bytes);
  return bytes;
}

}  // namespace tse::offload
