"""Builds the archive that holds all that a GPU machine needs from the checkout."""

import contextlib
import json
import lzma
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

SIZE_LIMIT = 50 << 20
GPU_MACHINE_PYTHON = "3.12"

# The suites that use a device; the others never leave the host.
SUITES = [
    "vectorize",
    "schedule",
    "lower",
    "codegen",
    "host",
    "fuse",
    "order",
    "derivatives",
    "runtime",
    "device",
    "comm",
]
TEST_PROGRAMS = [
    *(f"{name}_test" for name in [*SUITES, "sharding", "overlap", "peer", "attention", "guest", "one_gpu"]),
    "random_programs",
]
BENCHMARK_PROGRAMS = ["beside_copy", "host_overhead", "libc_interface.so"]
# What the programs and the Python tests read, at the same paths as in the checkout.
SOURCES = ["README.md", "benchmarks", "docs", "examples", "include", "pyproject.toml", "python/tests"]
# Every Linux has these, and a copy would hide the newer one that PyTorch needs.
SYSTEM_LIBRARIES = re.compile(r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so")
# Each test program holds most of the compiler. Unlike gzip, xz looks back far enough to find the last copy.
_PACKED_PROGRAMS = "programs.tar.xz"
_FAR_LOOKING_XZ = [{"id": lzma.FILTER_LZMA2, "preset": 1, "dict_size": 32 << 20}]


@dataclass(frozen=True)
class Origin:
    """Where a bundle came from."""

    description: str
    checkout: str
    python_version: str

    @staticmethod
    def exists_in(root: Path) -> bool:
        return (root / "origin.json").exists()

    @staticmethod
    def read(root: Path) -> "Origin":
        return Origin(**json.loads((root / "origin.json").read_text()))

    def write(self, root: Path) -> None:
        (root / "origin.json").write_text(json.dumps(asdict(self), indent=1))


def _output_of(*command: str | Path, **environment: str) -> str:
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=True)
    return done.stdout.strip()


def _find_python(version: str) -> str | None:
    with contextlib.suppress(FileNotFoundError, subprocess.CalledProcessError):
        # pyenv's launcher runs a version only when the variable names it.
        return _output_of(
            f"python{version}", "-c", "import sys; print(sys.executable)", PYENV_VERSION=version
        )
    return None


def _virtual_environment(version: str, interpreter: str | None) -> Path:
    """Its Python. It lies beside the environment of tools/test_python."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(
        f"{os.environ.get('MESHFUSE_VENV') or cache / 'meshfuse-venv'}-gpu-check-{version}"
    ).resolve()
    if not (folder / "bin/pip").exists():
        if interpreter is None:
            raise SystemExit(f"error: the bundle is for Python {version}, and there is no python{version}")
        subprocess.run([interpreter, "-m", "venv", folder], check=True)
    return folder / "bin/python"


def _pip_install(python: Path, *arguments: str | Path) -> None:
    quietly = ["--quiet", "--disable-pip-version-check", "--no-compile"]
    subprocess.run([python, "-m", "pip", "install", *quietly, *arguments], check=True)


def install_gpu_machine_packages(checkout: Path, version: str) -> Path:
    """The Python for a rehearsal."""
    python = _virtual_environment(version, _find_python(version))
    _pip_install(python, "-r", checkout / "tools/gpu_checker/requirements.txt")
    return python


def _test_programs(checkout: Path) -> list[str]:
    """With one for each page of the manual that has C++."""
    pages = re.findall(r"(?m)^page_test\((\w+)", (checkout / "tests/docs/Tests.cmake").read_text())
    return [*TEST_PROGRAMS, *(f"{page}_page" for page in pages)]


def _compile(checkout: Path, folder: Path, definitions: list[str], python: Path) -> None:
    settings = [
        "MESHFUSE_WITH_MPI=OFF",  # its libraries would need a newer glibc than meshfuse does
        "MESHFUSE_TEST_SOURCE=.",  # jobs run in the bundle's folder
        "MESHFUSE_BUILD_PYTHON=ON",
        f"Python_EXECUTABLE={python}",
        *definitions,
    ]
    command = [str(checkout / "tools/build"), "benchmarks", *(f"-D{each}" for each in settings)]
    subprocess.run(command, env=os.environ | {"MESHFUSE_BUILD": str(folder)}, check=True)
    if not (folder / "stand_ins/libnccl.so").exists():
        raise SystemExit("error: this build has no GPU support; the bundle needs the CUDA Toolkit and nccl.h")
    targets = [*_test_programs(checkout), "reordered_copy", "meshfuse_python"]
    jobs = f"-j{_output_of('nproc')}"
    subprocess.run(["cmake", "--build", folder, jobs, "--target", *targets], check=True)


def _copy_programs(checkout: Path, folder: Path, root: Path, version: str) -> None:
    names = ["meshfuse", "examples/reordered_copy", "python/meshfuse/bin/meshfuse"]
    names += [f"tests/{name}" for name in _test_programs(checkout)]
    names += [f"benchmarks/{name}" for name in BENCHMARK_PROGRAMS]
    paths = [folder / name for name in names]
    paths += folder.glob(f"python/meshfuse/_core.cpython-{version.replace('.', '')}*.so")
    needed = re.findall(r"(\S+) => (/.*) \(0x", _output_of("ldd", *paths))
    files = {f"lib/{name}": Path(path) for name, path in needed if not SYSTEM_LIBRARIES.match(name)}
    files |= {
        f"build/{path.relative_to(folder)}": path for path in [*paths, *folder.glob("stand_ins/*.so.*")]
    }
    for name, path in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(["strip", "--strip-unneeded", "-o", root / name, path], check=True)


def pack_programs(root: Path) -> None:
    with (
        lzma.open(root / _PACKED_PROGRAMS, "w", filters=_FAR_LOOKING_XZ) as packed,
        tarfile.open(fileobj=packed, mode="w") as file,
    ):
        for folder in ("lib", "build"):
            file.add(root / folder, folder)
            shutil.rmtree(root / folder)


def unpack_programs(root: Path) -> None:
    """Does nothing after the first time."""
    if (root / _PACKED_PROGRAMS).exists():
        shutil.unpack_archive(root / _PACKED_PROGRAMS, root)
        (root / _PACKED_PROGRAMS).unlink()


def _copy_sources(checkout: Path, root: Path) -> None:
    copies = {name: checkout / name for name in SOURCES}
    copies |= {name: checkout / "tools" / name for name in ("gpu_check", "gpu_checker")}
    for name, path in copies.items():
        if path.is_dir():
            shutil.copytree(path, root / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(path, root / name)


def copy_python_package(folder: Path, root: Path) -> None:
    """From the build, which adds generated files to it. Its machine code is packed with the programs."""
    left_out = shutil.ignore_patterns("__pycache__", "bin", "*.so")
    for name in ("meshfuse", "meshfuse.dist-info"):
        shutil.copytree(folder / "python" / name, root / "build/python" / name, ignore=left_out)


def _pack(root: Path, archive: Path) -> None:
    archive.parent.mkdir(exist_ok=True)
    unfinished = archive.with_suffix(".part")
    with tarfile.open(unfinished, "w:gz", compresslevel=6) as file:
        file.add(root, "gpu_check")
    size = unfinished.stat().st_size
    if size > SIZE_LIMIT:
        unfinished.unlink()
        raise SystemExit(f"error: the bundle takes {size / 2**20:.0f} MiB, and may take {SIZE_LIMIT >> 20}")
    unfinished.replace(archive)


def build(checkout: Path, archive: Path, definitions: list[str], interpreter: str | None) -> None:
    interpreter = interpreter or _find_python(GPU_MACHINE_PYTHON) or sys.executable
    if shutil.which(interpreter) is None:
        raise SystemExit(f"error: there is no Python named {interpreter}")
    version = _output_of(interpreter, "-c", "import sysconfig; print(sysconfig.get_python_version())")
    if interpreter == sys.executable:
        subprocess.run([checkout / "tools/install_packages", "python3-dev", "python3-venv"], check=True)
    python = _virtual_environment(version, interpreter)
    pins = (checkout / "python/requirements-test.txt").read_text().splitlines()
    _pip_install(python, *(pin for pin in pins if pin.startswith("nanobind")))
    folder = checkout / "build-bundle"
    _compile(checkout, folder, definitions, python)

    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        _copy_programs(checkout, folder, root, version)
        pack_programs(root)
        _copy_sources(checkout, root)
        copy_python_package(folder, root)
        # PyTorch's samples of its ops import it, but PyTorch does not install it.
        expecttest = (pin for pin in pins if pin.startswith("expecttest"))
        _pip_install(python, "--no-deps", "--target", root / "build/python", *expecttest)
        describe = ["git", "-C", str(checkout), "describe", "--always", "--dirty"]
        commit = subprocess.run(describe, capture_output=True, text=True, check=False).stdout.strip()
        built = time.strftime("%Y-%m-%d %H:%M %Z")
        Origin(f"commit {commit or 'unknown'}, built {built}", str(checkout), version).write(root)
        _pack(root, archive)
    print(f"{archive}: {archive.stat().st_size / 2**20:.1f} MiB, for Python {version}")
