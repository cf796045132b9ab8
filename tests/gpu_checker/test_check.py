"""The summary of tools/gpu_check, and the part that a rehearsal cannot run."""

import os
import random
import shutil
from pathlib import Path

import pytest

from gpu_checker import bundle, machine
from gpu_checker.bundle import Origin
from gpu_checker.check import SECONDS_TO_DIAGNOSE, run_parts
from gpu_checker.jobs import Job
from gpu_checker.parts import PARTS, Part

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture
def summary_of(tmp_path, monkeypatch):
    """Runs parts as if on a GPU, and gives whether they passed and their summary."""
    monkeypatch.setattr(machine, "has_gpu", lambda: True)
    root, logs = tmp_path / "bundle", tmp_path / "logs"
    for folder in ("benchmarks", "examples"):
        shutil.copytree(CHECKOUT / folder, root / folder)
    logs.mkdir()
    Origin("a test", str(tmp_path / "gone"), "2.7").write(root)

    def run(*parts, seconds=100, only=""):
        return run_parts(list(parts), root, logs, seconds, None, only), (logs / "summary.txt").read_text()

    return run


def test_every_part_ends_within_eight_minutes_and_its_diagnosis_within_ten():
    longest = max(part.seconds for part in PARTS.values())
    assert longest < 8 * 60 and longest + SECONDS_TO_DIAGNOSE < 10 * 60


def test_only_picks_jobs_and_must_pick_one(summary_of):
    part = Part("both", 30, lambda _: [Job("good", ["true"], 30), Job("bad", ["false"], 30)])
    passed, summary = summary_of(part, only="^go")
    assert passed and "1 passed" in summary
    passed, summary = summary_of(part, only="neither")
    assert not passed and "no job matches neither" in summary


def test_the_summary_says_how_to_go_on_when_time_runs_out(summary_of):
    slow = Part("slow", 30, lambda _: [Job("sleep", ["sleep", "50"], 60)])
    passed, summary = summary_of(slow, Part("late", 30, lambda _: [Job("true", ["true"], 30)]), seconds=0.2)
    assert not passed and summary.endswith("run with --parts slow late\n")


def test_copies_of_a_library_take_little_room_in_a_bundle(tmp_path):
    library = random.Random(0).randbytes(2 << 20)
    names = ["lib/libmeshfuse.so", "build/a_test", "build/b_test"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(library)
        (tmp_path / name).chmod(0o755)
    bundle.pack_programs(tmp_path)
    (packed,) = tmp_path.iterdir()
    assert packed.stat().st_size < 1.2 * len(library)
    for _ in range(2):
        bundle.unpack_programs(tmp_path)
    assert all(os.access(tmp_path / x, os.X_OK) and (tmp_path / x).read_bytes() == library for x in names)


def test_a_bundle_holds_the_generated_files_of_the_package_and_no_links(tmp_path):
    built, root = tmp_path / "build/python", tmp_path / "bundle"
    (built / "meshfuse/bin").mkdir(parents=True)
    (built / "meshfuse.dist-info").mkdir()
    for name in [
        "meshfuse/_core.pyi",
        "meshfuse/_core.so",
        "meshfuse/bin/meshfuse",
        "meshfuse.dist-info/METADATA",
    ]:
        (built / name).touch()
    (tmp_path / "source.py").touch()
    (built / "meshfuse/__init__.py").symlink_to(tmp_path / "source.py")
    bundle.copy_python_package(built.parent, root)
    files = {path.name for path in root.rglob("*") if path.is_file() and not path.is_symlink()}
    assert files == {"__init__.py", "_core.pyi", "METADATA"}


def test_broken_parts_lose_no_other_figure(summary_of):
    def printing(_):
        return [Job("print", ["echo", "42"], 30)]

    passed, summary = summary_of(
        PARTS["graphs"],
        PARTS["python"],
        Part("garbled", 30, printing, lambda _, results: [str(int(results[0].test))]),
        Part("good", 30, printing, lambda _, results: [f"the answer is {results[0].output}"]),
    )
    assert not passed
    verdicts = [line.split()[:2] for line in summary.splitlines()[1:] if line[:1].strip()]
    assert verdicts == [["graphs", "FAILED"], ["python", "FAILED"], ["garbled", "FAILED"], ["good", "passed"]]
    assert "is for Python 2.7" in summary
    assert "the answer is 42" in summary


@pytest.mark.parametrize(
    ("script", "passes", "words"),
    [
        (None, True, "there is no compute-sanitizer"),
        ("true", True, "93 passed"),
        ("echo Device not supported; exit 1", True, "93 skipped"),
        ('case "$*" in *racecheck*softmax*) exit 1; esac', False, "racecheck softmax: exited with status 1"),
    ],
)
def test_the_sanitizer_runs_where_it_exists(summary_of, tmp_path, monkeypatch, script, passes, words):
    program = tmp_path / "compute-sanitizer"
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    monkeypatch.setattr(machine, "compute_sanitizer", lambda: script and str(program))
    passed, summary = summary_of(PARTS["sanitizer"])
    assert passed == passes
    assert words in summary
