"""tools/gpu_check with the real programs of a build, which tools/test makes."""

import os
import subprocess
from pathlib import Path

import pytest

from gpu_checker import machine
from gpu_checker.bundle import Origin
from gpu_checker.check import run_parts
from gpu_checker.parts import PARTS, Setting, feature_names

CHECKOUT = Path(__file__).parents[2]
BUILD = (CHECKOUT / os.environ.get("MESHFUSE_BUILD", "build")).resolve()

pytestmark = pytest.mark.skipif(
    not any(BUILD.glob("stand_ins/libcublasLt.so.*")) or not (BUILD / "tests/runtime_test").exists(),
    reason="needs the C++ tests and the stand-ins",
)


@pytest.fixture
def root(tmp_path):
    """As much of a bundle as these tests need."""
    folder = tmp_path / "bundle"
    folder.mkdir()
    (folder / "build").symlink_to(BUILD)
    (folder / "examples").symlink_to(CHECKOUT / "examples")
    Origin("a test", str(tmp_path / "gone"), "").write(folder)
    return folder


def test_each_feature_changes_one_of_the_programs_for_features(root, tmp_path):
    setting = Setting(root, tmp_path, tmp_path, on_gpu=False, environment=dict(os.environ))
    jobs = {job.name: job for job in PARTS["features"].jobs(setting)}
    jobs["reordering"] = jobs["grouping"] = jobs["overlap"]

    def plan_of(job, disabled):
        program, _, path, *flags = job.command
        environment = {**os.environ, **job.environment, "MESHFUSE_DISABLE": disabled}
        command = [program, "plan", path, *(flag for flag in flags if flag == "--peer-memory")]
        return subprocess.run(command, cwd=root, env=environment, capture_output=True, check=True).stdout

    # No program file reaches these two. The parts `tests` and `peers` do.
    names = set(feature_names(setting)) - {"in_place", "replay_order"}
    assert names == jobs.keys()
    assert [name for name in names if plan_of(jobs[name], "") == plan_of(jobs[name], name)] == []


@pytest.mark.parametrize(
    ("part", "only", "verdict"),
    [
        ("features", "row_scales", "AT FAULT: it passes with fp8_matmuls or row_scales off"),
        # This one asserts that the library applies the scales.
        ("fp8", "ShardsAlongEachDim", "SUSPECT: with fp8_matmuls or row_scales off"),
    ],
)
def test_a_planted_fault_is_traced_to_its_feature(root, tmp_path, monkeypatch, part, only, verdict):
    monkeypatch.setattr(machine, "has_gpu", lambda: False)
    monkeypatch.setenv("MESHFUSE_STAND_IN", "bad_row_scales")
    assert not run_parts([PARTS[part]], root, tmp_path, 1000, None, only)
    assert verdict in (tmp_path / "summary.txt").read_text()
