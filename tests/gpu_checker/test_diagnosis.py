"""How tools/gpu_check finds the feature at fault, with scripts in the place of tests."""

import os
import sys
import time
from pathlib import Path

import pytest

from gpu_checker import jobs
from gpu_checker.diagnosis import diagnose, worth_diagnosing
from gpu_checker.jobs import Job, Result, Runner, State

FEATURES = ["clusters", "prefetch", "tiles"]
PRELUDE = """
off() { case ",$MESHFUSE_DISABLE," in *,$1,*) true;; *) false;; esac; }
check_fails() { echo "$1: Failure"; exit 1; }
first_time() { ! test -e "$1" && touch "$1"; }
"""


def runner_in(folder, seconds=120):
    tools = str(Path(jobs.__file__).parents[1])
    environment = os.environ | {"PYTHONPATH": tools, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return Runner(folder, folder / "logs", environment, time.monotonic() + seconds)


def failure_of(folder, script):
    (failure,) = runner_in(folder).run([Job("test", ["sh", "-c", PRELUDE + script], 60)], at_once=1)
    assert failure.state == State.FAILED
    return failure


@pytest.mark.parametrize(
    ("script", "verdict"),
    [
        ("off prefetch", "AT FAULT: it passes with prefetch off"),
        ("off tiles || kill -SEGV $$", "AT FAULT: it passes with tiles off"),
        ("off clusters || off tiles", "AT FAULT: it passes with clusters or tiles off"),
        ("off clusters && off tiles", "SEVERAL AT FAULT"),
        ("check_fails values.cpp:1", "NO FEATURE AT FAULT"),
        ("! first_time any", "FLAKY: alone and with nothing off, it passed 2 of 2 times"),
        ("off tiles && first_time tiles", "FLAKY: it both passed and failed with tiles off"),
        # These three assert on the plan that clusters give.
        ("off clusters && check_fails plan.cpp:2; check_fails values.cpp:1", "SUSPECT: with clusters off"),
        ("off clusters && echo plan.cpp:2: Failure; check_fails values.cpp:1", "NO FEATURE AT FAULT"),
        ("off clusters && check_fails plan.cpp:2; off tiles", "AT FAULT: it passes with tiles off"),
    ],
)
def test_verdicts(tmp_path, script, verdict):
    assert diagnose(failure_of(tmp_path, script), FEATURES, runner_in(tmp_path), 2).startswith(verdict)


def test_a_feature_that_there_was_no_time_for_is_not_cleared(tmp_path):
    verdict = diagnose(failure_of(tmp_path, "false"), FEATURES, runner_in(tmp_path, seconds=0), 1)
    assert verdict == "UNKNOWN: there was no time to run it again"
    verdict = diagnose(failure_of(tmp_path, "off tiles && sleep 50"), FEATURES, runner_in(tmp_path, 2), 1)
    assert verdict.startswith("UNKNOWN") and "there was no time" in verdict


def test_only_the_python_test_that_failed_runs_again(tmp_path):
    (tmp_path / "test_sample.py").write_text("""
import os
def test_other():
    with open("runs", "a") as file: file.write("x")
def test_clusters():
    has_clusters = "clusters" not in os.environ.get("MESHFUSE_DISABLE", "")
    assert not has_clusters, "wrong values"
    assert has_clusters, "another plan"
""")
    base = [sys.executable, "-m", "pytest", "-q", "--tb=short"]
    command = [*base, "-p", "gpu_checker.pytest_progress", "--started-tests=started", "test_sample.py"]
    _, failure = runner_in(tmp_path).run([Job("sample", command, 60, command_for=lambda x: [*base, x])], 1)
    verdict = diagnose(failure, ["clusters", "tiles"], runner_in(tmp_path), 2)
    assert verdict.startswith("SUSPECT: with clusters off")
    assert (tmp_path / "runs").read_text() == "x"


def test_unlike_failures_go_first_and_whole_files_never(tmp_path):
    def failure(name, place, **job):
        return Result(
            Job(name, [], 1, **job), name, State.FAILED, f"{place}: Failure", "exited with status 1"
        )

    failures = [failure("file", "c:3", command_for=list), failure("a", "a:1"), failure("b", "a:1")]
    failures += [failure("c", "a:1"), failure("d", "b:2")]
    assert [each.test for each in worth_diagnosing(failures, 3)] == ["a", "d", "b"]
