// One record for each saved storage.
#pragma once

#include <array>
#include <vector>

#include "offload/base/process.h"
#include "offload/torch/references.h"
#include "tier.h"

namespace tse::offload {

class Ledger;
class Record;
using Records = c10::SmallVector<std::shared_ptr<Record>, 1>;

// The states of a record, with the function that makes each transition. `Record::check_state`
// asserts what each one holds.
//
//     make            settle                         settle
//     ----> kShared ---------> kIdle or kFixed <--------------> kExpected
//            ^   ^     load       |        |                        |
//            |   '----------------|--------|------------------------'
//            |                    |        |  leave_for(rebuilder), or release
//            |    leave_for(tier),|        '--------> kDropped ---.
//            |    or release      v                               |
//            |                  kAway <--- forget --- kArriving   |
//            |                    | '---- prefetch ----^  |       |
//            '------- load -------'-----------------------'-------'
//
// `settle` releases a record at once if it can come back, and the running pass does not need it.
enum class State {
  kShared,    // Resident, and others may hold it too.
  kIdle,      // Resident, and free to leave.
  kExpected,  // Resident, and a running backward pass is about to read it.
  kFixed,     // Resident for good: dropping it would free nothing, or would not be safe.
  kAway,      // In its copy, or on the way there.
  kArriving,  // Being prefetched from its copy.
  kDropped,   // Nowhere. Its rebuilder computes it again.
};
constexpr size_t kStates = size_t(State::kDropped) + 1;

// A way to compute one record's storage from those of others.
class Rebuilder {
 public:
  virtual ~Rebuilder() = default;
  virtual Arrival rebuild() = 0;
  // The records that it reads.
  virtual Records sources() const = 0;
  // The most memory that `rebuild` needs at once, with its result and without its sources.
  virtual size_t working_bytes() const = 0;
  virtual double seconds() const = 0;
};

// What another part of the engine knows about a record. Only that part reads or writes it.
class Attachment {
 public:
  enum Slot { kForRebuilding, kForTheReport, kSlots };

  virtual ~Attachment() = default;
  // Everybody else has let go of the storage.
  virtual void on_sole_owner(Record& /*record*/) {}
  virtual void on_release(Record& /*record*/) {}
  // The record is about to die, and a second run of its region will take its place.
  virtual void on_forgone(Record& /*record*/) {}
  // The storage is about to go to a reader who may write to it.
  virtual void on_surrender(Record& /*record*/) {}
};

// When the running backward pass reads a record. Places are those in the order of its nodes.
struct Need {
  struct Progress {
    size_t place = 0;    // Of the current node.
    size_t horizon = 0;  // Of the last node whose records are expected.
  };

  std::optional<size_t> next_place() const {
    const auto next =
        std::lower_bound(places.begin(), places.end(), progress ? progress->place : SIZE_MAX);
    return next == places.end() ? std::nullopt : std::optional(*next);
  }
  bool is_expected() const {
    const auto next = next_place();
    return next && *next <= progress->horizon;
  }

  std::shared_ptr<const Progress> progress;
  c10::SmallVector<size_t, 2> places;  // Sorted.
};

// One storage that autograd has saved, however many times. Autograd owns the record through the
// saved tensors, and the record owns its bytes, so a graph takes its memory and its files with it.
//
// Note [Sole ownership]
// ~~~~~~~~~~~~~~~~~~~~~
// A storage leaves only when its record is all that holds it. Before that, a copy would free
// nothing, so parameters, buffers, inputs and caches stay, with no list of them. After that, nobody
// can save it again or write to it, so it is copied once. Leaving is
// just dropping our reference. Were the count ever wrong, memory would stay in use, but none would
// be freed under its user.
//
// Note [Handing a storage back]
// ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
// Whoever gets a storage back may write to it with no version bump, resize it, share it or free it.
// So before it is handed to such a reader, it becomes the only truth: its copy is dropped, which
// stops any transfer that is reading it, and so is its rebuilder. Those that read it get a clone.
// If it leaves again, it is copied again. The one reader that is trusted to do none of these things
// is a built-in backward formula that records no graph.
//
// Nothing counts reads either, since a save may be read never, once or many times. A storage that
// was handed back is watched like a new one, and goes when it is ours alone again and the running
// backward pass has no node left that saved it.
class Record : public std::enable_shared_from_this<Record> {
 public:
  static std::shared_ptr<Record> make(std::shared_ptr<Ledger> ledger, const c10::Storage& storage);
  // The record that holds this very storage, if there is one.
  static std::shared_ptr<Record> holding(const c10::Storage& storage);
  // Records, and whatever is evicted beside them, are numbered in the order that they were made.
  static int64_t next_number();

  Record(std::shared_ptr<Ledger> owner, size_t size);
  ~Record();

  State state() const {
    return state_;
  }
  bool is_resident() const {
    return state_ < State::kAway;
  }
  bool is_sole_owner() const {
    return storage_ && compat::is_held_only_by(*storage_.unsafeGetStorageImpl(), 1);
  }
  // See `Claim`.
  bool is_claimed() const {
    return is_claimed_;
  }
  // Whether it has dropped its storage at least once.
  bool has_left() const {
    return has_left_;
  }
  // How many reads are listed for it.
  size_t listings() const {
    return listings_;
  }
  // Each of these three may be null.
  const c10::Storage& storage() const {
    return storage_;
  }
  const std::shared_ptr<Copy>& copy() const {
    return copy_;
  }
  const std::shared_ptr<Rebuilder>& rebuilder() const {
    return rebuilder_;
  }

  // Null until `attach` has been called for the type.
  template <typename T>
  T* attached() const {
    return static_cast<T*>(attachments_[T::kSlot].get());
  }
  template <typename T>
  T& attach() {
    auto& slot = attachments_[T::kSlot];
    return static_cast<T&>(*(slot ? slot : slot = std::make_unique<T>()));
  }

  // Gives a resident record that is ours alone the state that fits it now.
  void settle();
  // These three drop the storage of an idle record. The first needs a copy or a rebuilder from
  // before. The second returns the copy that it has begun, or null if another thread came first.
  void release();
  std::shared_ptr<Copy> leave_for(Tier& tier);
  void leave_for(std::shared_ptr<Rebuilder> rebuilder);
  // See `Attachment::on_forgone`.
  void forgo() {
    tell_attachments(&Attachment::on_forgone);
  }

  // Starts to bring back a record that is away. Returns false if that would have had to wait.
  bool prefetch();
  // Drops what was prefetched.
  void forget();
  // Brings the bytes back if they are not here, ready for the current stream.
  c10::Storage load();
  // `load` for a reader that is not trusted. See Note [Handing a storage back].
  c10::Storage surrender();

  const std::shared_ptr<Ledger> ledger;
  const size_t nbytes;
  const int64_t number;
  Need need;  // Only the schedule writes it.

 private:
  friend class Claim;
  friend class Ledger;

  void set_state(State state);
  void check_state() const;
  void hold(Arrival arrival);
  void watch();
  void tell_attachments(void (Attachment::*event)(Record&));

  State state_ = State::kShared;
  bool is_claimed_ = false, has_left_ = false;
  size_t listings_ = 0;  // Only the ledger writes it.
  c10::Storage storage_;
  decltype(Arrival::prepare_use) prepare_use_;
  std::shared_ptr<Copy> copy_;
  std::shared_ptr<Rebuilder> rebuilder_;
  std::array<std::unique_ptr<Attachment>, Attachment::kSlots> attachments_;
};

// The records, the sources of those that are dropped, and theirs in turn: all that loading touches.
Records with_sources(Records records);

// Gives one thread a record while its bytes move. See Note [The GIL is the lock].
class Claim {
 public:
  explicit Claim(Record& record);  // Waits for another thread's claim to end.
  ~Claim() {
    record_->is_claimed_ = false;
  }

 private:
  const std::shared_ptr<Record> record_;
};

}  // namespace tse::offload
