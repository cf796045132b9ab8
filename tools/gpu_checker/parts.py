"""What the check runs, the most telling first."""

import json
import re
import runpy
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from gpu_checker import machine
from gpu_checker.bundle import SUITES, Origin
from gpu_checker.jobs import Job, Result, State

# These need a package index, or MPI and libtorch's build.
_TESTS_OF_THE_CHECKOUT = {"test_install.py", "test_libtorch.py", "test_llama_example.py", "test_released.py"}
_USES_TORCH = re.compile(r"import torch|from torch|meshfuse\.torch|from compiling|torchrun")
_STARTS_RANKS = re.compile(r"torchrun|torch\.distributed\.run")

# Ranks on one card wait for each other inside kernels, so no launch may wait for a load or share a queue.
_PEERS_ON_ONE_CARD = {"CUDA_MODULE_LOADING": "EAGER", "CUDA_DEVICE_MAX_CONNECTIONS": "32"}
_FEATURE_PROGRAMS = Path(__file__).parent / "programs"
_FEATURES_OF_PEER_MEMORY = {"fused_collectives", "chunked_matmuls"}
_ON_DEMAND_AMONG_PEERS = "RanksOnDemand.RingsAndKernelsReachTheirPeers"


@dataclass(frozen=True)
class Setting:
    """What a part's jobs are made from."""

    root: Path  # the unpacked bundle
    logs: Path
    scratch: Path
    on_gpu: bool
    environment: dict[str, str]


class PartError(Exception):
    """A part cannot be run, and so has failed."""


class NotAvailableError(Exception):
    """A part needs something that a machine may well lack, and is skipped."""


@dataclass(frozen=True)
class Part:
    name: str
    seconds: float
    jobs: Callable[[Setting], list[Job]]
    figures: Callable[[Setting, list[Result]], list[str]] | None = None  # lines for the summary
    # For jobs that take times, or whose kernels spin while they wait for another process.
    one_at_a_time: bool = False
    needs_packages: bool = False  # those of requirements.txt
    runs_meshfuse: Callable[[str], bool] = lambda _: True  # whether the test of this name does


def _output_of(setting: Setting, *command: str, **environment: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, cwd=setting.root, env=setting.environment | environment, capture_output=True, text=True
    )


def feature_names(setting: Setting) -> list[str]:
    """All that MESHFUSE_DISABLE takes. The command lists them when it is given another."""
    command = ["build/meshfuse", "plan", "examples/bias_gelu.fusion"]
    refusal = _output_of(setting, *command, MESHFUSE_DISABLE="?").stderr
    if not (listed := re.search(r"\w+(, \w+)+$", refusal.strip())):
        raise PartError(f"meshfuse does not list its features. {refusal.strip()}")
    return listed[0].split(", ")


def _google_tests(setting: Setting, program: str, pattern: str = "*", **environment: str) -> list[Job]:
    """A process for each test, so that a GPU fault takes only its own test with it."""
    path = f"build/tests/{program}"
    listing = _output_of(setting, path, "--gtest_list_tests", f"--gtest_filter={pattern}")
    names, suite = [], ""
    for indent, name in re.findall(r"^( *)(\S+)", listing.stdout, re.MULTILINE):
        if not indent:
            suite = name
        elif suite.endswith("."):
            names.append(suite + name)
    if listing.returncode != 0 or not names:
        raise PartError(f"{program} lists no tests that match {pattern}. {listing.stderr.strip()}")
    return [Job(f"{program} {name}", [path, f"--gtest_filter={name}"], 100, environment) for name in names]


def _workload_arguments(setting: Setting, *groups: str, small: bool) -> dict[str, list[str]]:
    """What follows `meshfuse run` or `meshfuse bench`, for each case in some groups of the benchmark."""
    arguments = {}
    for case in runpy.run_path(str(setting.root / "benchmarks/suite.py"))["select"](list(groups)):
        sizes = [f"--set={name}={value}" for name, value in case.small.items() if small]
        arguments[case.name] = [str(case.path), *sizes, "--device", "cuda"]
    return arguments


def _without_stand_ins(setting: Setting) -> dict[str, str]:
    """PyTorch needs far more of NVIDIA's libraries than the stand-ins have, so it rehearses on the CPU."""
    device = "cuda" if setting.on_gpu else "emulator"
    return {"LD_LIBRARY_PATH": machine.library_path(setting.root / "lib"), "MESHFUSE_TEST_DEVICE": device}


def _features(setting: Setting) -> list[Job]:
    """Programs that each need one feature. Many tests name an architecture, and so stay on the emulator."""
    jobs = []
    for path in sorted(_FEATURE_PROGRAMS.glob("*.fusion")):
        command = ["build/meshfuse", "run", str(path), "--check", "--device", "cuda"]
        environment: Mapping[str, str] = {}
        if path.stem in _FEATURES_OF_PEER_MEMORY:
            command.append("--peer-memory")
            environment = {**_PEERS_ON_ONE_CARD, "MESHFUSE_FORCE": path.stem}
        jobs.append(Job(path.stem, command, 40, environment))
    return jobs


def _bias_gelu(setting: Setting) -> list[Job]:
    sizes = "" if setting.on_gpu else "rows 16"
    return [
        Job("bias_gelu", ["build/benchmarks/beside_copy", "benchmarks/workloads/bias_gelu.fusion", sizes], 30)
    ]


def _bias_gelu_figures(setting: Setting, results: list[Result]) -> list[str]:
    if results[0].state != State.PASSED:
        return []
    record = json.loads(results[0].output.splitlines()[-1])
    rate, copy = (record["bytes"] / record[key] / 1e9 for key in ("seconds", "copy_seconds"))
    aim = "met" if rate >= 0.9 * copy else "MISSED"
    figures = f"{rate:.0f} GB/s, {rate / copy:.2f} of a copy's {copy:.0f} (aim 0.9: {aim})"
    return [f"{figures if setting.on_gpu else 'not measured'}, on {record['device']}"]


def _examples(setting: Setting) -> list[Job]:
    jobs = [
        Job(path.name, ["build/meshfuse", "run", str(path), "--check", "--device", "cuda"], 40)
        for path in sorted(setting.root.glob("examples/*.fusion"))
    ]
    programs = [setting.root / "build/examples/reordered_copy", *setting.root.glob("build/tests/*_page")]
    jobs += [Job(path.name, [str(path)], 40) for path in sorted(programs)]
    return jobs + _google_tests(setting, "runtime_test", "Manual.*")


def _workloads(setting: Setting) -> list[Job]:
    return [
        Job(name, ["build/meshfuse", "run", *arguments, "--check"], 30)
        for name, arguments in _workload_arguments(setting, "workloads", "patterns", small=True).items()
    ]


def _tests(setting: Setting) -> list[Job]:
    not_in_other_parts = f"-Manual.*:ExecutorOfFp8.*:{_ON_DEMAND_AMONG_PEERS}"
    return [job for suite in SUITES for job in _google_tests(setting, f"{suite}_test", not_in_other_parts)]


def _graphs(setting: Setting) -> list[Job]:
    return _google_tests(setting, "guest_test", "Guest.*")


def _sharded(setting: Setting) -> list[Job]:
    overlapped = _google_tests(setting, "overlap_test", "Overlap.*:Grouping.*")
    return _google_tests(setting, "sharding_test", "ShardedRun*") + overlapped


def _random_programs(setting: Setting) -> list[Job]:
    environment = {"MESHFUSE_TEST_SHRINK": "0"}  # which would take minutes for each failure
    return [
        Job(f"seed {seed}", ["build/tests/random_programs", "mixed", str(seed), "1", "0"], 70, environment)
        for seed in range(240 if setting.on_gpu else 6)
    ]


def _attention(setting: Setting) -> list[Job]:
    if not any((setting.root / "build/stand_ins").glob("libcudnn.so.*")):
        raise NotAvailableError("the bundle was built without the headers of cuDNN and of its frontend")
    return _google_tests(setting, "attention_test", "FusedAttention.*:SpelledOutAttention.*")


def _nccl(setting: Setting, pattern: str) -> list[Job]:
    # A lost rank is then named by meshfuse, before the job counts as hung.
    timeout = "60" if setting.on_gpu else "240"
    return _google_tests(setting, "one_gpu_test", pattern, NCCL_DEBUG="WARN", MESHFUSE_TIMEOUT=timeout)


def _peers(setting: Setting) -> list[Job]:
    jobs = _google_tests(setting, "guest_test", "PeersOnOneCard.*", **_PEERS_ON_ONE_CARD)
    return jobs + _nccl(setting, "PeersByIpc.*")


def _peer_programs(setting: Setting) -> list[Job]:
    suites = {"peer": "FusedCollectives.*", "overlap": "Rings.*", "runtime": _ON_DEMAND_AMONG_PEERS}
    return [
        job
        for suite, pattern in suites.items()
        for job in _google_tests(setting, f"{suite}_test", pattern, **_PEERS_ON_ONE_CARD)
    ]


def _python_tests(setting: Setting, with_torch: bool) -> list[Job]:
    wanted, running = Origin.read(setting.root).python_version, sysconfig.get_python_version()
    if wanted != running:
        raise PartError(
            f"the bundle's package is for Python {wanted}, and this is {running}. "
            f"Build it with `tools/gpu_check --bundle --python python{running}`"
        )
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
    jobs = []
    # A process for each file. Those that start several ranks take longest, and so go first.
    paths = sorted(setting.root.glob("python/tests/test_*.py"))
    for path in sorted(paths, key=lambda path: not _STARTS_RANKS.search(path.read_text())):
        if path.name in _TESTS_OF_THE_CHECKOUT or bool(_USES_TORCH.search(path.read_text())) != with_torch:
            continue
        progress = ["-p", "gpu_checker.pytest_progress", f"--started-tests={setting.scratch / path.stem}"]
        command = [*pytest, *progress, str(path.relative_to(setting.root))]
        environment = {"OMP_NUM_THREADS": "1", **(_without_stand_ins(setting) if with_torch else {})}
        jobs.append(Job(path.name, command, 150, environment, lambda test: [*pytest, "-s", test]))
    return jobs


def _benchmark(setting: Setting, cases: str) -> list[Job]:
    """All parts that use it add to the same figures."""
    script = [sys.executable, "benchmarks/on_gpu.py"]
    command = [*script, "--cases", cases, "--json", str(setting.logs / "on_gpu.json")]
    command += ["--progress", str(setting.scratch / "on_gpu.json")]

    def command_for(test: str) -> list[str]:
        case, _, contender = test.partition(" with ")
        return (
            [*script, "--cases", case, "--contenders", contender] if contender else [*script, "--contenders"]
        )

    return [Job(cases, command, 90, _without_stand_ins(setting), command_for)]


def _benchmark_figures(setting: Setting, _: list[Result]) -> list[str]:
    """From the file, which has them even if the job was killed."""
    figures = setting.scratch / "on_gpu.json"
    if not figures.exists():
        return []
    command = [sys.executable, "benchmarks/on_gpu_tables.py", str(figures)]
    tables = subprocess.run(command, cwd=setting.root, capture_output=True, text=True, check=True).stdout
    missed = tables.count("**missed**")
    return [*tables.splitlines(), *([f"{missed} speed targets MISSED"] if missed else [])]


def _benchmark_part(name: str, cases: str) -> Part:
    return Part(
        name,
        450,
        lambda setting: _benchmark(setting, cases),
        _benchmark_figures,
        one_at_a_time=True,
        needs_packages=True,
        runs_meshfuse=lambda test: test.endswith(" with meshfuse"),
    )


def _sanitizer(setting: Setting) -> list[Job]:
    program = machine.compute_sanitizer()
    if program is None or not setting.on_gpu:
        raise NotAvailableError("there is no compute-sanitizer" if setting.on_gpu else "it needs a real GPU")
    programs = {
        name: [str(_FEATURE_PROGRAMS / f"{name}.fusion"), "--device", "cuda"]
        for name in ("clusters", "prefetch", "tiles", "folding", "batching")
    }
    programs |= _workload_arguments(setting, "workloads", "patterns", small=True)
    programs |= {
        path.stem: [str(path), "--device", "cuda"] for path in setting.root.glob("examples/*copy.fusion")
    }
    # meshfuse asks for the thread's current GPU, and expects an error where there is none.
    options = ["--error-exitcode", "1", "--report-api-errors", "no"]
    return [
        Job(
            f"{tool} {name}",
            [program, "--tool", tool, *options, "build/meshfuse", "run", *arguments, "--check"],
            60,
            skipped_if="Device not supported",
        )
        for tool in ("memcheck", "racecheck", "synccheck")
        for name, arguments in programs.items()
    ]


def _tuning(setting: Setting) -> list[Job]:
    # A cache of its own, or its records would change what the other parts run.
    environment = {"MESHFUSE_CACHE_DIR": str(setting.scratch / "tuned")}
    repeats = [] if setting.on_gpu else ["--repeats", "1"]
    return [
        Job(name, ["build/meshfuse", "bench", *arguments, "--tune", *repeats], 90, environment)
        for name, arguments in _workload_arguments(setting, "workloads", small=not setting.on_gpu).items()
    ]


def _tuning_figures(setting: Setting, results: list[Result]) -> list[str]:
    lines = ["Microseconds from a cold L2, by launch variant; the first is the heuristics' choice"]
    for result in results:
        if times := re.findall(r"variant \d+ takes (\S+) microseconds", result.output):
            lines.append(
                f"{result.test:20}" + "".join(f"{time if setting.on_gpu else 'ran':>9}" for time in times)
            )
    return lines


# Each round is meant for one command of ten minutes.
ROUNDS = {
    1: [
        Part("features", 80, _features),
        Part("bias_gelu", 70, _bias_gelu, _bias_gelu_figures, one_at_a_time=True),
        Part("examples", 100, _examples),
        Part("workloads", 200, _workloads),
        Part("fp8", 120, lambda setting: _google_tests(setting, "runtime_test", "ExecutorOfFp8.*")),
        Part("attention", 220, _attention),
        Part("graphs", 220, _graphs),
        Part("tests", 300, _tests),
        Part("sharded", 220, _sharded),
        Part("random", 220, _random_programs),
    ],
    2: [
        Part("python", 320, lambda setting: _python_tests(setting, with_torch=False), needs_packages=True),
        Part("backend", 450, lambda setting: _python_tests(setting, with_torch=True), needs_packages=True),
        Part("nccl", 300, lambda setting: _nccl(setting, "Nccl*-*Overlapped*"), one_at_a_time=True),
        Part("overlap", 220, lambda setting: _nccl(setting, "*Overlapped*"), one_at_a_time=True),
        Part("peers", 400, _peers, one_at_a_time=True),
        Part("peer_tests", 220, _peer_programs),
    ],
    3: [
        _benchmark_part("benchmark", "workloads"),
        _benchmark_part("patterns", "patterns"),
        Part("sanitizer", 360, _sanitizer),
    ],
    4: [
        Part("tuning", 450, _tuning, _tuning_figures, one_at_a_time=True),
        _benchmark_part("sweep", "sweep"),
        _benchmark_part("hidden", "hidden"),
    ],
}
SECONDS_OF_A_ROUND = 540
PARTS = {part.name: part for parts in ROUNDS.values() for part in parts}
