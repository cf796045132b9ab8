"""Plans a tensor-parallel Llama under torch.compile, with its collectives left to PyTorch and taken.

One process traces rank 0 of a fake process group, on tensors that have no memory. So the counts are those
of the plans, and every time is predicted.
"""

import argparse
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import fx
from torch._subclasses import FakeTensorMode
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor.parallel import loss_parallel
from torch.testing._internal.distributed.fake_pg import FakeStore

import meshfuse as mf
from meshfuse.torch.compiler.calls.boxed_call import Boxed
from meshfuse.torch.compiler.calls.fused_group import FusedGroup
from meshfuse.torch.compiler.collectives.ranks import groups_of
from meshfuse.torch.compiler.collectives.recognition import copy_of, recognize
from meshfuse.torch.compiler.collectives.shared_graph import Compile, ranks_for
from meshfuse.torch.compiler.settings import Settings
from parallel_llama import Llama, Shape, parallelize

LLAMA_8B = Shape(layers=2, width=4096, head_width=128, key_heads=8, hidden_width=14336, vocabulary=128256)


@dataclass
class Traced:
    """The fusions of a step in the order of their calls, with the collectives outside them and inside."""

    pytorchs_collectives: int = 0
    alone: list[mf.Fusion] = field(default_factory=list)
    taken: list[mf.Fusion] = field(default_factory=list)


def fusions_of(compiled: fx.GraphModule) -> list[mf.Fusion]:
    return [group.programs[0].fusion for group in compiled.children() if isinstance(group, FusedGroup)]


@contextlib.contextmanager
def set_default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """`Module.to` cannot convert fake parameters."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextlib.contextmanager
def fake_ranks(count: int) -> Iterator[None]:
    dist.init_process_group("fake", rank=0, world_size=count, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def traced_without_ranks(count: int) -> Iterator[tuple[DeviceMesh, Traced]]:
    """Within it new tensors have no memory, and the backend records each graph's fusions and runs none."""
    traced = Traced()

    def compile_both(module: fx.GraphModule, settings: Settings, compile_graph: Compile) -> Boxed:
        traced.pytorchs_collectives += groups_of(module.graph).total()
        traced.taken += fusions_of(compile_graph(recognize(module, ranks_for(module.graph, settings))[0]))
        traced.alone += fusions_of(compile_graph(copy_of(module)))
        return lambda arguments: module(*arguments)

    torch.compiler.reset()
    with (
        fake_ranks(count),
        mock.patch("meshfuse.torch.compiler.backend.compile_with_collectives", compile_both),
    ):
        mesh = init_device_mesh("cpu", (count,))
        with FakeTensorMode(allow_non_fake_inputs=True):
            yield mesh, traced


def trace(shape: Shape, ranks: int, batch: int, length: int, trains: bool, shards_sequence: bool) -> Traced:
    with traced_without_ranks(ranks) as (mesh, traced), loss_parallel(), torch.set_grad_enabled(trains):
        with set_default_dtype(torch.bfloat16):
            model = Llama(shape)
        parallelize(model, mesh, shards_sequence)
        tokens = torch.zeros(batch, length, dtype=torch.int64)
        loss = torch.compile(model, backend="meshfuse", fullgraph=True)(tokens, tokens.clone())
        if trains:
            loss.backward()
    return traced


def plans_of(fusions: list[mf.Fusion], **options: Any) -> list[mf.PlanDescription]:
    return [mf.Planner(fusion, strict_communication=True, **options).describe() for fusion in fusions]


def launches_of(plans: list[mf.PlanDescription]) -> list[mf.StepDescription]:
    return [
        step for plan in plans for step in plan.steps if step.parts and step.kind not in ("kernel", "copy")
    ]


def row(name: str, plans: list[mf.PlanDescription], outside: int = 0, seconds_outside: float = 0) -> str:
    """`outside` collectives stand between the fusions, and the traced graph waits for each at once."""
    steps, launches = [step for plan in plans for step in plan.steps], launches_of(plans)
    cells = [
        name,
        f"{len(plans)} ({sum(plan.world_size > 1 for plan in plans)})",
        sum(step.kind == "kernel" for step in steps),
        f"{outside + sum(len(step.parts) for step in launches)} in {outside + len(launches)}",
        sum(len(step.parts) for step in steps if step.kind == "kernel"),
        sum(tensor.op.startswith("ring_") for plan in plans for tensor in plan.tensors),
        f"{(seconds_outside + sum(plan.exposed_seconds for plan in plans)) * 1e3:.2f}",
        f"{(seconds_outside + sum(plan.estimated_seconds for plan in plans)) * 1e3:.2f}",
    ]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--forward", action="store_true", help="no backward pass")
    parser.add_argument("--whole-sequence", action="store_true", help="no sequence parallelism")
    given = parser.parse_args()
    traced = trace(
        LLAMA_8B, given.ranks, given.batch, given.length, not given.forward, not given.whole_sequence
    )
    headings = ["Fusions (with a mesh)", "Kernels", "Collectives in launches", "In kernels", "Rings"]
    print("| |", " | ".join(headings), "| Exposed ms | All ms |")
    print("|---" * 8 + "|")
    taken = plans_of(traced.taken)
    seconds = sum(step.estimated_seconds for step in launches_of(taken))
    print(row('`collectives="pytorch"`', plans_of(traced.alone), traced.pytorchs_collectives, seconds))
    print(row("Default", taken))
    print(row("`peer_memory=True`", plans_of(traced.taken, peer_memory=True)))


if __name__ == "__main__":
    main()
