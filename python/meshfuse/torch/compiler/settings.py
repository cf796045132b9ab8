"""The options of `torch.compile(..., backend="meshfuse")`."""

import dataclasses
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import meshfuse as mf

if TYPE_CHECKING:
    from meshfuse.torch.compiler.report import Report

# Inductor's modes. Of all that they ask for, only CUDA graphs apply here.
_OPTIONS_OF_MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "reduce-overhead": {"cuda_graphs": True},
    "max-autotune": {"cuda_graphs": True},
    "max-autotune-no-cudagraphs": {},
}


@dataclasses.dataclass(frozen=True)
class Settings:
    report: "Report | None" = None
    fuse_dropout: bool = False
    cuda_graphs: bool = False
    collectives: str = "auto"
    meeting_timeout: float = 120
    peer_memory: bool = False
    links: mf.LinkModel | None = None
    overlap_budget: int | None = None
    check_nans: bool = dataclasses.field(default_factory=lambda: os.environ.get("MESHFUSE_CHECK_NANS") == "1")

    def __post_init__(self) -> None:
        if self.collectives not in ("auto", "lockstep", "pytorch"):
            raise mf.Error(
                f"collectives must be 'auto', 'lockstep' or 'pytorch', and is {self.collectives!r}"
            )
        if not (isinstance(self.meeting_timeout, int | float) and 0.001 <= self.meeting_timeout <= 1e6):
            raise mf.Error(f"meeting_timeout must be 0.001 to 1e6 seconds, and is {self.meeting_timeout!r}")

    def cache_key(self) -> str:
        """Without those that matter only to a graph that has been traced."""
        return repr(dataclasses.replace(self, report=None, links=None, check_nans=False))

    @staticmethod
    def read(options: Mapping[str, Any], mode: str | None) -> "Settings":
        names = [field.name for field in dataclasses.fields(Settings)]
        if unknown := [name for name in options if name not in names]:
            raise mf.Error(f"meshfuse has no option {unknown[0]!r}; it has {', '.join(names)}")
        if mode is not None and mode not in _OPTIONS_OF_MODES:
            raise mf.Error(f"meshfuse has no mode {mode!r}; it has {', '.join(_OPTIONS_OF_MODES)}")
        return Settings(**{**_OPTIONS_OF_MODES[mode or "default"], **options})
