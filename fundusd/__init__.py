"""The Python API: `fundusd.analyze(path).summary.avr`."""

from daemon.errors import FundusdError, SettingsError, SkippedPhotographError, UnreadableError
from fundusd.analysis import Analysis, analyze
from monai_bundle.errors import BundleError
from storage.domain.result_summary import ResultSummary

__all__ = [
    "Analysis",
    "BundleError",
    "FundusdError",
    "ResultSummary",
    "SettingsError",
    "SkippedPhotographError",
    "UnreadableError",
    "analyze",
]
