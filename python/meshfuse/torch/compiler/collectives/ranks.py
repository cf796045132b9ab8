"""The process group that a graph's fusions communicate in."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import fx

import meshfuse as mf
from meshfuse.torch.compiler.graph.nodes import arguments_of
from meshfuse.torch.process_group import connect

# All ranks of a group take part in these, as they do not in a send or a receive.
_KINDS = (
    "all_gather_into_tensor",
    "reduce_scatter_tensor",
    "all_reduce",
    "all_to_all_single",
    "shard_dim_alltoall",
)


@dataclass(frozen=True, eq=False)
class Ranks:
    """Stands in the `meta` of each node that needs a mesh, as "ranks"."""

    group_name: str  # and not the group, which `destroy_process_group` must be able to destroy
    size: int
    device: torch.device
    executor_options: Mapping[str, Any]

    @property
    def group(self) -> dist.ProcessGroup:
        return group_named(self.group_name)

    def communicator(self) -> mf.Communicator:
        return connect(self.device, self.group)


def group_named(name: Any) -> dist.ProcessGroup:
    return dist.distributed_c10d._resolve_process_group(name)


def kind_of(node: fx.Node) -> str | None:
    """None unless the node starts one of the collectives of PyTorch's that a fusion can do."""
    op = node.target
    if not isinstance(op, torch._ops.OpOverload) or op.namespace not in ("_c10d_functional", "_dtensor"):
        return None
    kind = str(op).split(".")[1].removesuffix("_coalesced")
    return kind if kind in _KINDS else None


def group_name_of(node: fx.Node) -> str | None:
    """Of such a collective, unless its group is an argument of the graph."""
    name = arguments_of(node)["group_name"] if kind_of(node) else None
    return name if isinstance(name, str) else None


def groups_of(graph: fx.Graph) -> Counter[str]:
    """How many collectives each group has, in the order of the groups' first ones."""
    return Counter(name for node in graph.nodes if (name := group_name_of(node)) is not None)
