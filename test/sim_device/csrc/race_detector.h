// Finds accesses to one block of memory that nothing orders.
//
// Note [A block belongs to its stream]
// A caching allocator hands a freed block straight to the next request on the same stream, and
// relies on that stream's order alone. Another stream may therefore touch a block only after all
// that its owner had queued at the allocation, and must be done, as the owner sees it, by the free
// (unless record_stream was called). Both rules are checked whether or not the block happens to be
// reused, so a report does not depend on the luck of sizes.
#pragma once

#include <bitset>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "timeline.h"

namespace sim {

using Reports = std::vector<std::string>;
using StreamSet = std::bitset<kStreams>;

struct Access {
  std::string_view op;
  std::optional<StreamIndex> stream;  // none for host code
  size_t begin_byte;
  size_t end_byte;
  bool writes;
  uint64_t position = 0;  // among the ops of its stream

  bool precedes(const Moment& moment) const {
    return position <= moment.ops[*stream];
  }

  bool conflicts_with(const Access& other) const {
    return (writes || other.writes) && begin_byte < other.end_byte && other.begin_byte < end_byte;
  }

  // Whatever conflicts with `other` conflicts with this access too.
  bool subsumes(const Access& other) const {
    return (writes || !other.writes) && begin_byte <= other.begin_byte &&
           other.end_byte <= end_byte;
  }

  std::string text() const {
    return c10::str(
        op,
        " on ",
        stream ? describe(*stream) : "the host",
        writes ? " writes" : " reads",
        " bytes [",
        begin_byte,
        ", ",
        end_byte,
        ")");
  }
};

// The accesses to one block, between its allocation and its free, that may still be running.
class AccessLog {
 public:
  // Pinned memory has no owner: the host may use a block again as soon as its copies have ended.
  AccessLog(std::optional<StreamIndex> owner, const Moment& allocated)
      : owner_(owner), allocated_(allocated) {}

  // Checks and logs an access that happens at `moment`.
  void add(Access access, const Moment& moment, const Moment& host, Reports& reports) {
    if (owner_ && access.stream != owner_ && !follows_allocation(moment)) {
      reports.push_back(
          c10::str(
              "unsafe reuse: ",
              access.text(),
              " of ",
              memory_name(),
              " without waiting for the work queued there before the allocation"));
    }
    for (const Access& earlier : accesses_) {
      if (earlier.conflicts_with(access) && !earlier.precedes(moment)) {
        reports.push_back(
            c10::str("race: ", access.text(), " of ", memory_name(), " while ", earlier.text()));
      }
    }
    if (!access.stream) {
      return;  // host code has finished before anything else is launched
    }
    std::erase_if(accesses_, [&](const Access& earlier) {
      return earlier.precedes(host) || (earlier.precedes(moment) && access.subsumes(earlier));
    });
    access.position = moment.ops[*access.stream];
    accesses_.push_back(access);
  }

  // See Note [A block belongs to its stream].
  void check_free(const Timeline& timeline, const StreamSet& recorded, Reports& reports) const {
    const Moment next_use = owner_ ? timeline.tail(*owner_) : timeline.host();
    for (const Access& access : accesses_) {
      if (!access.precedes(next_use) && !recorded[*access.stream]) {
        reports.push_back(
            c10::str("unsafe free: ", memory_name(), " is freed while ", access.text()));
      }
    }
  }

 private:
  bool follows_allocation(const Moment& moment) const {
    return std::ranges::equal(allocated_.ops, moment.ops, std::less_equal{});
  }

  std::string memory_name() const {
    return owner_ ? "memory allocated on " + describe(*owner_) : "pinned memory";
  }

  std::optional<StreamIndex> owner_;
  Moment allocated_;
  std::vector<Access> accesses_;
};

}  // namespace sim
