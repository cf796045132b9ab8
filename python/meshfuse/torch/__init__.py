"""meshfuse for PyTorch: a torch.compile backend, `distribute`, and fusions of tensors and DTensors."""

from meshfuse.torch.compiler.backend import backend
from meshfuse.torch.compiler.debugging.cliffs import SlowPathWarning
from meshfuse.torch.compiler.report import Report
from meshfuse.torch.distribution import Distributed, distribute
from meshfuse.torch.external import on_tensors
from meshfuse.torch.function import FusedFunction, arange, full, fusion, rand, record_plans
from meshfuse.torch.process_group import connect
from meshfuse.torch.tensors import open_device, run

__all__ = [
    "Distributed",
    "FusedFunction",
    "Report",
    "SlowPathWarning",
    "arange",
    "backend",
    "connect",
    "distribute",
    "full",
    "fusion",
    "on_tensors",
    "open_device",
    "rand",
    "record_plans",
    "run",
]
