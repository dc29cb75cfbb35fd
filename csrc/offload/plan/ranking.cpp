#include "ranking.h"

#include <climits>
#include <cmath>
#include <utility>

#include "constants.h"

namespace tse::plan {
namespace {

std::optional<int> rank_in(Ranking::Order order, const Candidate& candidate) {
  const auto& [unit, cost, price] = candidate;
  const int rank = int(kRanksPerDoubling * std::log2(std::max(price.value_or(1), 1e-30)));
  if (order == Ranking::kToDrop && price) {
    return cost.kind == EvictionCost::Kind::kOpenRegion ? INT_MAX : rank;
  }
  // What can leave in no other way goes first, and then what only its region could take along.
  if (order == Ranking::kToCopy && cost.kind == EvictionCost::Kind::kRecord) {
    return price ? -rank : INT_MIN + (cost.region_bytes > 0);
  }
  return std::nullopt;
}

}  // namespace

void Ranking::place(const Candidate& candidate) const {
  for (const Order order : {kToDrop, kToCopy}) {
    if (const auto rank = rank_in(order, candidate)) {
      orders_[order].emplace(*rank, candidate.unit);
    }
  }
}

std::optional<Candidate> Ranking::first(
    Order order, const Appraise& appraise, const Filter& accepts) const {
  for (const UnitId unit : std::exchange(unpriced_, {})) {
    if (const auto candidate = appraise(unit)) {
      place(*candidate);
    }
  }
  auto& ranks = orders_[order];
  for (auto entry = ranks.begin(); entry != ranks.end();) {
    const auto key = *entry;
    const auto candidate = appraise(key.second);
    const auto rank = candidate ? rank_in(order, *candidate) : std::nullopt;
    if (!rank || *rank > key.first) {
      ranks.erase(key);
      if (candidate) {
        place(*candidate);
      }
    } else if (accepts(*candidate)) {
      return candidate;
    }
    entry = ranks.upper_bound(key);
  }
  return std::nullopt;
}

}  // namespace tse::plan
