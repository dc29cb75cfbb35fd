"""Keeps the views of _views.py across the edge of a compiled graph.

AOTAutograd finds the outputs that are views by their storages, and a wrapper's storage is not that
of its core. So it would return `t` and `Mine(t)` as unrelated tensors in the same memory, and a
later write to one would miss the history of the other. We therefore stand between Dynamo and its
backend. The graph returns such outputs as tensors that are no views, and they are made views again
when it has run.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from torch_storage_ext._torch import views
from torch_storage_ext._torch.dynamo import example_of, put_before_backend, whole_in_graph
from torch_storage_ext.subclass import _views


def watch_graph() -> None:
    """If Dynamo is tracing, makes the outputs of its graph keep their views."""
    put_before_backend(_compile)


unwrap = whole_in_graph(_views.unwrap)


class _Family(NamedTuple):
    """Outputs that are views of one tensor, of which some are across a wrapper's boundary."""

    base_is_input: bool
    base: int  # Its place among the inputs, or else among the outputs.
    views: list[int]


def _core(tensor: Tensor) -> Tensor:
    """The core of `tensor`, with its history, as a tensor that autograd knows as no view.

    The core carries the history because a compiled backward fails if a wrapper among the outputs
    gets no gradient, as happens when a write has given that wrapper a new history.
    """
    return _views.with_history_of(_views.peel(tensor)[1].detach(), tensor)


def _compile(backend: Any, module: GraphModule, examples: Any) -> Any:
    graph = module.graph
    inputs = [node for node in graph.nodes if node.op == "placeholder"]
    (end,) = [node for node in graph.nodes if node.op == "output"]
    outputs = list(end.args[0])
    count = len(outputs)
    families = _families(list(graph.nodes), inputs, outputs)
    if not families:
        return backend(module, examples)

    def add_call(function: Any, node: Node) -> Node:
        with graph.inserting_before(end):
            call = graph.call_function(function, (node,))
        call.meta["example_value"] = function(example_of(node))
        return call

    # From the place of each output that becomes its core, to that of the tensor with its layers.
    whole_at = {}
    for family in families:
        for place in [*family.views, *([] if family.base_is_input else [family.base])]:
            node, whole_at[place] = outputs[place], place
            outputs[place] = add_call(_core, node)
            if _views.peel(example_of(node))[0]:
                whole_at[place] = len(outputs)
                outputs.append(add_call(torch.detach, node))
    end.args = (tuple(outputs),)
    module.recompile()
    compiled = backend(module, examples)

    def run(*args: Any) -> Any:
        results = list(compiled(*args))
        for place, whole in whole_at.items():
            results[place] = _views.with_history_of(results[whole].detach(), results[place])
        for family in families:
            base = (args if family.base_is_input else results)[family.base]
            for place in family.views:
                _views.attach(results[place], base)
        return results[:count]

    return run


def _families(nodes: list[Node], inputs: list[Node], outputs: list[Any]) -> list[_Family]:
    """Finds the families. A base that is neither an input nor an output is added to `outputs`."""
    first_node: dict[int, Node] = {}  # By the id of a root. Later views of it lie within this one.
    for node in nodes:
        if isinstance(fake := example_of(node), Tensor):
            first_node.setdefault(id(views.root_of(fake)), node)
    members = defaultdict(list)
    for place, node in enumerate(outputs):
        if isinstance(fake := example_of(node), Tensor) and node not in inputs:
            members[first_node[id(views.root_of(fake))]].append(place)

    families = []
    for base, places in members.items():
        fakes = [example_of(node) for node in (base, *(outputs[place] for place in places))]
        crosses = len({len(_views.peel(fake)[0]) for fake in fakes}) > 1
        if not crosses or (base not in inputs and len(places) == 1):
            continue
        if base in inputs:
            families.append(_Family(True, inputs.index(base), places))
            continue
        if base not in outputs:
            outputs.append(base)
        own = outputs.index(base)
        families.append(_Family(False, own, [place for place in places if place != own]))
    return families
