"""How tools/gpu_check treats jobs that fail, crash and hang."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gpu_checker import machine
from gpu_checker.jobs import Job, Runner, State

TOOLS = Path(machine.__file__).parents[1]

TRACE = """
if [ -n "$MESHFUSE_TRACE_STEPS" ]; then
  echo 'meshfuse: rank 0 starts step 0 (kernel a)'
  echo 'meshfuse: rank 1 starts step 0 (kernel a)'
  echo 'meshfuse: rank 1 has ended step 0 (kernel a)'
  echo 'meshfuse: rank 0 has ended step 0 (kernel a)'
  echo 'meshfuse: rank 1 starts step 1 (all_gather of y)'
fi
"""


def run(folder, jobs, seconds=120):
    environment = os.environ | {"PYTHONPATH": str(TOOLS), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return Runner(folder, folder / "logs", environment, time.monotonic() + seconds).run(jobs, at_once=1)


def shell(name, script, seconds=30):
    return Job(name, ["sh", "-c", script], seconds)


def test_each_failure_is_named_with_its_step_and_costs_no_other_job(tmp_path):
    results = run(
        tmp_path,
        [
            shell("crash", TRACE + "kill -SEGV $$"),
            shell("hang", TRACE + "sleep 100", seconds=1),
            shell("fault", TRACE + "echo the process must restart; exit 1"),
            shell("race", 'test -n "$MESHFUSE_TRACE_STEPS" || kill -ABRT $$'),
            shell("early", "kill -ABRT $$"),
            shell("wrong", "exit 3"),
            shell("wrong on one rank", "echo '[  SKIPPED ] a'; echo '[  FAILED  ] a'; exit 1"),
            Job("missing", ["./no_such_program"], 30),
            shell("skip", "echo '[  SKIPPED ] a'"),
            shell("good", "echo 42"),
        ],
    )
    step = "in step 1 (all_gather of y) on rank 1"
    assert {result.test: result.problem or result.state for result in results} == {
        "crash": f"crashed (Segmentation fault), {step}",
        "hang": f"hung for 1 s, {step}",
        "fault": f"exited with status 1, {step}",
        "race": "crashed (Aborted), but passed alone and step by step",
        "early": "crashed (Aborted), outside meshfuse's steps",
        "wrong": "exited with status 3",
        "wrong on one rank": "exited with status 1",
        "missing": "exited with status 127",
        "skip": State.SKIPPED,
        "good": State.PASSED,
    }
    assert results[-1].output == (tmp_path / "logs/good.log").read_text() == "42\n"


def test_the_deadline_ends_a_job_with_its_children_and_leaves_the_rest_unrun(tmp_path):
    slow = shell("slow", "(sleep 3; touch survived) & sleep 100")
    first, second = run(tmp_path, [slow, shell("late", "true")], seconds=0.5)
    assert first.problem == "was running when the part's time ran out"
    assert second.state == State.NOT_RUN
    time.sleep(3.5)
    assert not (tmp_path / "survived").exists()


def test_a_failure_after_the_last_announced_test_is_not_lost(tmp_path):
    results = run(tmp_path, [shell("job", "echo '[started] a'; echo '[passed] a'; exit 2")])
    assert [(result.test, result.state) for result in results] == [("a", State.PASSED), ("job", State.FAILED)]


def test_a_job_that_does_not_get_past_its_crash_is_given_up(tmp_path):
    (result,) = run(tmp_path, [shell("job", "echo '[started] a'; kill -SEGV $$")])
    assert (result.test, result.state) == ("a", State.FAILED)


def test_pytest_goes_on_after_a_crash_and_after_a_gpu_fault(tmp_path):
    (tmp_path / "test_sample.py").write_text("""
import os, pytest
broken = []
def test_first(): pass
def test_crash(): os.abort()
def test_wrong(): assert 1 == 2
def test_skip(): pytest.skip("no reason")
def test_fault():
    broken.append(True)
    raise RuntimeError("CUDA " + "error: an illegal memory access")
def test_after_fault(): assert not broken
def test_last(): os.abort()
""")
    base = [sys.executable, "-m", "pytest", "-q"]
    command = [*base, "-p", "gpu_checker.pytest_progress", "--started-tests=started", "test_sample.py"]
    results = run(tmp_path, [Job("sample", command, 60, command_for=lambda test: [*base, test])])
    assert {
        result.test.split("::")[-1]: result.problem.split(",")[0] or result.state for result in results
    } == {
        "test_first": State.PASSED,
        "test_crash": "crashed (Aborted)",
        "test_wrong": "failed",
        "test_skip": State.SKIPPED,
        "test_fault": "exited with status 1",
        "test_after_fault": State.PASSED,
        "test_last": "crashed (Aborted)",
    }
    assert "assert 1 == 2" in results[2].output


def test_a_job_finds_nothing_of_the_checkout_but_what_it_needs(tmp_path):
    if subprocess.run(["env", "unshare", "--map-root-user", "--mount", "true"]).returncode != 0:
        pytest.skip("this system allows no mount namespace")
    checkout, logs = tmp_path / "a checkout", tmp_path / "a checkout/dist/logs"
    logs.mkdir(parents=True)
    (checkout / "README.md").touch()
    launcher = machine.launcher_hiding(checkout, [logs, tmp_path])
    script = 'ls "$0"; echo kept > "$0/dist/logs/note"'
    listing = subprocess.run([*launcher, "sh", "-c", script, checkout], capture_output=True, text=True)
    assert listing.stdout == "dist\n"
    assert (logs / "note").read_text() == "kept\n"
    assert (checkout / "README.md").exists()
