"""Walking the nested lists, tuples and dicts that an op takes and returns."""

from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = ["tree_leaves", "tree_map", "tree_map_only"]
