#include "backward_pass.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <map>
#include <queue>

#include "offload/base/process.h"
#include "offload/torch/raw_tensors.h"

namespace tse::offload {
namespace {

struct PassEnd {
  std::weak_ptr<void> pass;  // Expires with the pass, whether or not that succeeded.
  std::function<void(bool)> callback;
};

// The callbacks stay here, as autograd destroys its own without the GIL.
std::map<int64_t, PassEnd>& pass_ends() {
  static auto* ends = new std::map<int64_t, PassEnd>;
  return *ends;
}

void run_pass_end(int64_t number, bool succeeded) {
  if (auto entry = pass_ends().extract(number)) {
    entry.mapped().callback(succeeded);
  }
}

}  // namespace

BackwardOrder backward_order() {
  using torch::autograd::Node;
  const auto& nodes = *torch::autograd::get_current_graph_task_nodes_in_graph();
  ska::flat_hash_map<const Node*, int> waits_for(2 * nodes.size());
  for (const Node* node : nodes) {
    waits_for.emplace(node, 0);
  }
  if (const auto current = torch::autograd::get_current_node()) {
    waits_for.emplace(current.get(), 0);  // That set leaves out the root.
  }
  const auto for_each_next = [&](const Node* node, auto visit) {
    for (const auto& edge : node->next_edges()) {
      if (const auto next = waits_for.find(edge.function.get()); next != waits_for.end()) {
        visit(next->first, next->second);
      }
    }
  };
  for (const auto& entry : waits_for) {
    for_each_next(entry.first, [](const Node*, int& count) { ++count; });
  }

  // Among the nodes that are ready, autograd takes the one with the highest number.
  std::priority_queue<std::pair<uint64_t, const Node*>> ready;
  for (const auto& [node, count] : waits_for) {
    if (count == 0) {
      ready.emplace(node->sequence_nr(), node);
    }
  }
  // This is empty unless only some gradients were asked for.
  const auto& selection = *torch::autograd::get_current_graph_task_exec_info();
  BackwardOrder order(2 * nodes.size());
  size_t place = 0;
  uint64_t last_number = UINT64_MAX;
  while (!ready.empty()) {
    const Node* node = ready.top().second;
    ready.pop();
    const auto selected = selection.find(const_cast<Node*>(node));
    if (selection.empty() || (selected != selection.end() && selected->second.needed_)) {
      // Threads number their nodes apart. Autograd runs equal numbers in any order, so they share
      // a place. A node that accumulates a gradient has no number of its own.
      if (node->sequence_nr() != UINT64_MAX) {
        place += std::exchange(last_number, node->sequence_nr()) != node->sequence_nr();
      }
      order.emplace(compat::key_of(*node), place);
    }
    for_each_next(node, [&](const Node* next, int& count) {
      if (--count == 0) {
        ready.emplace(next->sequence_nr(), next);
      }
    });
  }
  return order;
}

std::vector<GradientShare> gradient_shares(c10::Device device) {
  std::vector<std::pair<uint64_t, const at::Tensor*>> edges;
  for (const auto* node : *torch::autograd::get_current_graph_task_nodes_in_graph()) {
    for (const auto& edge : node->next_edges()) {
      const auto* leaf = edge.function && edge.function->sequence_nr() == UINT64_MAX
                             ? dynamic_cast<torch::autograd::AccumulateGrad*>(edge.function.get())
                             : nullptr;
      if (leaf && is_plain_dense(leaf->variable) && leaf->variable.device() == device &&
          is_parameter(leaf->variable)) {
        edges.emplace_back(node->sequence_nr(), &leaf->variable);
      }
    }
  }
  std::sort(edges.rbegin(), edges.rend());
  std::vector<GradientShare> shares;
  ska::flat_hash_set<const at::Tensor*> seen;
  for (const auto& [number, parameter] : edges) {
    shares.push_back(
        {number, parameter->nbytes(), seen.insert(parameter).second, parameter->grad().defined()});
  }
  return {shares.rbegin(), shares.rend()};
}

void at_end_of_pass(std::function<void(bool)> callback) {
  static int64_t last_number = 0;
  const auto number = std::make_shared<int64_t>(++last_number);
  pass_ends().emplace(*number, PassEnd{number, std::move(callback)});
  torch::autograd::Engine::get_default_engine().queue_callback([number] {
    const py::gil_scoped_acquire gil;
    run_pass_end(*number, true);
  });
}

void close_failed_passes() {
  std::vector<int64_t> failed;
  for (const auto& [number, end] : pass_ends()) {
    if (end.pass.expired()) {
      failed.push_back(number);
    }
  }
  for (const int64_t number : failed) {
    run_pass_end(number, false);
  }
}

}  // namespace tse::offload
