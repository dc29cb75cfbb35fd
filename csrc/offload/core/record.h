// One record for each saved storage, and one ledger of them for each device.
#pragma once

#include <map>
#include <vector>

#include "offload/base/process.h"
#include "offload/base/torch_internals.h"
#include "offload/report/stats.h"
#include "tier.h"
#include "watchlist.h"

namespace tse::offload {

class Journal;
class Ledger;
class Ticket;
struct Value;

enum class State {
  kShared,    // Resident, and others may hold it too.
  kIdle,      // Resident, and free to leave.
  kExpected,  // Resident, and a running backward pass is about to read it.
  kFixed,     // Resident for good: dropping it would free nothing, or would not be safe.
  kAway,      // In its copy, or on the way there.
  kArriving,  // Being prefetched from its copy.
  kDropped,   // Nowhere. Its program rebuilds it.
};
constexpr size_t kStates = size_t(State::kDropped) + 1;

// A way to rebuild a storage from others. See recompute/program.h.
class Rebuilder {
 public:
  virtual ~Rebuilder() = default;
  virtual Arrival rebuild() = 0;
  // The records that it reads.
  virtual std::vector<std::shared_ptr<struct Record>> sources() const = 0;
  // The most memory that `rebuild` needs at once, with its result and without its sources.
  virtual size_t working_bytes() const = 0;
  virtual double seconds() const = 0;
};

// Dropped records that have to be rebuilt together, because each is computed from the one before.
struct Chain {
  size_t nbytes = 0;
  size_t length = 0;
};

// How far a backward pass has come, as the place of its current node in its order.
struct Progress {
  size_t place = 0;
};

// Rebuilders hold a source through this, so that a clone can take its place for all of them at
// once.
struct SourcePin {
  std::shared_ptr<struct Record> record;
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
// stops any transfer that is reading it, and so is its program. Programs that read it get a clone.
// If it leaves again, it is copied again. The one reader that is trusted to do none of these things
// is a built-in backward formula that records no graph.
//
// Nothing counts reads either, since a save may be read never, once or many times. A storage that
// was handed back is watched like a new one, and goes when it is ours alone again and the running
// backward pass has no node left that saved it.
struct Record : std::enable_shared_from_this<Record> {
  static constexpr int kUnranked = INT_MIN;

  static std::shared_ptr<Record> make(std::shared_ptr<Ledger> ledger, const c10::Storage& storage);
  // The record that holds this very storage, if there is one.
  static std::shared_ptr<Record> holding(const c10::Storage& storage);
  static int64_t newest_position();

  Record(std::shared_ptr<Ledger> owner, size_t size);
  ~Record();

  bool is_resident() const {
    return state < State::kAway;
  }
  bool can_come_back() const {
    return copy || rebuilder;
  }
  bool is_sole_owner() const {
    return storage && compat::is_held_only_by(*storage.unsafeGetStorageImpl(), 1);
  }
  // Whether a running backward pass has still to read it, and whether it will do so soon.
  bool is_needed() const {
    return progress && progress->place <= last_place;
  }
  bool is_expected() const {
    return progress && expected_until && progress->place <= *expected_until;
  }

  // Brings the bytes back if they are not here, ready for the current stream.
  c10::Storage load();
  // `load` for a reader that is not trusted. See Note [Handing a storage back].
  c10::Storage surrender();
  // Drops the storage, whose bytes must be able to come back.
  void release();
  // Drops what was prefetched.
  void forget();
  // Counts its bytes in `stats.bytes_kept` under this reason, in place of the last one.
  void count_as(std::optional<Reason> reason);

  const std::shared_ptr<Ledger> ledger;
  const size_t nbytes;
  const int64_t position;  // Records are numbered in the order that they were made.

  State state = State::kShared;  // Only the ledger changes these two.
  int rank = kUnranked;
  c10::Storage storage;
  std::shared_ptr<Copy> copy;
  std::shared_ptr<Rebuilder> rebuilder;
  std::optional<Reason> kept_as;
  std::shared_ptr<Ticket> ticket;  // Null if no forward pass has saved it.
  bool has_left = false;           // It has dropped its storage at least once.
  bool is_claimed = false;         // See `Claim`.

  // Set by the prefetcher. Places are those in the order of the running backward pass.
  std::shared_ptr<const Progress> progress;
  size_t last_place = 0;                 // Of the last node that needs it.
  std::optional<size_t> expected_until;  // It is not to leave before the pass is beyond this place.

  // For recomputation.
  std::shared_ptr<Value> value;      // What the storage holds, while that is known.
  std::weak_ptr<SourcePin> pin;      // Alive while programs read this record.
  std::shared_ptr<Record> stand_in;  // A smaller source that is held so that this can be dropped.
  bool is_stand_in = false;          // Autograd never saved it.
  Chain dependents;                  // The most that is rebuilt at once from this record.

 private:
  void hold(Arrival arrival);
  void watch();

  decltype(Arrival::prepare_use) prepare_use_;
};

using Records = c10::SmallVector<std::shared_ptr<Record>, 1>;

// The record, and if it is dropped its sources, and theirs in turn: all that loading it touches.
std::vector<std::shared_ptr<Record>> with_sources(std::vector<std::shared_ptr<Record>> records);

// Gives one thread a record while its bytes move. See Note [The GIL is the lock].
class Claim {
 public:
  explicit Claim(Record& record);  // Waits for another thread's claim to end.
  ~Claim() {
    record_->is_claimed = false;
  }

 private:
  const std::shared_ptr<Record> record_;
};

// Counts one device's records by state, and keeps the idle ones in the order of their rank and age.
// It holds no record alive, and decides nothing.
class Ledger {
 public:
  using Key = std::pair<int, int64_t>;  // A rank and a position.
  using Saves = std::multimap<compat::NodeKey, Record*>;

  Ledger(c10::Device on, Stats totals, Reason idle_reason);

  size_t bytes(State state) const {
    return bytes_[size_t(state)];
  }
  size_t absent_bytes() const {
    return bytes(State::kAway) + bytes(State::kDropped);
  }
  size_t resident_bytes() const {
    return bytes(State::kShared) + bytes(State::kIdle) + bytes(State::kExpected) +
           bytes(State::kFixed) + bytes(State::kArriving);
  }

  void set_state(Record& record, State state);
  void set_rank(Record& record, int rank);

  // The first idle record at or after `key`, and the last one of all. Null if there is none.
  std::shared_ptr<Record> idle_from(Key key = {Record::kUnranked, 0}) const;
  std::shared_ptr<Record> last_idle() const;

  // Finds the shared records that others have let go of, and settles them.
  void collect(size_t extra_scans = 0);
  // Gives a resident record that is ours alone the state that fits it now.
  void settle(Record& record);

  const c10::Device device;
  const Stats stats;
  const std::shared_ptr<Journal> journal;
  const Birthplace birthplace;
  Saves saves;  // Which node saved which record.
  size_t stand_in_bytes = 0;
  int64_t releases = 0;  // How often a record has dropped its storage.

 private:
  friend struct Record;
  void enter(Record& record);
  void leave(Record& record);

  const Reason idle_reason_;
  std::array<size_t, kStates> bytes_{};
  std::map<Key, Record*> idle_;
  Watchlist<Record> shared_;
};

}  // namespace tse::offload
