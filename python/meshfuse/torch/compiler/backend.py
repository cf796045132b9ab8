"""From the graph that Dynamo captured to PyTorch ops and fusions."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

import meshfuse as mf
from meshfuse.torch.compiler.decompositions import decompositions
from meshfuse.torch.compiler.grouping import group_nodes
from meshfuse.torch.compiler.report import Report
from meshfuse.torch.compiler.rewrite import rewrite
from meshfuse.torch.compiler.roles import assign_roles
from meshfuse.torch.compiler.sizes import Symbols
from meshfuse.torch.compiler.streams import run_on_marked_streams, uses_streams


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(..., backend="meshfuse")` calls. The options are `report` and `fuse_dropout`."""
    settings = dict(options or {})
    report = settings.pop("report", None)
    fuse_dropout = settings.pop("fuse_dropout", False)
    if settings or mode:
        raise mf.Error(
            f"meshfuse has the options report and fuse_dropout, and no modes; got {mode or list(settings)}"
        )
    if uses_streams(module):
        if report is not None:
            report.add_whole(module, "its graph uses streams")
        return run_on_marked_streams(module)
    compiler = functools.partial(compile_graph, report=report)
    return aot_autograd(
        fw_compiler=compiler,
        bw_compiler=compiler,
        decompositions=decompositions(fuse_dropout),
        partition_fn=min_cut_rematerialization_partition,
    )(module, example_inputs)


def compile_graph(
    module: fx.GraphModule, example_inputs: Sequence[Any], report: Report | None = None
) -> Callable[[list[Any]], Any]:
    """Compiles one forward or backward graph of ATen ops. The result empties its list of arguments."""
    symbols = Symbols(module.graph)
    roles, reasons = assign_roles(module.graph, symbols)
    steps = group_nodes(module.graph, roles)
    compiled = rewrite(module, steps, roles, symbols, Counter() if report is None else report.handed_back)
    if report is not None:
        report.add(steps, reasons, compiled)

    def boxed(arguments: list[Any]) -> Any:
        return compiled.forward(arguments)

    boxed._boxed_call = True  # type: ignore[attr-defined]
    return boxed
