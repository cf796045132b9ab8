"""The function that AOTAutograd calls for a compiled graph, which ties profiles and errors to the model."""

import functools
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.autograd import profiler

import meshfuse as mf

Boxed = Callable[[list[Any]], Any]  # takes its arguments as one list, which it empties


def marked_as_boxed(run: Boxed) -> Boxed:
    """AOTAutograd would else pass it the arguments one by one."""
    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def boxed_call(run: Boxed) -> Boxed:
    """While no profiler runs, it costs one test of a flag."""

    def boxed(arguments: list[Any]) -> Any:
        try:
            if profiler._is_profiler_enabled:  # torch.profiler does not read the steps' NVTX ranges
                make_range = torch._C._profiler._RecordFunctionFast
                return mf.observe_steps(make_range, functools.partial(run, arguments))
            return run(arguments)
        except Exception as error:
            if origin := _origin_of_failure(error):
                error.add_note(f"The op is {origin}")
            raise

    return marked_as_boxed(boxed)


def _origin_of_failure(error: Exception) -> str | None:
    """For one of PyTorch's ops between fusions. The graph's code has a line `name = op(...)` for each."""
    for frame, line in traceback.walk_tb(error.__traceback__):
        compiled = frame.f_locals.get("self")
        if isinstance(compiled, fx.GraphModule) and frame.f_code is compiled.forward.__code__:
            name = compiled.code.splitlines()[line - 1].split()[0]
            return next((x.meta.get("origin") for x in compiled.graph.nodes if x.name == name), None)
    return None
