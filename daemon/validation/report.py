"""Writes `validation.json`, and `validation.html` as one self-contained page."""

import base64
import io
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure
from scipy.stats import beta

from daemon.triage.calibration import CONFIDENCE_LEVEL
from daemon.validation.evidence import group_by_eye, group_by_patient
from daemon.validation.statistics import Estimate, Proportion
from daemon.validation.summary import SUMMARY_FILE_NAME, ValidationSummary

REPORT_FILE_NAME = "validation.html"
GRADE_LABELS = ("None", "Mild", "Moderate", "Severe", "Proliferative", "Ungradable")


def write_report(
    summary: ValidationSummary, pictures_by_image: Mapping[str, tuple[bytes, bytes]], output_directory: Path
) -> None:
    (output_directory / SUMMARY_FILE_NAME).write_text(summary.model_dump_json(indent=1), encoding="utf-8")
    environment = Environment(loader=PackageLoader("daemon.validation"), autoescape=True, undefined=StrictUndefined)
    environment.filters |= {"estimate": format_estimate, "base64": lambda content: base64.b64encode(content).decode()}
    missed_eyes = [eye for eye in group_by_eye(summary.images) if eye.is_referable and not eye.is_referred]
    page = environment.get_template(REPORT_FILE_NAME).render(
        summary=summary,
        thresholds=sorted({image.referral_threshold for image in summary.images}),
        grade_labels=GRADE_LABELS,
        workload_plot=_plot_workload(summary),
        missed_eyes=sorted(missed_eyes, key=lambda eye: (eye.is_flagged, -(eye.grade or 0), eye.triage_score)),
        pictures_by_image=pictures_by_image,
    )
    (output_directory / REPORT_FILE_NAME).write_text(page, encoding="utf-8")


def format_estimate(estimate: Estimate | None) -> str:
    """Return the value and its interval, such as "92.0% (80.8% to 97.8%)"."""
    if estimate is None:
        return "not defined"
    number_format = ".1%" if isinstance(estimate, Proportion) else ".3f"
    interval = "" if estimate.low is None else f" ({estimate.low:{number_format}} to {estimate.high:{number_format}})"
    return f"{estimate.value:{number_format}}{interval}"


def _plot_workload(summary: ValidationSummary) -> bytes | None:
    """Return a PNG of the miss rate against the workload at every threshold, or None if no patient is referable."""
    patients = group_by_patient(summary.images)
    scores = np.sort([patient.triage_score for patient in patients])
    referable_scores = np.sort([patient.triage_score for patient in patients if patient.is_referable])
    if not referable_scores.size:
        return None
    thresholds = np.unique(scores)
    workload = 100 - 100 * np.searchsorted(scores, thresholds) / scores.size
    miss_counts = np.searchsorted(referable_scores, thresholds)
    bounds = np.nan_to_num(beta.ppf(CONFIDENCE_LEVEL, miss_counts + 1, referable_scores.size - miss_counts), nan=1)
    figure = Figure((7.5, 4.2), dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.plot(workload, 100 * miss_counts / referable_scores.size, color="#0072b2", label="measured")
    axes.plot(workload, 100 * bounds, "--", color="#0072b2", label=f"one-sided {CONFIDENCE_LEVEL:.0%} upper bound")
    for accuracy, marker, label in (
        (summary.by_patient.referral, "o", "the current threshold"),
        (summary.by_patient.any_flag, "x", "flagged for any reason"),
    ):
        if accuracy.workload and accuracy.sensitivity:
            point = (100 * accuracy.workload.value, 100 - 100 * accuracy.sensitivity.value)
            axes.plot(*point, marker, color="black", fillstyle="none", markersize=10, label=label, clip_on=False)
    axes.set(xlabel="patients sent for review, %", ylabel="referable patients missed, %", xlim=(0, 100))
    axes.grid(alpha=0.3)
    axes.legend()
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()
