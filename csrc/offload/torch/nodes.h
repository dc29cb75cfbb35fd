// What autograd's private state says of its nodes and passes.
#pragma once

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/autograd/python_function.h>

#include <cstring>
#include <unordered_set>

#include "callers.h"

namespace tse::compat {

// An autograd node, by the thread that made it and its number on that thread.
using NodeKey = std::pair<uint64_t, uint64_t>;

inline NodeKey key_of(const torch::autograd::Node& node) {
  return {node.thread_id(), node.sequence_nr()};
}

inline NodeKey next_node() {
  return {at::RecordFunction::currentThreadId(), at::sequence_number::peek()};
}

// A node is made just before it saves its tensors.
inline NodeKey newest_node() {
  return {at::RecordFunction::currentThreadId(), at::sequence_number::peek() - 1};
}

// Whether the node is one that torch generates from its derivative formulas.
inline bool is_built_in(const torch::autograd::Node& node) {
  return std::strstr(typeid(node).name(), "generated") != nullptr;
}

// 0 unless the node's input is a plain dense gradient on the device.
inline size_t gradient_bytes(const torch::autograd::Node& node, size_t input, c10::Device device) {
  const auto& layout = node.input_metadata(input);
  if (layout.was_default_constructed() || layout.device() != device ||
      layout.layout() != at::kStrided || layout.is_nested_tensor() || layout.is_tensor_subclass()) {
    return 0;
  }
  size_t nbytes = layout.dtype().itemsize();
  for (const c10::SymInt& length : layout.shape_as_dim_vector()) {
    nbytes *= size_t(length.maybe_as_int().value_or(0));
  }
  return nbytes;
}

// The bytes of the plain dense gradients on the device that the running node is going to make.
inline size_t coming_gradient_bytes(c10::Device device) {
  size_t nbytes = 0;
  const auto node = torch::autograd::get_current_node();
  for (size_t index = 0; node && index < node->num_outputs(); ++index) {
    const auto& edge = node->next_edge(index);
    if (edge.is_valid() && node->task_should_compute_output(index)) {
      nbytes += gradient_bytes(*edge.function, edge.input_nr, device);
    }
  }
  return nbytes;
}

// Null for no node. The text lives as long as the process, and equal names have one address.
inline const char* lasting_name(const torch::autograd::Node* node) {
  static auto* names = new std::unordered_set<std::string>;
  static auto* built_in = new std::unordered_map<const std::type_info*, const char*>;
  if (node == nullptr) {
    return nullptr;
  }
  if (const auto known = built_in->find(&typeid(*node)); known != built_in->end()) {
    return known->second;
  }
  const char* name = names->insert(node->name()).first->c_str();
  if (is_built_in(*node)) {  // All Python functions share one type.
    built_in->emplace(&typeid(*node), name);
  }
  return name;
}

// Whether the node is a Python Function's that is saving its tensors right now. torch reserves room
// for exactly those, and then adds them one by one.
template <typename NodePointer>
bool function_is_saving(const NodePointer& node) {
  const auto object = py::reinterpret_steal<py::object>(torch::autograd::functionToPyObject(node));
  if (!object || !THPFunction_Check(object.ptr())) {
    return false;
  }
  const auto& function = *reinterpret_cast<THPFunction*>(object.ptr());
  return !function.has_freed_buffers &&
         function.saved_variables.size() < function.saved_variables.capacity();
}

// -1 outside a backward pass.
inline int backward_pass_id() {
  return torch::autograd::get_current_graph_task_id();
}

// Whether the node that is saving the tensor is the one that made it. A pack hook is not told.
inline bool is_saved_by_its_maker(const at::Tensor& tensor) {
  const auto& maker = tensor.grad_fn();
  if (!maker) {
    return false;
  }
  if (!is_built_in(*maker) && function_is_saving(maker)) {
    return true;
  }
  // A view whose base has been written to gets its new node after the op that reads it does.
  const auto leads_to_the_newest = [](const torch::autograd::Edge& edge) {
    return edge.function && key_of(*edge.function) == newest_node();
  };
  const auto& edges = maker->next_edges();
  if (key_of(*maker) != newest_node() &&
      std::none_of(edges.begin(), edges.end(), leads_to_the_newest)) {
    return false;
  }
  // The newest node is the saver, with two exceptions. Checkpointing saves a region's inputs with
  // no node. A Function's forward may have made nodes, though a view that it wrote to gets one too.
  const bool is_region_input = checkpoint_is_the_caller() && !caller_is_named("backward");
  return !is_region_input && (tensor.is_view() || !caller_is_in_module("torch.autograd.function"));
}

}  // namespace tse::compat
