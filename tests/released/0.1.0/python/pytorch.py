"""meshfuse.torch in one process: the backend with its options, `fusion` and `run`."""

import torch

import meshfuse as mf
from meshfuse.torch import FusedFunction, Report, backend, fusion, open_device, run

x = torch.arange(6.0)

report = Report()
compiled = torch.compile(
    lambda x: torch.linalg.det(torch.relu(x).view(2, 3) @ x.view(3, 2)),
    backend=backend,
    options={"report": report},
)
torch.testing.assert_close(compiled(x), torch.tensor(36.0))
assert report.fused["aten.relu.default"] == 1 and report.library["aten.mm.default"] == 1
((op, reason),) = report.unsupported
assert "det" in op and reason in str(report) and report.fused_share == 0.5
assert all("relu" in mf.write_program(program) for program in report.fusions) and report.fusions

report = Report()
dropout = torch.compile(
    lambda x: torch.nn.functional.dropout(x, 0.5),
    backend="meshfuse",
    options={"report": report, "fuse_dropout": True},
)
assert set(dropout(torch.ones(64)).tolist()) == {0, 2}
assert "rand(" in mf.write_program(report.fusions[0])


@fusion
def scaled(x, a, negate=False):
    return -x * a if negate else x * a


@fusion(into=["x", None], dynamic=True)
def accumulate(x, y):
    return x + y, x * y


assert isinstance(scaled, FusedFunction) and scaled.__name__ == "scaled"
assert torch.equal(scaled(x, 2.0), x * 2) and torch.equal(scaled(x, a=3.0, negate=True), x * -3)
assert scaled.executor(x, 2.0) is scaled.executor(x, 4.0)
total = torch.ones(6)
first, second = accumulate(total, x)
assert first is total and torch.equal(total, x + 1) and torch.equal(second, x)
assert accumulate.executor(total, x) is accumulate.executor(total[:4], x[:4])

# A fused function's executor names its inputs as the function does, and its outputs by position.
assert torch.equal(run(scaled.executor(x, 2.0), {"x": x}, scalars={"a": 5.0})["result0"], x * 5)

f = mf.Fusion()
f.output("y", f.input("x", mf.DType.F32, [f.dim("n")]) * f.scalar("a", 2.0))
executor = mf.Executor(f, open_device("cpu"))
assert torch.equal(run(executor, {"x": x}, sizes={"n": 6}, scalars={"a": 3.0})["y"], x * 3)
