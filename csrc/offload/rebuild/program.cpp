#include "program.h"

#include <c10/core/StreamGuard.h>

#include "checksum.h"
#include "observer.h"
#include "offload/base/raw_tensors.h"
#include "offload/tiers/copy_stream.h"

namespace tse::offload {
namespace {

constexpr size_t kMaxSteps = 24;
constexpr const char* kRemedy =
    " The gradients of this backward pass cannot be used. Make the change after backward, or pass "
    "recompute=False.";

const Draft::Binding* find_binding(
    const std::vector<Draft::Binding>& bindings, const Value* value) {
  const auto found = std::find_if(bindings.begin(), bindings.end(), [&](const auto& binding) {
    return binding.value == value;
  });
  return found == bindings.end() ? nullptr : &*found;
}

// The storage may have been allocated on another stream, whose owner knows nothing of the replay.
void keep_for_stream(const c10::Storage& storage, c10::Stream stream) {
  if (storage.device() == stream.device() && !stream.device().is_cpu()) {
    c10::impl::getDeviceGuardImpl(stream.device_type())
        ->recordDataPtrOnStream(storage.data_ptr(), stream);
  }
}

bool can_be_source(const Record& source, const Record& dropped, const Operand& operand) {
  return source.ledger == dropped.ledger && source.state != State::kFixed &&
         source.value == operand.value && operand.value->is_intact();
}

// Adds the steps that give `value`. The recursion is bounded by kMaxSteps.
bool add_steps(Draft& draft, const Record& dropped, const Value& value, size_t depth) {
  const auto recipe = value.recipe;
  if (!recipe || draft.steps.size() + depth >= kMaxSteps) {
    return false;
  }
  size_t step = std::find(draft.steps.begin(), draft.steps.end(), recipe) - draft.steps.begin();
  if (step == draft.steps.size()) {
    for (const Operand& operand : recipe->operands) {
      if (operand.outside && !operand.outside->present()) {
        return false;
      }
      if (!operand.value) {
        continue;
      }
      const auto source = operand.value->record.lock();
      const auto* bound = find_binding(draft.bindings, operand.value.get());
      const bool is_held = source && can_be_source(*source, dropped, operand);
      if (bound && bound->is_source) {
        if (!is_held) {
          return false;
        }
      } else if (!bound && is_held) {
        draft.bindings.push_back({operand.value.get(), true, draft.sources.size(), 0});
        draft.sources.push_back(source);
        draft.must_wait |= !operand.value->is_sealed || source->is_claimed;
      } else if (!bound && !add_steps(draft, dropped, *operand.value, depth + 1)) {
        return false;
      }
    }
    step = draft.steps.size();
    draft.steps.push_back(recipe);
    draft.seconds += recipe->seconds;
    draft.is_heavy |= recipe->op->arithmetic != OpInfo::Arithmetic::kNone;
  }
  draft.bindings.push_back({&value, false, step, value.output});
  return true;
}

class Program final : public Rebuilder {
 public:
  Program(const Record& record, Draft draft)
      : steps_(std::move(draft.steps)),
        bindings_(std::move(draft.bindings)),
        last_readers_(steps_.size(), steps_.size()),
        seconds_(draft.seconds),
        nbytes_(record.nbytes) {
    for (const auto& source : draft.sources) {
      auto pin = source->pin.lock();
      pins_.push_back(pin ? pin : std::make_shared<SourcePin>(SourcePin{source}));
      source->pin = pins_.back();
    }
    for (size_t step = 0; step < steps_.size(); ++step) {
      for (const Operand& operand : steps_[step]->operands) {
        if (operand.outside) {
          ++operand.outside->programs;
          outside_.emplace_back(operand.outside.get(), operand.outside->present());
        } else if (
            const auto* bound = find_binding(bindings_, operand.value.get());
            bound && !bound->is_source) {
          last_readers_[bound->index] = step;
        }
      }
    }
  }

  ~Program() override {
    for (const auto& [input, storage] : outside_) {
      --input->programs;
    }
  }

  // Has each replay compared with the original, if there is any doubt about one of its ops.
  void witness(const c10::Storage& original) {
    constexpr int kChecksOfEachOp = 2;
    bool is_in_doubt = !compat::kHasWriteBarrier;
    for (const auto& step : steps_) {
      is_in_doubt |= step->op->is_uncertain || step->op->times_checked < kChecksOfEachOp;
      step->op->times_checked = std::min(step->op->times_checked + 1, kChecksOfEachOp);
    }
    if (is_in_doubt) {
      const c10::StreamGuard on_stream(stream());
      checksum_ = checksum(original, 0, nbytes_);
    }
  }

  Arrival rebuild() override {
    const c10::Stream home = stream();
    const c10::StreamGuard on_stream(home);
    check_settings();
    std::vector<c10::Storage> sources;
    for (const auto& pin : pins_) {
      sources.push_back(std::shared_ptr(pin->record)->load());
      keep_for_stream(sources.back(), home);
    }
    std::vector<c10::Stack> results(steps_.size());
    for (size_t step = 0; step < steps_.size(); ++step) {
      results[step] = run(step, sources, results);
      for (size_t earlier = 0; earlier < step; ++earlier) {
        if (last_readers_[earlier] == step) {
          results[earlier].clear();
        }
      }
    }
    const c10::Storage storage = results.back()[bindings_.back().output].toTensor().storage();
    const auto& name = steps_.back()->op->handle.schema().name();
    const auto differs = [&] {
      return c10::str(
          "MemoryBudget recomputed a result of ",
          name,
          ", and got other bytes than the forward pass had. Either the op is not deterministic "
          "here, or a tensor was written to through its address. The gradients of this backward "
          "pass cannot be used. Pass recompute=False.");
    };
    TORCH_CHECK(storage.nbytes() == nbytes_, differs());
    if (checksum_.defined()) {
      require_same_checksum(checksum_, checksum(storage, 0, nbytes_), differs());
    }
    if (home.device().is_cpu()) {
      return {storage, nullptr};
    }
    return {storage, [home](const c10::Storage& rebuilt) {
              if (current_stream(home.device()) != home) {
                c10::Event filled(home.device_type());
                filled.record(home);
                prepare_use(rebuilt, &filled, home);
              }
            }};
  }

  std::vector<std::shared_ptr<Record>> sources() const override {
    std::vector<std::shared_ptr<Record>> records;
    for (const auto& pin : pins_) {
      records.push_back(pin->record);
    }
    return records;
  }

  size_t working_bytes() const override {
    size_t most = 0;
    for (size_t step = 0; step < steps_.size(); ++step) {
      size_t live = 0;
      for (size_t earlier = 0; earlier <= step; ++earlier) {
        live += last_readers_[earlier] >= step ? steps_[earlier]->result_bytes : 0;
      }
      most = std::max(most, live);
    }
    return most;
  }

  double seconds() const override {
    return seconds_;
  }

  bool has_its_inputs() const override {
    return std::all_of(outside_.begin(), outside_.end(), [](const auto& entry) {
      return bool(entry.first->present());
    });
  }

 private:
  c10::Stream stream() const {
    return steps_[0]->stream;
  }

  void check_settings() const {
    const auto now = NumericSettings::now(stream().device());
    for (const auto& step : steps_) {
      const char* changed = now.difference(step->settings, *step->op);
      TORCH_CHECK(
          changed == nullptr,
          "MemoryBudget cannot recompute an activation, because a global setting has changed since "
          "the forward pass: ",
          changed,
          ".",
          kRemedy);
    }
  }

  static std::string outside_problem(
      const Recipe& recipe, const Operand& operand, const char* what) {
    return c10::str(
        "MemoryBudget cannot recompute an activation, because a tensor of shape ",
        c10::IntArrayRef(operand.sizes),
        " that ",
        recipe.op->handle.schema().name(),
        " read in the forward pass has been ",
        what,
        " since.",
        kRemedy);
  }

  c10::Stack run(
      size_t step,
      const std::vector<c10::Storage>& sources,
      const std::vector<c10::Stack>& results) const {
    const Recipe& recipe = *steps_[step];
    c10::Stack stack = recipe.arguments;
    for (auto& argument : stack) {
      if (argument.isTensorList()) {
        argument = argument.toTensorList().copy();
      }
    }
    std::vector<std::pair<const Operand*, c10::Storage>> to_check;
    for (const Operand& operand : recipe.operands) {
      const Snapshot& snapshot = operand.outside ? operand.outside->snapshot : operand.snapshot;
      c10::Storage storage = snapshot.storage;
      const int64_t offset = storage ? snapshot.offset : operand.offset;
      if (operand.outside && !storage) {
        storage = c10::Storage(operand.outside->storage.lock());
        TORCH_CHECK(storage.nbytes() >= operand.stop, outside_problem(recipe, operand, "freed"));
        keep_for_stream(storage, recipe.stream);
        to_check.emplace_back(&operand, storage);
      } else if (operand.value) {
        const auto& bound = *find_binding(bindings_, operand.value.get());
        storage = bound.is_source ? sources[bound.index]
                                  : results[bound.index][bound.output].toTensor().storage();
        // What an op overwrites is never a source, as its storage no longer holds it.
        if (recipe.op->is_in_place && operand.argument == 0 && last_readers_[bound.index] > step) {
          storage = clone_storage(storage);
        }
      }
      auto tensor = tensor_on(storage, operand.dtype, operand.sizes, operand.strides, offset);
      if (operand.requires_grad) {
        tensor.set_requires_grad(true);
      }
      if (c10::IValue& argument = stack[operand.argument]; argument.isTensorList()) {
        argument.toTensorList().push_back(std::move(tensor));
      } else {
        argument = std::move(tensor);
      }
    }
    {
      const OwnOps own;
      const c10::AutoGradMode as_in_forward(true);  // Kernels ask. Autograd itself is skipped.
      const py::gil_scoped_release no_gil;
      recipe.op->handle.callBoxed(stack);
    }
    for (const auto& [operand, storage] : to_check) {
      TORCH_CHECK(storage.nbytes() >= operand->stop, outside_problem(recipe, *operand, "freed"));
      require_same_checksum(
          operand->outside->checksum,
          checksum(storage, operand->start, operand->stop),
          outside_problem(recipe, *operand, "modified in place"));
    }
    return stack;
  }

  const std::vector<std::shared_ptr<const Recipe>> steps_;
  const std::vector<Draft::Binding> bindings_;
  std::vector<size_t> last_readers_;  // For each step, the last step that reads its results.
  std::vector<std::shared_ptr<SourcePin>> pins_;
  std::vector<std::pair<OutsideInput*, c10::Storage>> outside_;  // Keeps those inputs alive.
  const double seconds_;
  const size_t nbytes_;
  at::Tensor checksum_;
};

}  // namespace

std::optional<Draft> draft_program(const Record& record) {
  Draft draft;
  const auto& value = record.value;
  if (!value || !value->is_sealed || !value->is_intact() || !add_steps(draft, record, *value, 0)) {
    return std::nullopt;
  }
  for (const auto& step : draft.steps) {
    if (step->settings.values != draft.steps[0]->settings.values ||
        step->stream != draft.steps[0]->stream) {
      return std::nullopt;
    }
  }
  draft.chain = {record.nbytes, 1};
  for (const auto& source : with_sources(draft.sources)) {
    if (source->state == State::kDropped) {
      if (!source->rebuilder->has_its_inputs()) {
        return std::nullopt;
      }
      draft.chain.nbytes += source->nbytes;
      ++draft.chain.length;
    }
  }
  return draft;
}

void drop(Record& record, Draft draft) {
  const Claim claim(record);
  for (const auto& source : with_sources(draft.sources)) {
    if (source->state != State::kDropped) {
      auto& most = source->dependents;
      most.nbytes = std::max(most.nbytes, draft.chain.nbytes + record.dependents.nbytes);
      most.length = std::max(most.length, draft.chain.length + record.dependents.length);
    }
  }
  auto program = std::make_shared<Program>(record, std::move(draft));
  program->witness(record.storage);
  record.rebuilder = std::move(program);
  record.release();
}

}  // namespace tse::offload
