// The capture of a graph, in CUDA's default mode, where its rules bind every thread.
#pragma once

#include <optional>
#include <set>
#include <utility>

#include "timeline.h"

namespace sim {

// Counts from 1. The pools of no graph have 0.
using GraphId = int64_t;

class Graphs {
 public:
  std::set<GraphId> alive;  // whose pools stay reserved

  explicit Graphs(Timeline& timeline) : timeline_(timeline) {}

  bool is_capturing() const {
    return capture_.has_value();
  }

  // The graph that `stream` records into, or 0. A stream joins by waiting for one that has joined.
  GraphId capturing_on(StreamIndex stream) const {
    const bool joined =
        capture_ && timeline_.tail(stream).ops[capture_->stream] >= capture_->first_op;
    return joined ? newest_ : 0;
  }

  GraphId begin_capture(StreamIndex stream) {
    capture_ = Capture{stream, timeline_.launch_kernel(stream, 0, {}).ops[stream], {}};
    alive.insert(++newest_);
    return newest_;
  }

  // Returns why the capture has failed, or nothing.
  std::string end_capture() {
    const Moment end = timeline_.tail(capture_->stream);
    for (StreamIndex stream = 0; stream < kStreams && capture_->failure.empty(); ++stream) {
      if (capturing_on(stream) && timeline_.tail(stream).ops[stream] > end.ops[stream]) {
        capture_->failure = "nothing waited for the work on " + describe(stream);
      }
    }
    return std::exchange(capture_, std::nullopt)->failure;
  }

  // As on CUDA, the capture is spoilt even if the caller catches the error.
  void forbid_in_capture(const char* action) {
    if (capture_) {
      capture_->failure = c10::str(action, " is not permitted while a stream is capturing");
      TORCH_CHECK(false, capture_->failure);
    }
  }

 private:
  struct Capture {
    StreamIndex stream;
    uint64_t first_op;  // an empty kernel, which all that is captured comes after
    std::string failure;
  };

  Timeline& timeline_;
  std::optional<Capture> capture_;
  GraphId newest_ = 0;
};

}  // namespace sim
