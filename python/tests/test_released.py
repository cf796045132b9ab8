"""The programs and type stubs of the last release, which are never edited: see tests/released/README.md."""

import ast
import runpy
from pathlib import Path

import pytest

import meshfuse as mf

RELEASE = Path(__file__).resolve().parents[2] / "tests/released/0.1.0/python"


def test_the_program_of_the_bindings_runs(monkeypatch):
    monkeypatch.setenv("MESHFUSE_CACHE_MB", "0")  # it tunes a kernel that other tests have too
    runpy.run_path(str(RELEASE / "bindings.py"), run_name="released")


@pytest.mark.usefixtures("report")
@pytest.mark.parametrize("name", ["pytorch", "pytorch_page"])
def test_a_pytorch_program_runs(name):
    runpy.run_path(str(RELEASE / f"{name}.py"), run_name="released")


@pytest.mark.parametrize("name", ["pytorch_on_ranks", "pytorch_page_on_ranks"])
def test_a_pytorch_program_runs_on_two_ranks(name, torchrun, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torchrun(RELEASE / f"{name}.py", 2)


def test_the_libtorch_program_runs(root, command):
    command(root / "build/tests/released_torch_header")


def declarations(body, prefix=""):
    """Each name of a stub with its node, once for each overload."""
    for node in body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            yield prefix + node.name, node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            yield prefix + ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target), node
        if isinstance(node, ast.ClassDef):
            yield from declarations(node.body, f"{node.name}.")


def parameters(function):
    """By name: the position, or None for a keyword, and the default, or None."""
    given = function.args
    positional = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults + given.kw_defaults
    return {
        x.arg: (i if x in positional else None, default and ast.unparse(default))
        for i, (x, default) in enumerate(zip(positional + given.kwonlyargs, defaults, strict=True))
    }


def serves(new, old):
    """Whether all that was written for the old declaration fits the new one."""
    if not isinstance(old, ast.FunctionDef):
        return type(new) is type(old)
    before, now = parameters(old), parameters(new)
    return (
        all(now.get(name) == place for name, place in before.items())
        and all(default is not None for name, (_, default) in now.items() if name not in before)
        and [*map(ast.unparse, new.decorator_list)].count("property")
        == [*map(ast.unparse, old.decorator_list)].count("property")
        and (new.returns and ast.unparse(new.returns)) == (old.returns and ast.unparse(old.returns))
    )


def test_every_name_and_parameter_of_the_stubs_is_kept():
    stubs = RELEASE / "core.pyi", Path(mf.__file__).with_name("_core.pyi")
    before, now = (list(declarations(ast.parse(path.read_text()).body)) for path in stubs)
    assert len(before) > 300
    assert [name for name, old in before if not any(x == name and serves(new, old) for x, new in now)] == []
