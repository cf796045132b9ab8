"""Notices when the Python state that a trace has read is no longer what it was."""

import contextlib
import dis
import functools
import inspect
import operator
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

_TABLES = ("_parameters", "_buffers", "_modules", "_forward_pre_hooks", "_forward_hooks", "_backward_hooks")


def _is_same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and a == b)


@functools.cache
def _globals_read_by(code: types.CodeType) -> list[str]:
    """Not `co_names`, which would take the `loss` of `output.loss` for the variable of a training loop."""
    inner = (x for x in code.co_consts if isinstance(x, types.CodeType))
    own = [x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL"]
    return own + [name for x in inner for name in _globals_read_by(x)]


def _variables_of(function: types.FunctionType) -> dict[str, Any]:
    """Those from outside that it reads."""
    named = {name: function.__globals__.get(name) for name in _globals_read_by(function.__code__)}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has no value yet
            named[name] = cell.cell_contents
    return named


class Watch:
    """Holds the attributes of modules, `training` and the parameters among them, and a function's variables.

    It compares by identity, so it does not see a change inside a list or a configuration object.
    """

    def __init__(self) -> None:
        self.paths: dict[torch.nn.Module, str] = {}
        # The owner, the table, and a copy.
        self._tables: list[tuple[str, dict[Any, Any], dict[Any, Any]]] = []
        self._functions: list[tuple[types.FunctionType, dict[str, Any]]] = []

    def add(self, x: object, path: str = "") -> None:
        if isinstance(x, torch.nn.Module) and x not in self.paths:
            for name, module in x.named_modules(prefix=path):
                if module not in self.paths:
                    self.paths[module] = name
                    tables = [vars(module), *(getattr(module, table) for table in _TABLES)]
                    self._tables += [(name, table, dict(table)) for table in tables]
        elif inspect.ismethod(x):
            self.add(x.__self__, path)
        elif isinstance(x, functools.partial):
            for part in (x.func, *x.args, *x.keywords.values()):
                self.add(part, path)
        elif inspect.isfunction(x):
            variables = _variables_of(x)
            self._functions.append((x, variables))
            for name, value in variables.items():
                if isinstance(value, torch.nn.Module):
                    self.add(value, name)

    @contextlib.contextmanager
    def following_calls(self, running: list[str]) -> Iterator[None]:
        """Adds each module that is called meanwhile, and keeps the paths of those that run in `running`."""

        def enter(module: torch.nn.Module, args: object) -> None:
            self.add(module, type(module).__name__)
            running.append(self.paths[module])

        def leave(module: torch.nn.Module, args: object, result: object) -> None:
            running.pop()

        with register_module_forward_pre_hook(enter), register_module_forward_hook(leave, always_call=True):
            yield

    def undo(self, is_unwanted: Callable[[object], bool]) -> list[str]:
        """Takes back the assignments of unwanted values, and returns their names. Accepts all others."""
        undone = []
        for owner, table, before in self._tables:
            for name, value in list(table.items()):
                if value is not before.get(name) and is_unwanted(value):
                    undone.append(f"{owner}.{name}".lstrip("."))
                    if name in before:
                        table[name] = before[name]
                    else:
                        del table[name]
            before.clear()
            before.update(table)
        return undone

    def names_of_tensors(self) -> dict[int, str]:
        """By id. Of a tied weight's names, the first."""
        named = [(f"{owner}.{name}", x) for owner, _, table in self._tables for name, x in table.items()]
        named += [item for _, variables in self._functions for item in variables.items()]
        return {id(x): name.lstrip(".") for name, x in reversed(named) if isinstance(x, torch.Tensor)}

    def is_unchanged(self) -> bool:
        def same(now: Mapping[Any, Any], before: Mapping[Any, Any]) -> bool:
            # This runs for each table at each call, and the first test takes no Python for an entry.
            return len(now) == len(before) and (
                all(map(operator.is_, now.values(), before.values()))
                or all(map(_is_same, now.values(), before.values()))
            )

        return all(same(now, before) for _, now, before in self._tables) and all(
            same(_variables_of(function), before) for function, before in self._functions
        )
