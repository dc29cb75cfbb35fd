// What the report is told of the work on one device. No choice depends on it.
#pragma once

#include <memory>

namespace tse::offload {

class Listener {
 public:
  // Times something for as long as it lives.
  class Span {
   public:
    virtual ~Span() = default;
  };

  virtual ~Listener() = default;
  virtual void on_copy_out(size_t nbytes) = 0;
  virtual void on_copy_back(size_t nbytes) = 0;
  virtual void on_rebuilt(size_t nbytes) = 0;
  // The current stream may have to wait for a copy of this size. Either of these may return null.
  virtual std::unique_ptr<Span> time_wait(size_t copy_bytes) = 0;
  virtual std::unique_ptr<Span> time_rebuild(double estimated_seconds) = 0;
};

}  // namespace tse::offload
