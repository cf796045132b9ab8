"""`from_local` and `to_local`, with ranks as threads."""

import numpy as np
import pytest

import meshfuse as mf

RANKS = 3


def run_on_each(fusion, inputs, scalars=lambda rank: {}, **options):
    """`inputs` and the results have a leading dim for the ranks."""
    results = {}

    def run(communicator):
        executor = mf.Executor(fusion, communicator, strict_communication=True, **options)
        own = {name: x[executor.rank] for name, x in inputs.items()}
        outputs = executor.run(own, scalars=scalars(executor.rank))
        executor.synchronize()
        results[executor.rank] = {name: np.from_dlpack(y).copy() for name, y in outputs.items()}

    mf.run_in_process(RANKS, run, mf.Device.open(mf.DeviceKind.Emulator))
    return {name: np.stack([results[rank][name] for rank in range(RANKS)]) for name in results[0]}


def small_integers(*shape):
    """Whose sums are exact in any order."""
    return np.random.default_rng(len(shape)).integers(-4, 5, (RANKS, *shape)).astype(np.float32)


def test_each_collective_of_values_that_differ_by_rank():
    f = mf.Fusion()
    a = f.mesh({"a": RANKS})["a"]
    x = f.input("x", mf.DType.F32, [f.dim("n", 2), 6]) + f.scalar("shift", 0.0)
    f.output("gathered", mf.reshard(mf.from_local(x, [a, None]), []) * 2)
    f.output("summed", mf.reshard(mf.from_local(x, [], partial=[a]), []) - x)
    f.output("scattered", mf.to_local(mf.from_local(x, [], partial=[a]), [None, a]))
    f.output("swapped", mf.to_local(mf.from_local(x, [a, None]), [None, a]))
    f.output("own", mf.to_local(x, [None, a]))
    assert mf.write_program(mf.read_program(mf.write_program(f))) == mf.write_program(f)

    given = small_integers(5, 6)
    got = run_on_each(f, {"x": given}, lambda rank: {"shift": float(rank)})
    xs = given + np.arange(RANKS)[:, None, None]
    for rank in range(RANKS):
        own = np.s_[:, 2 * rank : 2 * rank + 2]
        np.testing.assert_array_equal(got["gathered"][rank], np.concatenate(xs) * 2)
        np.testing.assert_array_equal(got["summed"][rank], xs.sum(0) - xs[rank])
        np.testing.assert_array_equal(got["scattered"][rank], xs.sum(0)[own])
        np.testing.assert_array_equal(got["swapped"][rank], np.concatenate(xs)[own])
        np.testing.assert_array_equal(got["own"][rank], xs[rank][own])


@pytest.mark.parametrize(("forced", "kind"), [("chunked_matmuls", "copy"), ("fused_collectives", "kernel")])
def test_local_matmuls_through_peer_memory(monkeypatch, forced, kind):
    monkeypatch.setenv("MESHFUSE_FORCE", forced)
    f = mf.Fusion()
    a = f.mesh({"a": RANKS})["a"]
    inputs = {"x": small_integers(2, 3, 8), "up": small_integers(4, 8), "down": small_integers(8, 4)}
    x, up, down = (f.input(name, mf.DType.F32, value.shape[1:]) for name, value in inputs.items())
    rows = mf.reshard(mf.from_local(x * 2, [None, a, None]), [])
    addend = mf.linear(mf.relu(mf.linear(rows, up)), down)
    f.output("y", mf.to_local(mf.from_local(addend, [], partial=[a]), [None, a, None]) + x)
    steps = mf.Planner(f, peer_memory=True).describe().steps
    assert {step.kind for step in steps if step.bytes_received} == {kind}

    whole = np.concatenate(inputs["x"] * 2, 1)
    total = sum(np.maximum(whole @ u.T, 0) @ d.T for u, d in zip(inputs["up"], inputs["down"], strict=True))
    got = run_on_each(f, inputs, peer_memory=True)["y"]
    np.testing.assert_array_equal(got, np.stack(np.split(total, RANKS, 1)) + inputs["x"])


def test_ranks_never_share_the_work_of_a_local_tensor():
    """For tensors that are equal on all ranks, a third of the matmul and a gather would be faster."""
    f = mf.Fusion()
    a = f.mesh({"a": RANKS})["a"]
    x = f.input("x", mf.DType.F32, [6144, 6144])
    y = mf.tanh(mf.matmul(x, x))
    f.output("own", mf.to_local(y, [a, None]))
    f.output("whole", y, shard=[None, None])
    plan = mf.Planner(f).describe()
    assert {step.kind for step in plan.steps} == {"matmul", "kernel"}
    assert [t.local_shape for t in plan.tensors if t.op == "matmul"] == [[6144, 6144]]


def test_refusals():
    f = mf.Fusion()
    a = f.mesh({"a": RANKS})["a"]
    x = f.input("x", mf.DType.F32, [4])
    with pytest.raises(mf.Error, match=r"to_local: 3 devices do not divide dim 0 of \[4\]"):
        mf.to_local(x, [a])
    with pytest.raises(mf.Error, match="from_local: needs a mesh axis"):
        mf.from_local(x, [None])
    with pytest.raises(mf.Error, match="from_local: takes chunks"):
        mf.from_local(x, [mf.cyclic(a, 2)])
    with pytest.raises(mf.Error, match="same_piece"):
        mf.grad(mf.sum(mf.from_local(x, [a])), [x])
    f.output("y", mf.from_local(x, [a]))
    with pytest.raises(mf.Error, match="cannot evaluate from_local or to_local"):
        mf.evaluate_reference(f, {"x": np.ones(4, np.float32)})
