#include "rise_forecast.h"

#include <cmath>
#include <utility>

#include "constants.h"

namespace tse::plan {
namespace {

// At least 1.
double size_ratio(size_t a, size_t b) {
  return double(std::max<size_t>({a, b, 1})) / double(std::max<size_t>(std::min(a, b), 1));
}

template <typename Histories>
auto nearest_in_size(Histories& histories, size_t nbytes) {
  return std::min_element(histories.begin(), histories.end(), [&](const auto& a, const auto& b) {
    return size_ratio(a.point_bytes, nbytes) < size_ratio(b.point_bytes, nbytes);
  });
}

}  // namespace

void RiseForecast::begin_step() {
  recent_ = {};
  after_these_points_ = after_this_node_ = nullptr;
  largest_rise_bytes_ = 0;
  if (++steps_ % kRememberedSteps != 0) {
    return;
  }
  for (auto entry = by_context_.begin(); entry != by_context_.end();) {
    auto& histories = entry->second;
    const auto is_stale = [](const History& history) { return history.certain_bytes == 0; };
    histories.erase(std::remove_if(histories.begin(), histories.end(), is_stale), histories.end());
    for (History& history : histories) {
      history.earlier_certain_bytes = std::exchange(history.certain_bytes, 0);
    }
    entry = histories.empty() ? by_context_.erase(entry) : std::next(entry);
  }
}

void RiseForecast::learn(const Peak& rise) {
  if (after_these_points_ == nullptr) {
    return;
  }
  largest_rise_bytes_ = std::max(largest_rise_bytes_, rise.nbytes);
  remember(*std::exchange(after_these_points_, nullptr), rise);
  if (after_this_node_ != nullptr) {
    remember(*after_this_node_, rise);
  }
}

void RiseForecast::remember(Histories& histories, Peak rise) {
  auto history = nearest_in_size(histories, current_bytes_);
  if (history == histories.end() ||
      kRanksPerDoubling * std::log2(size_ratio(history->point_bytes, current_bytes_)) > 1) {
    History added{current_bytes_};
    if (const auto known = recall(histories); known && history->point_bytes < current_bytes_) {
      added.inherited_bytes = known->likely_bytes;
      added.first_step = steps_;
    }
    history = histories.insert(histories.end(), added);
  }
  // Each size keeps its own scale, so that a slowly growing batch cannot drag one along.
  const double scale = std::min(double(history->point_bytes + 1) / double(current_bytes_ + 1), 1.0);
  const auto scaled = [&](size_t nbytes) { return size_t(std::ceil(double(nbytes) * scale)); };
  rise = {scaled(rise.nbytes), scaled(rise.certain_bytes), scaled(rise.loose_bytes)};
  Peak& best = history->best_known;
  if (rise.loose_bytes == best.loose_bytes) {
    best.certain_bytes = std::max(best.certain_bytes, rise.certain_bytes);
    best.nbytes = std::max(std::min(best.nbytes, rise.nbytes), best.certain_bytes);
  } else if (rise.loose_bytes > best.loose_bytes) {
    best = {
        std::max(rise.nbytes, best.certain_bytes),
        std::max(rise.certain_bytes, best.certain_bytes),
        rise.loose_bytes};
  }
  rise.nbytes = std::clamp(best.nbytes, rise.certain_bytes, rise.nbytes);
  for (size_t* bound : {&history->bound_bytes, &history->earlier_bound_bytes}) {
    *bound = std::min(*bound, best.nbytes);
  }
  history->certain_bytes = std::max({history->certain_bytes, rise.certain_bytes, size_t(1)});
  if (std::exchange(history->step, steps_) != steps_) {
    history->earlier_bound_bytes = std::exchange(history->bound_bytes, 0);
  }
  history->bound_bytes = std::max(history->bound_bytes, rise.nbytes);
}

std::optional<RiseForecast::Rise> RiseForecast::recall(const Histories& histories) const {
  const auto history = nearest_in_size(histories, current_bytes_);
  if (history == histories.end()) {
    return std::nullopt;
  }
  const double growth =
      std::max(double(current_bytes_ + 1) / double(history->point_bytes + 1), 1.0);
  if (history->step == steps_ && growth > kMaxGrowthWithinAStep) {
    return std::nullopt;
  }
  const size_t nbytes = std::max(
      {history->certain_bytes,
       history->earlier_certain_bytes,
       history->bound_bytes,
       history->step == steps_ ? history->earlier_bound_bytes : 0,
       history->first_step == steps_ ? history->inherited_bytes : 0});
  return Rise{share_of(nbytes, growth), share_of(nbytes, growth * growth)};
}

size_t RiseForecast::guess_bytes() const {
  const size_t nbytes = share_of(std::max(largest_rise_bytes_, current_bytes_), kUnknownRiseFactor);
  const auto similar = after_this_node_ ? recall(*after_this_node_) : std::nullopt;
  const size_t read_bytes =
      after_this_node_ ? std::min(recent_[0].nbytes, recent_[0].result_bytes) : 0;
  const size_t node_bytes = share_of(read_bytes, kTensorsOfAnUnknownNode);
  return similar ? std::min(nbytes, similar->likely_bytes) : std::max(nbytes, node_bytes);
}

void RiseForecast::arrive(const DecisionPoint& point) {
  std::rotate(recent_.begin(), recent_.end() - 1, recent_.end());
  recent_[0] = point;
  // A region's second run, in backward, passes the same points as its first.
  uint64_t context = point.phase == Phase::kBetween;
  current_bytes_ = 0;
  for (const DecisionPoint& each : recent_) {
    context = (context ^ each.name) * 0x100000001b3 + (context >> 29);
    current_bytes_ = std::max(current_bytes_, each.nbytes);
  }
  after_these_points_ = &by_context_[context];
  after_this_node_ = point.phase == Phase::kBackward ? &by_context_[point.name] : nullptr;
}

}  // namespace tse::plan
