"""Validate GPTQ checkpoints, repack them for inference kernels, and prove that nothing changed.

The names in `__all__` are the whole public interface. Submodules are internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from gptqkit.converter.advised import inspect, validate
    from gptqkit.converter.convert import convert
    from gptqkit.converter.demo import DemoReport, demo
    from gptqkit.converter.report import ConvertReport
    from gptqkit.converter.upload import UploadReport, upload
    from gptqkit.formats.faults import CannotRunError
    from gptqkit.validators.explain import ExplainReport, explain
    from gptqkit.validators.findings import Finding, Report
    from gptqkit.validators.inspect import InspectReport
    from gptqkit.validators.probe.command import probe
    from gptqkit.validators.probe.records import ProbeReport
    from gptqkit.validators.validate import ValidateReport
    from gptqkit.validators.verify import VerifyReport, verify

# Imported on first use: vLLM imports this package in every process, for the plugin alone.
_HOMES = {
    "converter.advised": ("inspect", "validate"),
    "converter.convert": ("convert",),
    "converter.report": ("ConvertReport",),
    "converter.demo": ("DemoReport", "demo"),
    "validators.probe.command": ("probe",),
    "converter.upload": ("UploadReport", "upload"),
    "formats.faults": ("CannotRunError",),
    "validators.explain": ("ExplainReport", "explain"),
    "validators.inspect": ("InspectReport",),
    "validators.findings": ("Finding", "Report"),
    "validators.probe.records": ("ProbeReport",),
    "validators.validate": ("ValidateReport",),
    "validators.verify": ("VerifyReport", "verify"),
}

__all__ = [
    "CannotRunError",
    "ConvertReport",
    "DemoReport",
    "ExplainReport",
    "Finding",
    "InspectReport",
    "ProbeReport",
    "Report",
    "UploadReport",
    "ValidateReport",
    "VerifyReport",
    "convert",
    "demo",
    "explain",
    "inspect",
    "probe",
    "upload",
    "validate",
    "verify",
]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"gptqkit.{home}"), name)
    raise AttributeError(f"module 'gptqkit' has no attribute {name!r}")
