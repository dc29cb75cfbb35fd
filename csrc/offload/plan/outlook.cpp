#include "outlook.h"

#include <algorithm>
#include <utility>

#include "constants.h"

namespace tse::plan {

void Outlook::begin_step(size_t base_bytes) {
  now_ = {{}, base_bytes, base_bytes};
}

void Outlook::note_save(size_t nbytes, double forward_seconds) {
  constexpr size_t kMaxTotals = 1 << 20;  // A step that never ends must not fill the memory.
  const size_t before = now_.totals.empty() ? 0 : now_.totals.back().saved_bytes;
  now_.totals.resize(std::min(now_.totals.size() + 1, kMaxTotals));
  now_.totals.back() = {before + nbytes, forward_seconds};
  now_.largest_save_bytes = std::max(now_.largest_save_bytes, nbytes);
}

void Outlook::note_plain_bytes(size_t nbytes, size_t record_bytes) {
  now_.record_bytes = std::max(now_.record_bytes, record_bytes);
  now_.plain_bytes = nbytes;
  now_.plain_peak_bytes = std::max(now_.plain_peak_bytes, nbytes);
}

void Outlook::end_step(double forward_seconds) {
  if (now_.totals.empty()) {
    return;
  }
  // A step in which nothing was short has priced nothing.
  now_.cheap_bytes = now_.cheap_bytes > 0 ? now_.cheap_bytes : cheap_bytes();
  now_.forward_seconds = forward_seconds;
  rise_bytes_.add(now_.rise_bytes());
  peak_bytes_.add(now_.plain_peak_bytes);
  loss_bytes_.add(now_.loss_bytes());
  save_bytes_.add(now_.largest_save_bytes);
  last_ = now_;
}

void Outlook::note_failure(size_t reached_bytes, bool could_drop_more) {
  const size_t saves = std::min(now_.totals.size(), kSavesThatShowTheSize);
  if (saves == 0) {
    return;
  }
  const Failure* before = failure();
  const size_t top = before ? std::min(reached_bytes, before->ceiling_bytes) : reached_bytes;
  const size_t rise = less_by(top, now_.base_bytes);
  const Failure latest{
      saves,
      now_.totals[saves - 1].saved_bytes,
      now_.base_bytes + size_t(kShareAfterFailure * rise),
      before != nullptr || !could_drop_more};
  const auto is_replaced = [&](const Failure& each) {
    return each.saves == saves && each.saved_bytes >= latest.saved_bytes &&
           each.ceiling_bytes >= latest.ceiling_bytes;
  };
  failures_.erase(std::remove_if(failures_.begin(), failures_.end(), is_replaced), failures_.end());
  failures_.push_back(latest);
}

const Outlook::Failure* Outlook::failure() const {
  // The latest one counts. A search for the largest batch fails at larger sizes first, and those
  // failures say little about a smaller batch that has not failed itself.
  for (auto each = failures_.rbegin(); each != failures_.rend(); ++each) {
    if (now_.totals.size() >= each->saves &&
        now_.totals[each->saves - 1].saved_bytes >= kSameSizeShare * each->saved_bytes) {
      return &*each;
    }
  }
  return nullptr;
}

double Outlook::scale() const {
  if (now_.totals.empty() || last_.totals.empty()) {
    return 0;
  }
  return double(now_.totals.back().saved_bytes + 1) / double(total_then().saved_bytes + 1);
}

const Outlook::Total& Outlook::total_then() const {
  return last_.totals[std::min(now_.totals.size(), last_.totals.size()) - 1];
}

// Time has a scale of its own: it grows faster than the batch, and a first step's ops are untimed.
double Outlook::forward_seconds() const {
  if (scale() == 0 || total_then().forward_seconds == 0) {
    return scale() * last_.forward_seconds;
  }
  return last_.forward_seconds * now_.totals.back().forward_seconds / total_then().forward_seconds;
}

size_t Outlook::plain_peak_bytes() const {
  // The rest of the rise may have been gradients. They do not grow with the batch, and if the base
  // has grown, they may be part of it now.
  const double rest_bytes =
      std::min(scale(), 1.0) * (double(last_.rise_bytes()) - double(last_.record_bytes));
  const double grown_bytes = std::max(double(now_.base_bytes) - double(last_.base_bytes), 0.0);
  return now_.base_bytes +
         size_t(scale() * double(last_.record_bytes) + std::max(rest_bytes - grown_bytes, 0.0));
}

// The allocator still has the segments of the largest recent loss. A tensor that takes more than
// half of one strands the rest, and one more may be split for an activation at any moment.
size_t Outlook::loss_bytes() const {
  const double own = scale() * double(last_.loss_bytes());
  const double cached = std::max(own, double(loss_bytes_.get()));
  return size_t(std::min(cached, 2 * own) + cached / kTensorsOfALoss);
}

size_t Outlook::highest_peak_bytes() const {
  return std::max({peak_bytes_.get(), now_.plain_peak_bytes, plain_peak_bytes()});
}

size_t Outlook::largest_recent_save_bytes() const {
  return std::max(
      {save_bytes_.get(), now_.largest_save_bytes, size_t(scale() * last_.largest_save_bytes)});
}

bool Outlook::is_a_new_high() const {
  return scale() > 1 && double(plain_peak_bytes()) >= kSameSizeShare * double(peak_bytes_.get());
}

size_t Outlook::largest_rise_bytes() const {
  return std::max({rise_bytes_.get(), now_.rise_bytes(), size_t(scale() * last_.rise_bytes())});
}

}  // namespace tse::plan
