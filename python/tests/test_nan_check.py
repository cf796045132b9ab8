"""`check_nans` names the op whose NaN reaches a result."""

import math
import re
import runpy

import pytest
import torch
from compiling import DEVICE, check, compiled, randn, tensor
from torch import nn

import meshfuse as mf


def line(function, offset):
    return f"{__file__}:{function.__code__.co_firstlineno + offset}"


def complaint(call, *arguments):
    with pytest.raises(mf.Error) as error:
        call(*arguments)
    return str(error.value)


def checked(function, report):
    return compiled(function, report, check_nans=True)


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Root(), Root()])

    def forward(self, x):
        return self.layers[1](self.layers[0](x) - 1) * 0


def test_it_names_the_op_the_module_and_the_line(report):
    model = Model()
    fast = checked(model, report)
    check(model, fast, tensor([4.0, 9.0], requires_grad=True))
    assert complaint(fast, tensor([0.25, 9.0], requires_grad=True)).splitlines() == [
        f"aten.sqrt in layers.1 at {line(Root.forward, 1)} made a NaN",
        "  operand 0: float32[2] from -0.5 to 2",
    ]
    # The derivative of the second root at 0 is 0 / 0.
    y = fast(tensor([1.0, 9.0], requires_grad=True))
    assert complaint(y.sum().backward).startswith(
        f"aten.div in the backward of layers.1 at {line(Root.forward, 1)} made a NaN"
    )
    assert complaint(fast, tensor([math.nan, 9.0], requires_grad=True)) == "the input x already held a NaN"


def masked(x):
    a = x.log()
    b = (4 - x).sqrt()
    return torch.where(x > 0, a + b, 0)


def test_a_masked_nan_is_not_blamed(report):
    fast = checked(masked, report)
    check(masked, fast, tensor([-1.0, 1.0, math.nan]))
    assert complaint(fast, tensor([-1.0, 9.0, math.nan])).startswith(f"aten.sqrt at {line(masked, 2)} made")


def test_a_nan_that_is_only_saved_stops_the_backward_pass(report):
    def f(x):
        return torch.where(x[0] > 0, (x.sqrt() @ x).exp(), 0)

    y = checked(f, report)(-torch.ones(2, 2, device=DEVICE).requires_grad_())
    assert not y.isnan().any()
    assert complaint(y.sum().backward).startswith(("the saved result of aten.", "aten.sqrt at"))


def test_it_names_the_part_of_a_decomposed_op(report):
    fast = checked(lambda x: nn.functional.layer_norm(x, [2], eps=0.0), report)
    first = complaint(fast, torch.ones(1, 2, device=DEVICE)).splitlines()[0]
    assert first.startswith("aten.native_layer_norm at") and first.endswith("made a NaN, in its aten.mul")


def test_overwritten_inputs_keep_their_values(report):
    def step(x):
        x.sub_(2)
        x.sqrt_()

    fast, x = checked(step, report), tensor([6.0, 3.0])
    fast(x)
    assert x.tolist() == [2, 1]
    assert complaint(fast, x).startswith(f"aten.sqrt at {line(step, 2)} made a NaN")
    assert x.tolist() == [2, 1]


def test_nans_that_stay_in_an_overwritten_input_are_left_alone(report):
    def write(cache, row):
        cache[0] = row

    cache = torch.full((2, 2), math.nan, device=DEVICE)
    checked(write, report)(cache, tensor([1.0, 2.0]))
    assert cache[0].tolist() == [1, 2]


def test_the_second_run_has_the_same_random_numbers(report):
    def f(x):
        return (torch.rand_like(x) - x).log()

    x = torch.ones(2, device=DEVICE)
    torch.manual_seed(3)
    low, high = (torch.rand_like(x) - x).aminmax()
    torch.manual_seed(3)
    assert complaint(checked(f, report), x).endswith(f"from {low:g} to {high:g}")


def test_a_nan_that_the_second_run_does_not_make_is_reported_too(report):
    values = [1.0, math.nan]

    @torch.library.custom_op("nan_test::fickle", mutates_args=())
    def fickle(x: torch.Tensor) -> torch.Tensor:
        return torch.full_like(x, values.pop())

    fickle.register_fake(torch.empty_like)
    assert "PyTorch's own kernels make none" in complaint(checked(lambda x: fickle(x), report), randn(2))


def test_it_is_off_unless_asked_for(report, monkeypatch):
    x = tensor([0.25, 9.0])
    assert compiled(Model(), report)(x).isnan().any()
    monkeypatch.setenv("MESHFUSE_CHECK_NANS", "1")
    torch.compiler.reset()
    assert "made a NaN" in complaint(compiled(Model(), report), x)


def test_the_example_in_the_docs(root, tmp_path, capsys, monkeypatch):
    page = (root / "docs/torch_debugging.md").read_text()
    (block,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "example.py").write_text(block)
    runpy.run_path("example.py", run_name="debugging_page")
    printed = capsys.readouterr().out
    assert printed and printed in page


RANKS = """
import sys, torch, torch.distributed as dist, torch.distributed._functional_collectives as collectives
import meshfuse as mf

dist.init_process_group("gloo")

@torch.compile(backend="meshfuse", fullgraph=True, options={"check_nans": True})
def f(x):
    return collectives.reduce_scatter_tensor(x.sqrt(), "sum", 0, dist.group.WORLD) * 2

try:
    f(torch.tensor([-1.0 if dist.get_rank() == 1 else 1.0, 1.0]))  # only rank 0's result has the NaN
except mf.Error as error:
    sys.stdout.write(str(error).splitlines()[0] + "\\n")
assert f(torch.ones(2)).tolist() == [4]
dist.destroy_process_group()
"""


def test_all_ranks_name_the_one_that_made_it(torchrun, tmp_path):
    script = tmp_path / "ranks.py"
    script.write_text(RANKS)
    assert torchrun(script, 2).count(f"aten.sqrt at {script}:9 made a NaN on rank 1\n") == 2
