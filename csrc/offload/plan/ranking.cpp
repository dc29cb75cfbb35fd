#include "ranking.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <utility>

#include "constants.h"

namespace tse::plan {
namespace {

std::optional<int> drop_rank(const Offer& offer) {
  if (!offer.seconds_per_byte) {
    return std::nullopt;
  }
  if (offer.quote.kind == Quote::Kind::kOpenRegion) {
    return INT_MAX;
  }
  return int(std::floor(kRanksPerDoubling * std::log2(std::max(*offer.seconds_per_byte, 1e-30))));
}

std::optional<int> copy_rank(const Offer& offer) {
  if (offer.quote.kind != Quote::Kind::kRecord) {
    return std::nullopt;
  }
  // What can leave in no other way goes first, and then what only its region could take along.
  const auto rank = drop_rank(offer);
  return rank ? -*rank : INT_MIN + (offer.quote.region_bytes > 0);
}

}  // namespace

void Ranking::clear() {
  *this = {};
}

void Ranking::place(const Offer& offer) {
  if (const auto rank = drop_rank(offer)) {
    drop_order_.emplace(*rank, offer.unit);
  }
  if (const auto rank = copy_rank(offer)) {
    copy_order_.emplace(*rank, offer.unit);
  }
}

std::optional<Offer> Ranking::first_in(
    Order& order, const Appraise& appraise, const Filter& accepts) {
  for (const UnitId unit : std::exchange(unpriced_, {})) {
    if (const auto offer = appraise(unit, /*is_new=*/true)) {
      place(*offer);
    }
  }
  for (auto entry = order.begin(); entry != order.end();) {
    const auto key = *entry;
    const auto offer = appraise(key.second, /*is_new=*/false);
    const auto rank = !offer                   ? std::nullopt
                      : &order == &drop_order_ ? drop_rank(*offer)
                                               : copy_rank(*offer);
    if (!rank || *rank > key.first) {
      order.erase(key);
      if (offer) {
        place(*offer);
      }
    } else if (accepts(*offer)) {
      return offer;
    }
    entry = order.upper_bound(key);
  }
  return std::nullopt;
}

std::optional<Offer> Ranking::first_to_drop(const Appraise& appraise, const Filter& accepts) {
  return first_in(drop_order_, appraise, accepts);
}

std::optional<Offer> Ranking::first_to_copy(const Appraise& appraise, const Filter& accepts) {
  return first_in(copy_order_, appraise, accepts);
}

}  // namespace tse::plan
