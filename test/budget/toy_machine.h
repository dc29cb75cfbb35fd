// The clock, the link and the gauge of a device that is only numbers.
#pragma once

#include <iostream>
#include <map>
#include <string>

#include "offload/plan/planner.h"

class ToyMachine : public tse::plan::Units {
 protected:
  explicit ToyMachine(double link) : link_(link) {}

  virtual tse::plan::Usage usage() const = 0;

  // Queues a copy on one direction of the link, and returns when it will be over.
  double copy(double& busy_until, size_t nbytes) const {
    return busy_until = std::max(busy_until, now_) + link_ * double(nbytes);
  }

  void wait_until(double seconds) {
    results_["waited"] += std::max(seconds - now_, 0.0);
    now_ = std::max(now_, seconds);
  }

  void use(size_t more_bytes) {
    peak_bytes_ = std::max(peak_bytes_, usage().used_bytes + more_bytes);
    results_["peak"] = std::max(results_["peak"], double(peak_bytes_));
  }

  tse::plan::Peak take_peak() {
    const size_t nbytes = std::max(std::exchange(peak_bytes_, 0), usage().used_bytes);
    return {nbytes, nbytes, nbytes};
  }

  // One line, with the members of a JSON object.
  void print_results() const {
    std::cout.precision(12);
    const char* separator = "";
    for (const auto& [name, value] : results_) {
      std::cout << std::exchange(separator, ", ") << '"' << name << "\": " << value;
    }
    std::cout << "\n";
  }

  const double link_;  // Seconds for each byte.
  double now_ = 0, out_until_ = 0, in_until_ = 0;
  std::map<std::string, double> results_;

 private:
  size_t peak_bytes_ = 0;
};
