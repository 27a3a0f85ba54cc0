"""`docs/comparison.json`: a tuned bundle against its base, on the patients that tuning held out."""

from typing import Self

from pydantic import BaseModel

from monai_bundle.errors import BundleError
from monai_bundle.manifest import Bundle

COMPARISON_PATH = "docs/comparison.json"


class ComparedMetric(BaseModel, frozen=True):
    name: str
    base: float
    tuned: float
    sample: str
    """What the metric was measured on, such as "12 photographs"."""


class BundleComparison(BaseModel, frozen=True):
    base_version: str
    tuned_version: str
    patient_count: int
    image_count: int
    metrics: list[ComparedMetric]
    notes: list[str]
    """What tuning changed, what it left unchanged, and why."""
    regressions: list[str]
    """Each way in which the tuned bundle detects less disease than its base."""

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> Self | None:
        """Return None if the bundle was not tuned, or has changed since."""
        path = bundle.root / COMPARISON_PATH
        if not path.exists():
            return None
        try:
            comparison = cls.model_validate_json(path.read_bytes())
        except (OSError, ValueError) as error:
            raise BundleError(f"{path} is damaged: {error}") from error
        return comparison if comparison.tuned_version == bundle.version else None

    def format_text(self) -> str:
        lines = [f"Bundle {self.tuned_version} was tuned from {self.base_version}.", *self.notes, ""]
        lines.append(f"Held out from tuning: {self.image_count} photographs of {self.patient_count} patients.")
        if self.metrics:
            width = max(len(metric.name) for metric in self.metrics)
            lines.append(f"{'':{width}} {'base':>8} {'tuned':>8}")
            lines += [
                f"{metric.name:{width}} {round(metric.base, 3):8g} {round(metric.tuned, 3):8g}  {metric.sample}"
                for metric in self.metrics
            ]
        return "\n".join([*lines, *(f"REGRESSION: {regression}" for regression in self.regressions)])
