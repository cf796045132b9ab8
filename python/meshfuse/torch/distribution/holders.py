"""Tensors inside objects that are no pytrees, such as a model's cache of keys and values."""

import copy
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.utils import _pytree as pytree


def tensors_in(root: object) -> list[torch.Tensor]:
    """Those in its containers and attributes, at any depth. Modules, functions and meshes count as empty."""
    tensors, seen, pending = [], set(), [root]
    while pending:
        x = pending.pop()
        if id(x) in seen or callable(x) or inspect.ismodule(x) or isinstance(x, DeviceMesh):
            continue
        seen.add(id(x))
        if isinstance(x, torch.Tensor):
            tensors.append(x)
        elif isinstance(x, dict | list | tuple | set):
            pending += x.values() if isinstance(x, dict) else x
        else:
            pending += getattr(x, "__dict__", {}).values()
    return tensors


class Returned:
    """What the traced code returned, as a pattern for the result of each call."""

    def __init__(self, value: object) -> None:
        leaves, self._spec = pytree.tree_flatten(value)
        self._leaves = [(x, tensors_in(x)) for x in leaves]
        self.tensors = [x for _, held in self._leaves for x in held]

    def with_tensors(self, tensors: Iterator[torch.Tensor]) -> Any:
        # The memo of `deepcopy` tells it that each old tensor has a copy already.
        leaves = [
            copy.deepcopy(x, {id(old): next(tensors) for old in held}) if held else x
            for x, held in self._leaves
        ]
        return pytree.tree_unflatten(leaves, self._spec)
