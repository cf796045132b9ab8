"""Shows what a compiled graph runs, for `TORCH_LOGS=output_code` and for `TORCH_TRACE`."""

import functools
import logging

from torch import fx
from torch._inductor.codecache import output_code_log
from torch._logging import trace_structured

import meshfuse as mf
from meshfuse.torch.compiler.calls.fused_group import FusedGroup
from meshfuse.torch.compiler.fusing.program import Program
from meshfuse.torch.compiler.graph.origin import origin_of
from meshfuse.torch.tensors import open_device


def log_output_code(compiled: fx.GraphModule) -> None:
    text = functools.cache(lambda: _text_of(compiled))
    if output_code_log.isEnabledFor(logging.DEBUG):
        output_code_log.debug("Output code of meshfuse:\n%s", text())
    trace_structured(
        "artifact", lambda: {"name": "meshfuse_output_code", "encoding": "string"}, payload_fn=text
    )


def _text_of(compiled: fx.GraphModule) -> str:
    parts = [compiled.code.strip()]
    if left := [x for x in compiled.graph.nodes if x.op == "call_function" and "origin" in x.meta]:
        parts += ["==== What PyTorch runs ====", "\n".join(f"{x.name}: {origin_of(x)}" for x in left)]
    for name, group in compiled.named_children():
        if isinstance(group, FusedGroup):
            parts += _parts_of(name, group.programs[0])
    return "\n\n".join(parts)


def _parts_of(name: str, program: Program) -> list[str]:
    """At the sizes and strides that were traced."""
    ranks = program.ranks
    try:
        planner = mf.Planner(program.fusion, **(ranks.executor_options if ranks else {}))
        rank, arch = ranks.group.rank() if ranks else 0, open_device(program.device).arch
        steps, kernels = str(planner.describe(rank, arch)), planner.emit_source(rank, arch)
    except mf.Error as refusal:
        return [f"==== {name} cannot be planned ====", str(refusal)]
    return [
        f"==== The steps of {name} ====",
        steps.strip(),
        f"==== The kernels of {name} ====",
        kernels.strip(),
    ]
