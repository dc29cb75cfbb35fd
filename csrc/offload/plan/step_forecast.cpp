#include "step_forecast.h"

namespace tse::plan {

void StepForecast::begin_step(size_t base_bytes) {
  now_ = {{}, base_bytes};
}

void StepForecast::note_save(size_t nbytes, double forward_seconds) {
  constexpr size_t kMaxTotals = 1 << 20;  // A step that never ends must not fill the memory.
  const size_t before = now_.totals.empty() ? 0 : now_.totals.back().saved_bytes;
  now_.totals.resize(std::min(now_.totals.size() + 1, kMaxTotals));
  now_.totals.back() = {before + nbytes, forward_seconds};
  now_.largest_save_bytes = std::max(now_.largest_save_bytes, nbytes);
}

void StepForecast::note_plain_bytes(size_t nbytes, size_t record_bytes) {
  now_.record_bytes = std::max(now_.record_bytes, record_bytes);
  now_.rise_bytes = std::max(now_.rise_bytes, less_by(nbytes, now_.base_bytes));
}

void StepForecast::end_step(double forward_seconds) {
  if (!now_.totals.empty()) {
    now_.forward_seconds = forward_seconds;
    rise_bytes_.add(now_.rise_bytes);
    cheap_share_.add(double(now_.cheap_bytes) / double(now_.record_bytes + 1));
    last_ = now_;
    ++steps_seen_;
  }
}

void StepForecast::note_failure(size_t reached_bytes) {
  if (const size_t saves = std::min(now_.totals.size(), kSavesThatShowTheSize)) {
    const size_t top = std::min(reached_bytes, bound_after_failure().value_or(SIZE_MAX));
    const size_t rise = share_of(less_by(top, now_.base_bytes), kShareAfterFailure);
    failures_.erase(failures_.begin(), failures_.begin() + (failures_.size() == kRememberedSteps));
    failures_.push_back({saves, now_.totals[saves - 1].saved_bytes, now_.base_bytes + rise});
  }
}

std::optional<size_t> StepForecast::bound_after_failure() const {
  // The latest one counts. A search for the largest batch fails at larger sizes first, and those
  // failures say little about a smaller batch that has not failed itself.
  for (auto each = failures_.rbegin(); each != failures_.rend(); ++each) {
    if (now_.totals.size() >= each->saves &&
        now_.totals[each->saves - 1].saved_bytes >= share_of(each->saved_bytes, kSameSizeShare)) {
      return each->bound_bytes;
    }
  }
  return std::nullopt;
}

double StepForecast::scale() const {
  if (now_.totals.empty() || last_.totals.empty()) {
    return 0;
  }
  return double(now_.totals.back().saved_bytes + 1) / double(total_then().saved_bytes + 1);
}

const StepForecast::Total& StepForecast::total_then() const {
  return last_.totals[std::min(now_.totals.size(), last_.totals.size()) - 1];
}

// Time has a scale of its own: it grows faster than the batch, and a first step's ops are untimed.
double StepForecast::forward_seconds() const {
  if (scale() == 0 || total_then().forward_seconds == 0) {
    return scale() * last_.forward_seconds;
  }
  return last_.forward_seconds * now_.totals.back().forward_seconds / total_then().forward_seconds;
}

size_t StepForecast::plain_peak_bytes() const {
  return now_.base_bytes + share_of(last_.record_bytes, scale()) + transient_bytes();
}

size_t StepForecast::transient_bytes() const {
  // Gradients do not grow with the batch, and if the base has grown, they may be part of it now.
  const size_t nbytes = less_by(last_.rise_bytes, last_.record_bytes);
  return less_by(
      share_of(nbytes, std::min(scale(), 1.0)), less_by(now_.base_bytes, last_.base_bytes));
}

size_t StepForecast::loss_bytes() const {
  return share_of(less_by(last_.rise_bytes, last_.record_bytes), scale()) +
         less_by(share_of(last_.largest_save_bytes, scale()), now_.largest_save_bytes);
}

size_t StepForecast::largest_rise_bytes() const {
  return std::max({rise_bytes_.get(), now_.rise_bytes, share_of(last_.rise_bytes, scale())});
}

}  // namespace tse::plan
