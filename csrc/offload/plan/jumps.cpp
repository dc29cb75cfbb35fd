#include "jumps.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "constants.h"

namespace tse::plan {
namespace {

// At least 1.
double size_ratio(size_t a, size_t b) {
  return double(std::max<size_t>({a, b, 1})) / double(std::max<size_t>(std::min(a, b), 1));
}

template <typename Memories>
auto nearest_in_size(Memories& memories, size_t nbytes) {
  return std::min_element(memories.begin(), memories.end(), [&](const auto& a, const auto& b) {
    return size_ratio(a.site_bytes, nbytes) < size_ratio(b.site_bytes, nbytes);
  });
}

size_t saturated(double nbytes) {
  return size_t(std::min(nbytes, 0x1p60));
}

}  // namespace

void Jumps::begin_step() {
  recent_ = {};
  current_ = nullptr;
  largest_jump_bytes_ = 0;
  if (++steps_ % kRememberedSteps != 0) {
    return;
  }
  for (auto entry = by_context_.begin(); entry != by_context_.end();) {
    auto& memories = entry->second;
    const auto is_stale = [](const Memory& memory) { return memory.jump_bytes == 0; };
    memories.erase(std::remove_if(memories.begin(), memories.end(), is_stale), memories.end());
    for (Memory& memory : memories) {
      memory.earlier_jump_bytes = std::exchange(memory.jump_bytes, 0);
    }
    entry = memories.empty() ? by_context_.erase(entry) : std::next(entry);
  }
}

void Jumps::learn(const Peak& jump) {
  if (current_ == nullptr) {
    return;
  }
  largest_jump_bytes_ = std::max(largest_jump_bytes_, jump.nbytes);
  remember(*std::exchange(current_, nullptr), jump);
  if (of_site_alone_ != nullptr) {
    remember(*of_site_alone_, jump);
  }
}

void Jumps::remember(Memories& memories, Peak jump) {
  auto memory = nearest_in_size(memories, current_bytes_);
  if (memory == memories.end() ||
      kRanksPerDoubling * std::log2(size_ratio(memory->site_bytes, current_bytes_)) > 1) {
    Memory added{current_bytes_};
    if (const auto known = recall(memories); known && memory->site_bytes < current_bytes_) {
      added.inherited_bytes = known->likely_bytes;
      added.first_step = steps_;
    }
    memory = memories.insert(memories.end(), added);
  }
  memory->least_share = double(jump.certain_bytes) / double(current_bytes_ + 1);
  // Each size keeps its own scale, so that a slowly growing batch cannot drag one along.
  const double scale = std::min(double(memory->site_bytes + 1) / double(current_bytes_ + 1), 1.0);
  const auto scaled = [&](size_t nbytes) { return size_t(std::ceil(double(nbytes) * scale)); };
  jump = {scaled(jump.nbytes), scaled(jump.certain_bytes), scaled(jump.loose_bytes)};
  Peak& best = memory->best_known;
  if (jump.loose_bytes == best.loose_bytes) {
    best.certain_bytes = std::max(best.certain_bytes, jump.certain_bytes);
    best.nbytes = std::max(std::min(best.nbytes, jump.nbytes), best.certain_bytes);
  } else if (jump.loose_bytes > best.loose_bytes) {
    best = {
        std::max(jump.nbytes, best.certain_bytes),
        std::max(jump.certain_bytes, best.certain_bytes),
        jump.loose_bytes};
  }
  jump.nbytes = std::clamp(best.nbytes, jump.certain_bytes, jump.nbytes);
  for (size_t* bound : {&memory->bound_bytes, &memory->earlier_bound_bytes}) {
    *bound = std::min(*bound, best.nbytes);
  }
  memory->jump_bytes = std::max({memory->jump_bytes, jump.certain_bytes, size_t(1)});
  if (std::exchange(memory->step, steps_) != steps_) {
    memory->earlier_bound_bytes = std::exchange(memory->bound_bytes, 0);
  }
  memory->bound_bytes = std::max(memory->bound_bytes, jump.nbytes);
}

std::optional<Jumps::Forecast> Jumps::recall(const Memories& memories) const {
  const auto memory = nearest_in_size(memories, current_bytes_);
  if (memory == memories.end()) {
    return std::nullopt;
  }
  const double growth = std::max(double(current_bytes_ + 1) / double(memory->site_bytes + 1), 1.0);
  if (memory->step == steps_ && growth > kMaxGrowthWithinAStep) {
    return std::nullopt;
  }
  const double jump = double(std::max(
      {memory->jump_bytes,
       memory->earlier_jump_bytes,
       memory->bound_bytes,
       memory->step == steps_ ? memory->earlier_bound_bytes : 0,
       memory->first_step == steps_ ? memory->inherited_bytes : 0}));
  const double least = std::min(jump * growth, memory->least_share * double(current_bytes_ + 1));
  return Forecast{
      true,
      recent_[0].nbytes,
      saturated(jump * growth),
      saturated(jump * growth * growth),
      saturated(least)};
}

size_t Jumps::guess_bytes() const {
  return saturated(kUnknownJumpFactor * std::max(largest_jump_bytes_, current_bytes_));
}

Jumps::Forecast Jumps::arrive(const Site& site) {
  std::rotate(recent_.begin(), recent_.end() - 1, recent_.end());
  recent_[0] = site;
  // A region's second run, in backward, passes the same sites as its first.
  uint64_t context = site.phase == Phase::kBetween;
  current_bytes_ = 0;
  for (const Site& each : recent_) {
    context = (context ^ each.name) * 0x100000001b3 + (context >> 29);
    current_bytes_ = std::max(current_bytes_, each.nbytes);
  }
  current_ = &by_context_[context];
  of_site_alone_ = site.phase == Phase::kBackward ? &by_context_[site.name] : nullptr;
  if (const auto known = recall(*current_)) {
    return *known;
  }
  size_t guess = guess_bytes();
  if (const auto similar = of_site_alone_ ? recall(*of_site_alone_) : std::nullopt) {
    guess = std::min(guess, similar->likely_bytes);
  }
  return {false, site.nbytes, guess, guess};
}

}  // namespace tse::plan
