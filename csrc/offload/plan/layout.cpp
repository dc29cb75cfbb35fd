#include "layout.h"

#include <functional>
#include <set>

namespace tse::plan {
namespace {

struct Candidate {
  Stretch stretch;
  Sizes holes, records;
};

// What the records would take in new segments. Each goes to the smallest other hole that suits it.
size_t new_bytes_for(Candidate candidate, std::multiset<size_t> holes) {
  for (const size_t nbytes : candidate.holes) {
    holes.erase(holes.find(nbytes));
  }
  std::sort(candidate.records.begin(), candidate.records.end(), std::greater());
  size_t new_bytes = 0;
  for (const size_t nbytes : candidate.records) {
    if (const auto hole = holes.lower_bound(nbytes); hole != holes.end()) {
      holes.insert(*hole - nbytes);
      holes.erase(hole);
    } else {
      new_bytes += nbytes;
    }
  }
  return new_bytes;
}

}  // namespace

std::optional<Stretch> stretch_to_clear(
    const std::vector<Segment>& segments, size_t unreserved_bytes, size_t wanted_bytes) {
  using Use = Block::Use;
  std::vector<Candidate> candidates;
  std::multiset<size_t> holes;
  for (const Segment& segment : segments) {
    if (segment.size() == 1 && segment[0].use == Use::kFree) {
      continue;  // It can be released.
    }
    for (auto block = segment.begin(); block != segment.end();) {
      Candidate run{{block->address, 0}, {}, {}};
      const bool is_at_start = block == segment.begin();
      for (; block != segment.end() && block->use != Use::kPinned; ++block) {
        (block->use == Use::kFree ? run.holes : run.records).push_back(block->nbytes);
        run.stretch.nbytes += block->nbytes;
      }
      holes.insert(run.holes.begin(), run.holes.end());
      const bool is_whole = is_at_start && block == segment.end();
      const bool opens_a_hole =
          largest_of(run.holes) < wanted_bytes && wanted_bytes <= run.stretch.nbytes;
      if (!run.records.empty() && (is_whole || opens_a_hole)) {
        candidates.push_back(std::move(run));
      }
      block += block != segment.end();
    }
  }
  std::optional<Stretch> best;
  size_t best_gain_bytes = 0;
  for (const Candidate& each : candidates) {
    const size_t new_bytes = new_bytes_for(each, holes);
    const size_t gain_bytes = each.stretch.nbytes - new_bytes;
    if (new_bytes <= unreserved_bytes && gain_bytes > best_gain_bytes) {
      best = each.stretch;
      best_gain_bytes = gain_bytes;
    }
  }
  return best;
}

}  // namespace tse::plan
