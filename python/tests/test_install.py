"""pip installs the package from a git URL, and it works with the checkout out of reach."""

import re
import shutil
import sys

CONSUMER = """
import array, importlib.metadata, pathlib, sys
import meshfuse as mf

f = mf.Fusion()
f.output("y", mf.sum(f.input("x", mf.DType.F32, [3]) * 2))
y = array.array("f", [0])
scalar = memoryview(y).cast("B").cast("f", [])
executor = mf.Executor(f, mf.Device.open(mf.DeviceKind.Emulator))
executor.run_into({"x": array.array("f", [1, 2, 3])}, {"y": scalar})
assert y[0] == 12

package = pathlib.Path(mf.__file__).parent
assert package.is_relative_to(sys.prefix)
assert "class Executor" in (package / "_core.pyi").read_text() and (package / "py.typed").exists()
(backend,) = importlib.metadata.entry_points(group="torch_dynamo_backends")
assert (backend.name, backend.value) == ("meshfuse", "meshfuse.torch:backend")
assert (package / "torch/compiler/backend.py").exists()
assert "libtorch" not in pathlib.Path("/proc/self/maps").read_text()
print(importlib.metadata.version("meshfuse"))
"""


def test_installs_from_a_git_url(root, command, tmp_path):
    def run(*words):
        return command(*words, cwd=tmp_path, without=["PYTHONPATH"])

    repository = tmp_path / "repository"
    for name in command(
        "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=root
    ).split("\0"):
        if (root / name).is_file():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(root / name, repository / name)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run(*git, "init", "-q")
    run(*git, "add", "-A")
    run(*git, "-c", "commit.gpgsign=false", "commit", "-qm", "sources")

    run(sys.executable, "-m", "venv", "environment")
    programs = tmp_path / "environment/bin"
    # The folder, compiler and warnings of the checkout's build let ccache reuse its results.
    cache = dict(re.findall(r"^(\w+):\w+=(.*)$", (root / "build/CMakeCache.txt").read_text(), re.MULTILINE))
    settings = ["build-dir=build", f"cmake.define.MESHFUSE_WERROR={cache['MESHFUSE_WERROR']}"]
    pip = ["env", f"CXX={cache['CMAKE_CXX_COMPILER']}", programs / "pip"]
    run(*pip, "install", *(f"--config-settings={x}" for x in settings), f"git+file://{repository}")
    shutil.rmtree(repository)

    version = run(programs / "python", "-c", CONSUMER).strip()
    assert version in run(programs / "meshfuse", "--version")
    example = shutil.copy(root / "examples/reordered_copy.fusion", tmp_path)
    run(programs / "meshfuse", "run", example, "--device", "emulator", "--check")
