// Notices writes to a storage, before they happen.
//
// Note [The write barrier]
// ~~~~~~~~~~~~~~~~~~~~~~~~
// A watched storage carries a callback that torch runs when anybody asks for a writable address: a
// kernel, `data_ptr()`, NumPy or DLPack, on any thread. Two calls go round it, so we wrap them:
// `UntypedStorage.resize_`, and `_lazy_clone`, which needs the callback's place for itself. No
// barrier can see a write through an address that was taken before it was set.
//
// Many kernels ask for a writable address only to read, so what it means depends on who asks. See
// `Intent`. Before torch 2.13 there is no barrier, and only announced writes are known.
#pragma once

#include "raw_tensors.h"

namespace tse::offload {

// What it means if this thread asks for a writable address.
enum class Intent {
  kWrite,
  kTouch,  // A kernel that we cannot see into is running. Most likely it only reads.
  kRead,   // An op that is known to be pure is running, and it has announced what it writes.
};

// Sets this thread's intent, and returns the one before. With no other set, it is `kWrite`.
Intent exchange_intent(Intent intent);

// A range of a storage's bytes as they were, whatever is written there later.
class PreservedBytes {
 public:
  // The original, or the copy that was taken before a write. Null if the bytes were lost unseen.
  Snapshot bytes() const;

 private:
  friend struct WatchedStorage;
  friend class WriteWatch;

  std::shared_ptr<struct WatchedStorage> watched_;
  c10::Storage original_;
  size_t start_, stop_, itemsize_;
  std::optional<c10::Stream> stream_;
  Snapshot copy_;
};

// Watches one storage from the time that it is made, and does not keep it alive. Any thread may use
// these, with or without the GIL.
class WriteWatch {
 public:
  WriteWatch() = default;
  explicit WriteWatch(const c10::Storage& storage);

  // Says that an op is about to write to the storage.
  static void announce_write(const c10::Storage& storage);
  // The listener is called before each write or touch of a watched storage, on the thread that
  // makes it and with no lock held. There is one listener, and it may give the storage other
  // memory.
  static void set_listener(void (*listener)(const c10::StorageImpl&));
  // Says that a module is about to take another tensor in place of one on the storage.
  static void announce_replacement(const c10::Storage& storage);
  // Whether a request for an address has ever counted as a write only because no op was known.
  static bool has_met_an_unseen_op();
  // Whether one of the storage's weak references is ours.
  static bool is_watched(const c10::Storage& storage);
  // Sets again the barriers that backward's kernels have taken down.
  static void restore_barriers();
  // How often `resize_` has freed a storage that was watched for its bytes, as FSDP does.
  static int64_t frees();

  // Null if it has died.
  c10::Storage storage() const;
  bool has_died() const;
  bool is_on(const c10::Storage& storage) const;
  // Whether it is certain that the storage is alive and holds the same bytes.
  bool is_untouched() const;
  // Whether a write has been seen. One that refills a freed storage is taken to restore it.
  bool was_written() const;
  bool was_replaced() const;

  // Says that `preserve` may be called.
  void mark_as_needed();
  // Null unless the storage is untouched. The bytes will be read on `stream`.
  std::shared_ptr<PreservedBytes> preserve(
      size_t start, size_t stop, size_t itemsize, c10::Stream stream) const;

 private:
  std::shared_ptr<struct WatchedStorage> watched_;
  uint64_t touches_ = 0, writes_ = 0, replacements_ = 0;
};

}  // namespace tse::offload
