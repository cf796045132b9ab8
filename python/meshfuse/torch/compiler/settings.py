"""The options of `torch.compile(..., backend="meshfuse")`."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import meshfuse as mf

if TYPE_CHECKING:
    from meshfuse.torch.compiler.report import Report


@dataclasses.dataclass(frozen=True)
class Settings:
    report: "Report | None" = None
    fuse_dropout: bool = False

    @staticmethod
    def read(options: Mapping[str, Any], mode: str | None) -> "Settings":
        names = [field.name for field in dataclasses.fields(Settings)]
        if unknown := [name for name in options if name not in names]:
            raise mf.Error(f"meshfuse has no option {unknown[0]!r}; it has {', '.join(names)}")
        if mode:
            raise mf.Error(f"meshfuse has no mode {mode!r}")
        return Settings(**options)
