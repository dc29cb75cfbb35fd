#include "program.h"

#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include "offload/base/streams.h"
#include "offload/observe/observer.h"
#include "offload/torch/raw_tensors.h"
#include "recorder.h"

namespace tse::offload {
namespace {

const Draft::Binding* find_binding(
    const std::vector<Draft::Binding>& bindings, const Value* value) {
  const auto found = std::find_if(bindings.begin(), bindings.end(), [&](const auto& binding) {
    return binding.value == value;
  });
  return found == bindings.end() ? nullptr : &*found;
}

bool can_be_source(const Record& source, const Record& dropped, const Operand& operand) {
  return source.ledger == dropped.ledger && source.state() != State::kFixed &&
         source.attached<Lineage>()->value() == operand.value && operand.value->is_intact();
}

// Adds the steps that give `value`. The recursion is bounded by kMaxReplayedOps.
bool add_steps(Draft& draft, const Record& dropped, const Value& value, size_t depth) {
  const auto recipe = value.recipe;
  if (!recipe || draft.steps.size() + depth >= kMaxReplayedOps) {
    return false;
  }
  size_t step = std::find(draft.steps.begin(), draft.steps.end(), recipe) - draft.steps.begin();
  if (step == draft.steps.size()) {
    for (const Operand& operand : recipe->operands) {
      if (operand.outside && !operand.outside->is_untouched()) {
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
        draft.must_wait |= !operand.value->is_sealed || source->is_claimed();
      } else if (!bound && !add_steps(draft, dropped, *operand.value, depth + 1)) {
        return false;
      }
    }
    step = draft.steps.size();
    draft.steps.push_back(recipe);
    draft.seconds += recipe->seconds;
  }
  draft.bindings.push_back({&value, false, step, value.output});
  return true;
}

// Such a program would hold its sources in memory after their region had been dropped.
bool outlives_a_region(const Record& record, const Draft& draft) {
  const auto has_region = [](const Record& each) {
    return each.attached<Lineage>()->region() != nullptr;
  };
  return !has_region(record) &&
         std::any_of(draft.sources.begin(), draft.sources.end(), [&](const auto& source) {
           return has_region(*source);
         });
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
      pins_.push_back(Lineage::pin(source));
    }
    for (size_t step = 0; step < steps_.size(); ++step) {
      for (const Operand& operand : steps_[step]->operands) {
        if (operand.outside) {
          const size_t itemsize = c10::elementSize(operand.dtype);
          auto bytes = operand.outside->preserve(operand.start, operand.stop, itemsize, stream());
          is_complete &= bytes != nullptr;
          outside_.emplace_back(&operand, std::move(bytes));
        } else if (
            const auto* bound = find_binding(bindings_, operand.value.get());
            bound && !bound->is_source) {
          last_readers_[bound->index] = step;
        }
      }
    }
  }

  Arrival rebuild() override {
    const c10::Stream home = stream();
    const c10::StreamGuard on_stream(home);
    std::vector<c10::Storage> sources;
    for (const auto& pin : pins_) {
      sources.push_back(std::shared_ptr(pin->record)->load());
      keep_for_stream(sources.back(), home);
    }
    std::vector<c10::Stack> results(steps_.size());
    for (size_t step = 0; step < steps_.size(); ++step) {
      // If another thread wrote to an input meanwhile, that has a copy now, and the step runs
      // again.
      std::vector<Snapshot> outside;
      do {
        outside = outside_inputs(step);
        results[step] = run(step, sources, results, outside);
      } while (!are_same(outside, outside_inputs(step)));
      for (size_t earlier = 0; earlier < step; ++earlier) {
        if (last_readers_[earlier] == step) {
          results[earlier].clear();
        }
      }
    }
    const c10::Storage storage = results.back()[bindings_.back().output].toTensor().storage();
    TORCH_INTERNAL_ASSERT(storage.nbytes() == nbytes_);
    if (home.device().is_cpu()) {
      return {storage, nullptr};
    }
    return {storage, [home](const c10::Storage& rebuilt) {
              if (const auto user = current_stream(home.device()); user != home) {
                wait_for_stream(user, home);
                keep_for_stream(rebuilt, user);
              }
            }};
  }

  Records sources() const override {
    Records records;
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

  bool is_complete = true;  // False if another thread wrote to an input as this was being made.

 private:
  c10::Stream stream() const {
    return steps_[0]->stream;
  }

  std::vector<Snapshot> outside_inputs(size_t step) const {
    std::vector<Snapshot> inputs;
    for (const Operand& operand : steps_[step]->operands) {
      if (operand.outside) {
        const auto is_it = [&](const auto& entry) { return entry.first == &operand; };
        inputs.push_back(std::find_if(outside_.begin(), outside_.end(), is_it)->second->bytes());
        TORCH_CHECK(
            inputs.back().storage,
            "MemoryBudget cannot recompute an activation, because C++ code has freed a tensor of "
            "shape ",
            c10::IntArrayRef(operand.sizes),
            " that ",
            steps_[step]->op->handle.schema().name(),
            " read in the forward pass. Pass recompute=False.");
      }
    }
    return inputs;
  }

  static bool are_same(const std::vector<Snapshot>& some, const std::vector<Snapshot>& others) {
    return std::equal(some.begin(), some.end(), others.begin(), [](const auto& a, const auto& b) {
      return a.storage.unsafeGetStorageImpl() == b.storage.unsafeGetStorageImpl();
    });
  }

  c10::Stack run(
      size_t step,
      const std::vector<c10::Storage>& sources,
      const std::vector<c10::Stack>& results,
      const std::vector<Snapshot>& outside) const {
    const Recipe& recipe = *steps_[step];
    c10::Stack stack = recipe.arguments;
    for (auto& argument : stack) {
      if (argument.isTensorList()) {
        argument = argument.toTensorList().copy();
      }
    }
    auto next_outside = outside.begin();
    for (const Operand& operand : recipe.operands) {
      const Snapshot& snapshot = operand.outside ? *next_outside++ : operand.snapshot;
      c10::Storage storage = snapshot.storage;
      const int64_t offset = storage ? snapshot.offset : operand.offset;
      if (operand.outside) {
        keep_for_stream(storage, recipe.stream);
      } else if (operand.value) {
        const auto& bound = *find_binding(bindings_, operand.value.get());
        storage = bound.is_source ? sources[bound.index]
                                  : results[bound.index][bound.output].toTensor().storage();
        // What an op overwrites is never a source, as its storage no longer holds it.
        if (recipe.op->is_in_place && operand.argument == 0 && last_readers_[bound.index] > step) {
          storage = clone_storage(storage);
        }
      } else if (!storage) {
        storage = allocate_storage(recipe.stream.device(), operand.stop);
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
    const OwnOps own;
    const UnderSettings settings(recipe.settings);
    const auto restores_intent =
        c10::make_scope_exit([outer = exchange_intent(Intent::kRead)] { exchange_intent(outer); });
    const c10::AutoGradMode as_in_forward(true);  // Kernels ask. Autograd itself is skipped.
    const py::gil_scoped_release no_gil;
    if (recipe.draw) {
      recipe.draw->replay(recipe.op->handle, stack);
    } else {
      recipe.op->handle.callBoxed(stack);
    }
    return stack;
  }

  const std::vector<std::shared_ptr<const Recipe>> steps_;
  const std::vector<Draft::Binding> bindings_;
  std::vector<size_t> last_readers_;  // For each step, the last step that reads its results.
  std::vector<std::shared_ptr<SourcePin>> pins_;
  std::vector<std::pair<const Operand*, std::shared_ptr<PreservedBytes>>> outside_;
  const double seconds_;
  const size_t nbytes_;
};

std::optional<Draft> draft_program(const Record& record) {
  Draft draft;
  const auto* lineage = record.attached<Lineage>();
  const auto value = lineage ? lineage->value() : nullptr;
  if (!value || !value->is_sealed || !value->is_intact() || !add_steps(draft, record, *value, 0)) {
    return std::nullopt;
  }
  for (const auto& step : draft.steps) {
    if (step->stream != draft.steps[0]->stream) {
      return std::nullopt;
    }
  }
  draft.chain = {record.nbytes, 1};
  for (const auto& source : with_sources(draft.sources)) {
    if (source->state() == State::kDropped) {
      draft.chain.nbytes += source->nbytes;
      ++draft.chain.length;
    }
  }
  return draft;
}

// Adds what bringing the sources back would cost, where the running pass would not do so anyway.
void add_unneeded_sources(plan::EvictionCost& cost, Records sources) {
  for (const auto& source : with_sources(std::move(sources))) {
    if (source->need.next_place()) {
      continue;
    }
    *cost.rebuild_seconds +=
        source->state() == State::kDropped ? source->rebuilder()->seconds() : 0;
    cost.refetched_bytes += source->state() == State::kAway ? source->nbytes : 0;
  }
}

}  // namespace

std::optional<plan::EvictionCost> Replay::eviction_cost() {
  plan::EvictionCost cost;
  cost.nbytes = record->nbytes;
  cost.must_wait = record->is_claimed();
  if (record->copy()) {
    cost.kind = plan::EvictionCost::Kind::kReturned;
    cost.rebuild_seconds = 0;
    cost.refetched_bytes = record->nbytes;
    cost.is_arriving = record->state() == State::kArriving;
  } else if (record->rebuilder()) {
    cost.kind = plan::EvictionCost::Kind::kReturned;
    cost.rebuild_seconds = record->rebuilder()->seconds();
    add_unneeded_sources(cost, record->rebuilder()->sources());
  } else if ((draft_ = draft_program(*record)) && !outlives_a_region(*record, *draft_)) {
    cost.rebuild_seconds = draft_->seconds;
    cost.chain = draft_->chain;
    size_t last_bytes = 0;  // Each step reads the results of the one before it.
    for (const auto& step : draft_->steps) {
      const size_t nbytes = step->result_bytes + std::exchange(last_bytes, step->result_bytes);
      cost.rebuild_bytes = std::max(cost.rebuild_bytes, nbytes);
    }
    for (const auto& source : with_sources(draft_->sources)) {
      cost.rebuild_bytes += source->nbytes;
    }
    cost.dependents = record->attached<Lineage>()->dependents();
    cost.must_wait |= draft_->must_wait;
  }
  return cost;
}

void Replay::drop() {
  if (record->state() == State::kArriving) {
    return record->forget();
  }
  if (!draft_) {
    return record->release();
  }
  const plan::Chain& own = record->attached<Lineage>()->dependents();
  const plan::Chain chain{draft_->chain.nbytes + own.nbytes, draft_->chain.length + own.length};
  for (const auto& source : with_sources(draft_->sources)) {
    if (source->state() != State::kDropped) {
      source->attach<Lineage>().note_dependents(chain);
    }
  }
  if (auto program = std::make_shared<Program>(*record, std::move(*draft_)); program->is_complete) {
    record->leave_for(std::move(program));
  }
}

}  // namespace tse::offload
