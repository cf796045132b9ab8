"""Counts the collectives of one forward and backward pass of a Llama: meshfuse's choice, and DTensor's plans.

python examples/transformers_llama/compare.py --model llama3-8b --dp 4 --length 8192

It runs on a fake process group and fake tensors, so it needs one process and little memory. Both sides
start from the same placements of parameters and tokens. Both end with the loss on all ranks, and with each
gradient in its parameter's placements. A launch is one call of the communication library, and may carry
several tensors. Bytes are those of the rank that receives most: (n - 1) / n of the whole tensor in a group
of n, and twice that for an all-reduce. Under DTensor's plans all ranks receive the same.
"""

import argparse
import contextlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import llama
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from meshfuse.torch import distribute, record_plans


@dataclass
class Traffic:
    launches: Counter[str] = field(default_factory=Counter)  # by kind
    received: int = 0

    def add(self, kind: str, received: int) -> None:
        self.launches[kind] += 1
        self.received += received


def with_meshfuse(model: torch.nn.Module, tokens: torch.Tensor, mesh: DeviceMesh, fsdp: bool) -> Traffic:
    llama.shard_parameters(model, mesh, fsdp)
    batch = llama.shard_batch(tokens, mesh)
    with contextlib.ExitStack() as stack:
        by_rank = [stack.enter_context(record_plans(rank)) for rank in range(mesh.size())]
        distribute(model)(batch, labels=batch).loss.backward()
    traffic = [Traffic() for _ in by_rank]
    for own, plans in zip(traffic, by_rank, strict=True):
        for step in (step for plan in plans for step in plan.steps if step.bytes_received is not None):
            own.add(step.kind, step.bytes_received)
    return max(traffic, key=lambda own: own.received)


class CountCollectives(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.traffic = Traffic()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # DTensor goes first, and its collectives come back here
        result = op(*args, **(kwargs or {}))
        match op.namespace, op._opname:
            case "_c10d_functional", "all_gather_into_tensor":
                self._add("all_gather", result, args[1])
            case "_c10d_functional", "reduce_scatter_tensor":
                self._add("reduce_scatter", args[0], args[2])
            case "_c10d_functional", "all_reduce":
                group = _resolve_process_group(args[2]) if isinstance(args[2], str) else args[2]
                self._add("all_reduce", args[0], group.size())
            case "c10d", "_allgather_base_":
                self._add("all_gather", args[0], args[0].numel() // args[1].numel())
            case "c10d", "_reduce_scatter_base_":
                self._add("reduce_scatter", args[1], args[1].numel() // args[0].numel())
            case "_c10d_functional", "wait_tensor" | "_wrap_tensor_autograd":
                pass
            case "_c10d_functional" | "_c10d_functional_autograd" | "c10d" | "_dtensor", _:
                raise NotImplementedError(f"{op} is not counted")
        return result

    def _add(self, kind: str, whole: torch.Tensor, ranks: int) -> None:
        passes = 2 if kind == "all_reduce" else 1
        self.traffic.add(kind, passes * whole.numel() * whole.element_size() * (ranks - 1) // ranks)


def hand_plan(cuts_sequence: bool) -> dict[str, Any]:
    """Megatron's tensor parallelism. The norms and the residual stream are whole, or are cut by position."""
    between = Shard(1) if cuts_sequence else Replicate()
    rowwise = RowwiseParallel(output_layouts=between, use_local_output=not cuts_sequence)
    norms = ["model.layers.*.*_layernorm", "model.norm"] if cuts_sequence else []
    return {
        "model.embed_tokens": RowwiseParallel(
            input_layouts=Replicate(), output_layouts=between, use_local_output=not cuts_sequence
        ),
        "model.layers.*.self_attn": PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": between},
            desired_input_kwarg_layouts={"hidden_states": Replicate()},
        ),
        "model.layers.*.self_attn.[qkv]_proj": ColwiseParallel(),
        "model.layers.*.self_attn.o_proj": rowwise,
        "model.layers.*.mlp": PrepareModuleInput(input_layouts=between, desired_input_layouts=Replicate()),
        "model.layers.*.mlp.gate_proj": ColwiseParallel(),
        "model.layers.*.mlp.up_proj": ColwiseParallel(),
        "model.layers.*.mlp.down_proj": rowwise,
        "lm_head": ColwiseParallel(input_layouts=between, output_layouts=Shard(-1), use_local_output=False),
        **dict.fromkeys(norms, SequenceParallel()),
    }


def with_dtensor(
    model: Any, tokens: torch.Tensor, mesh: DeviceMesh, fsdp: bool, cuts_sequence: bool
) -> Traffic:
    parallelize_module(model, mesh["tp"], hand_plan(cuts_sequence), src_data_rank=None)
    if fsdp:
        with unset_fake_temporarily():  # it makes a mesh, which needs real tensors
            for module in (*model.model.layers, model):
                fully_shard(module, mesh=mesh["dp"])
    batch = llama.shard_batch(tokens, mesh).to_local()
    with CountCollectives() as counter, loss_parallel():
        loss = model(batch, labels=batch).loss
        loss.backward()
        all_reduce(loss.detach().full_tensor(), "avg", mesh["dp"])
        for name, parameter in model.named_parameters():
            gradient = parameter.grad
            if isinstance(parameter, DTensor):  # on the axes that it names; along others it is replicated
                lies = dict(zip(parameter.device_mesh.mesh_dim_names, parameter.placements, strict=True))
                wanted = dict(zip(mesh.mesh_dim_names, llama.placements_of(name, mesh, fsdp), strict=True))
                assert dict.fromkeys(wanted, Replicate()) | lies == wanted, (name, lies)
                gradient = gradient.redistribute(placements=parameter.placements).to_local()
            if not fsdp:
                all_reduce(gradient, "avg", mesh["dp"])
    return counter.traffic


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", choices=llama.SIZES, default="tiny")
    parser.add_argument("--layers", type=int, help="in place of the model's own number")
    parser.add_argument("--dp", type=int, default=2)
    parser.add_argument("--tp", type=int, default=2)
    parser.add_argument("--batch", type=int, default=4, help="sequences on the whole mesh")
    parser.add_argument("--length", type=int, default=8, help="tokens in a sequence")
    options = parser.parse_args()

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=options.dp * options.tp)
    mesh = init_device_mesh("cpu", (options.dp, options.tp), mesh_dim_names=("dp", "tp"))
    sides = {
        "DTensor, tensor parallel": lambda *job: with_dtensor(*job, cuts_sequence=False),
        "DTensor, sequence parallel too": lambda *job: with_dtensor(*job, cuts_sequence=True),
        "meshfuse": with_meshfuse,
    }
    torch.set_default_dtype(torch.float32 if options.model == "tiny" else torch.bfloat16)
    print("| Weights along dp | Plan | Launches | Bytes received | Kinds |\n|---|---|---|---|---|")
    for fsdp in (False, True):
        for side, count in sides.items():
            with FakeTensorMode(allow_non_fake_inputs=True):
                model = llama.build(options.model, options.layers)
                traffic = count(
                    model, torch.zeros(options.batch, options.length, dtype=torch.int64), mesh, fsdp
                )
            kinds = ", ".join(f"{n} {kind}" for kind, n in sorted(traffic.launches.items()))
            weights = "Sharded" if fsdp else "Replicated"
            print(
                f"| {weights} | {side} | {traffic.launches.total()} | {traffic.received:,} | {kinds} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
