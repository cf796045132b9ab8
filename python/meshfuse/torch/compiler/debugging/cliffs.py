"""Warns of what runs much slower here than under Inductor."""

import warnings
from collections.abc import Iterable, Mapping

import torch
from torch import fx

from meshfuse.torch.compiler.fusing.grouping import Group, Step
from meshfuse.torch.compiler.graph.sizes import UNKNOWN_SIZE

_NAMED_OPS = 3

# Python's own memory of warnings is cleared whenever a filter changes, which compiling does.
_warned: set[str] = set()


class SlowPathWarning(UserWarning):
    """Part of a compiled function runs much slower than it would under Inductor. Its results are right."""


def warn_once(what: str, why: str) -> None:
    if what not in _warned:
        warnings.warn(f"meshfuse is slow for {what}: {why}", SlowPathWarning, stacklevel=2)
        _warned.add(what)


def warn_of_ops(nodes: Iterable[fx.Node], reason: str) -> None:
    """For ops that meshfuse has, and that PyTorch runs all the same."""
    ops = [x.target for x in nodes if isinstance(x.target, torch._ops.OpOverload) and not x.target.is_view]
    names = ", ".join(map(str, ops[:_NAMED_OPS]))
    if ops:
        more = f" and {len(ops) - _NAMED_OPS} more ops" if len(ops) > _NAMED_OPS else ""
        warn_once(names + more, f"PyTorch runs each by itself, since {reason}")


def warn_of_unfused(steps: list[Step], reasons: Mapping[fx.Node, str]) -> None:
    warn_of_ops((node for node, reason in reasons.items() if reason == UNKNOWN_SIZE), UNKNOWN_SIZE)
    for step in steps:
        if isinstance(step, Group) and step.refusal is not None:
            warn_of_ops(step.members, step.refusal)
