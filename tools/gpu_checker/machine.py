"""What the machine that runs a bundle has."""

import ctypes
import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

# In a mount namespace of the job's own, an empty folder covers the checkout ($1). The folders that follow,
# up to `--`, lie inside it and are still needed; each is held open, and then mounted again where it was.
_COVER_CHECKOUT = r"""
checkout=$1; shift
declare -A kept
while [[ $1 != -- ]]; do exec {fd}<"$1"; kept[$1]=$fd; shift; done
shift
mount -t tmpfs hidden "$checkout"
for path in "${!kept[@]}"; do
  mkdir -p "$path"
  mount --no-canonicalize --bind "/proc/self/fd/${kept[$path]}" "$path"
done
cd "$PWD"
exec "$@"
"""


def has_gpu() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    # The stand-in for the driver exports no cuInit.
    started = hasattr(driver, "cuInit") and driver.cuInit(0) == 0
    return bool(started and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0)


def library_path(*first: Path) -> str:
    """With the folders of NVIDIA's pip packages. meshfuse looks in /usr/local/cuda by itself."""
    nvidia = importlib.util.find_spec("nvidia")
    packages = (nvidia and nvidia.submodule_search_locations) or []
    from_pip = [folder for package in packages for folder in sorted(Path(package).glob("*/lib"))]
    return ":".join(map(str, [*first, *filter(None, [os.environ.get("LD_LIBRARY_PATH")]), *from_pip]))


def compute_sanitizer() -> str | None:
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    return shutil.which("compute-sanitizer", path=f"{os.environ.get('PATH', '')}:{toolkit}/bin")


def launcher_hiding(checkout: Path, needed: list[Path]) -> list[str] | None:
    """The words to put in front of a command so that it finds nothing in `checkout` but the `needed` folders.
    None where the system allows no mount namespace, as in most containers."""
    if not checkout.exists():
        return []
    kept = [str(path) for path in needed if path.is_relative_to(checkout)]
    namespace = ["unshare", "--map-root-user", "--mount"]
    launcher = [*namespace, "bash", "-ec", _COVER_CHECKOUT, "bash", str(checkout), *kept, "--"]
    works = subprocess.run(["env", *launcher, "true"], capture_output=True, check=False).returncode == 0
    return launcher if works else None
