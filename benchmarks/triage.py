"""Measures triage with default settings on public datasets, and the scores and measurements behind it.

    python -m benchmarks.triage DATA [SET...] [--split test | --all-splits] [--limit N] [--bundle DIR]

An eye is queued if any image-based reason fires for any of its photographs. `--all-splits` is for a dataset that no
part of the bundle was fitted on. `--limit` caps the eyes of each diagnosis in a dataset.
"""

import argparse
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from scipy.stats import binomtest

from daemon.analysis.analyzer import PhotographAnalyzer, validate_findings
from daemon.analysis.findings import PhotographFindings, compute_findings
from daemon.errors import SkippedPhotographError, UnreadableError
from daemon.ingest.pixel_validation import validate_pixels
from daemon.settings.triage import TriageSettings
from daemon.triage.case_rules import list_unseen_landmarks
from daemon.triage.photograph_rules import triage_photograph
from daemon.triage.thresholds import resolve_thresholds
from monai_bundle.diagnoses import Diagnosis
from monai_bundle.manifest import SHIPPED, Bundle
from storage.domain.result_summary import CUP_TO_DISC
from storage.domain.triage import Reason
from training.data.datasets import load_dataset
from training.data.labelled_image import LabelledImage, Split
from training.evaluation.diagnosis_metrics import compute_diagnosis_metrics
from training.evaluation.markdown_table import MarkdownTable

DEFAULT_DATASETS = ("deepdrid", "odir", "eyepacs", "idrid_grading")
GROUP_DIAGNOSES = (
    Diagnosis.UNGRADABLE,
    Diagnosis.MACULAR_DEGENERATION,
    Diagnosis.GLAUCOMA,
    Diagnosis.SEVERE,
    Diagnosis.REFERABLE,
    Diagnosis.MYOPIA,
    Diagnosis.CATARACT,
    Diagnosis.OTHER_DISEASE,
    Diagnosis.MILD,
)
"""An eye is counted under the first of these that it has."""
IMAGE_BASED_REASONS = (
    Reason.FINDINGS,
    Reason.CUPPING,
    Reason.OTHER_DISEASE,
    Reason.UNGRADABLE,
    Reason.MISSING_FIELD,
    Reason.UNFAMILIAR,
    Reason.UNCERTAINTY,
)
UNCERTAIN_FRACTION = 0.15


@dataclass(frozen=True)
class TriagedImage:
    image: LabelledImage
    findings: PhotographFindings
    reasons: set[Reason]


def select_eyes(data_directory, dataset_name, split, limit):
    """Return each diagnosis's eyes, as lists of images."""
    images_by_eye = defaultdict(list)
    for image in load_dataset(data_directory, dataset_name):
        if split in (None, image.split):
            images_by_eye[image.eye_id].append(image)
    eyes_by_group = defaultdict(list)
    for images in images_by_eye.values():
        diagnoses = images[0].diagnoses
        is_normal = any(diagnoses.get(diagnosis) is False for diagnosis in (Diagnosis.MILD, Diagnosis.GLAUCOMA))
        is_open = any(value is None for diagnosis, value in diagnoses.items() if diagnosis != Diagnosis.UNGRADABLE)
        default_group = "normal" if is_normal and not is_open else None
        if group := next((diagnosis for diagnosis in GROUP_DIAGNOSES if diagnoses.get(diagnosis)), default_group):
            eyes_by_group[str(group)].append(images)
    rng = np.random.default_rng(0)
    return {
        group: [eyes[index] for index in rng.permutation(len(eyes))[:limit]]
        for group, eyes in sorted(eyes_by_group.items())
    }


def triage_image(image, analyzer, thresholds):
    pixels = image.read_pixels()
    segmentation, scores = analyzer.screener.screen_image(pixels, analyzer.segmenter.segment_image(pixels))
    interval = analyzer.segmenter.bundle.branches["disc"].cup_to_disc_interval
    findings = compute_findings(pixels, segmentation, scores, interval)
    try:
        validate_pixels(pixels)
        validate_findings(findings)
    except (SkippedPhotographError, UnreadableError) as error:
        print(f"The daemon would not analyse {image.name}: {error}")
    return TriagedImage(image, findings, {flag.reason for flag in triage_photograph(findings, None, thresholds)})


def collect_eye_reasons(eye_results):
    reasons = {reason for result in eye_results for reason in result.reasons}
    # Only the ResultSummary attributes that list_unseen_landmarks reads.
    gradable_summaries = [
        SimpleNamespace(
            macula_in_view=findings.macula_in_view,
            disc=findings.disc,
            missing_measurements=findings.measurements.missing,
        )
        for findings in (result.findings for result in eye_results)
        if findings.is_gradable
    ]
    if list_unseen_landmarks(gradable_summaries):
        reasons.add(Reason.MISSING_FIELD)
    return reasons


def format_proportion(outcomes):
    """Format the proportion of True values, with its exact 95% confidence interval."""
    low, high = binomtest(sum(outcomes), len(outcomes)).proportion_ci()
    return f"{sum(outcomes)} of {len(outcomes)}: {np.mean(outcomes):.0%} ({low:.0%} to {high:.0%})"


def build_queue_table(dataset_name, eyes_by_group):
    rows = []
    for group, eyes in eyes_by_group.items():
        reason_sets = list(map(collect_eye_reasons, eyes))
        counts = (str(sum(reason in reasons for reasons in reason_sets)) for reason in IMAGE_BASED_REASONS)
        rows.append((group, format_proportion(list(map(bool, reason_sets))), *counts))
    return MarkdownTable(f"{dataset_name}: eyes queued", ("eyes", "queued", *IMAGE_BASED_REASONS), rows)


def compute_cup_metrics(results):
    pairs = [
        (measurement, expert_ratio)
        for result in results
        if (measurement := result.findings.measurements.values.get(CUP_TO_DISC))
        and (expert_ratio := result.image.read_cup_to_disc()) is not None
    ]
    if not pairs:
        return {}
    errors = np.array([measurement.value - expert_ratio for measurement, expert_ratio in pairs])
    is_covered = [(measurement.low or 0) <= ratio <= (measurement.high or -1) for measurement, ratio in pairs]
    return {
        "cup ratio error": np.abs(errors).mean(),
        "cup ratio error less its offset": np.abs(errors - errors.mean()).mean(),
        "cup ratio interval coverage": np.mean(is_covered),
    }


def compute_uncertainty_metrics(eyes, threshold):
    """Count the referable eyes below `threshold`, and those of them that each ranking of the passed eyes recovers."""
    passed_eyes = [eye for eye in eyes if max(result.findings.referral_score for result in eye) < threshold]
    miss_count = sum(bool(eye[0].image.referable) for eye in passed_eyes)
    if not miss_count or not passed_eyes[0][0].findings.scores.referral_logits:
        return {}
    rankings = {
        "the ensemble's disagreement": lambda findings: findings.scores.disagreement,
        "the referral score": lambda findings: findings.referral_score,
        "one network's confidence": lambda findings: findings.scores.referral_logits[0],
    }
    metrics = {"referable eyes below the threshold": miss_count}
    for name, get_value in rankings.items():
        ranked_eyes = sorted(passed_eyes, key=lambda eye: -max(get_value(result.findings) for result in eye))
        queued_eyes = ranked_eyes[: round(UNCERTAIN_FRACTION * len(eyes))]
        metrics[f"recovered by {name}"] = sum(bool(eye[0].image.referable) for eye in queued_eyes)
    return metrics


def print_tables(dataset_name, eyes_by_group, thresholds):
    eyes = [eye for group in eyes_by_group.values() for eye in group]
    results = [result for eye in eyes for result in eye]
    metrics = compute_diagnosis_metrics([(result.image, result.findings.scores) for result in results], thresholds)
    metrics |= compute_cup_metrics(results) | compute_uncertainty_metrics(eyes, thresholds[Diagnosis.REFERABLE])
    lesion_counts = [
        sum(
            measurement.value
            for name, measurement in result.findings.measurements.values.items()
            if name.endswith("_count")
        )
        for result in results
        if result.image.healthy and result.findings.is_gradable and not any(result.image.diagnoses.values())
    ]
    if lesion_counts:
        metrics["healthy photographs with no lesion"] = np.mean(np.equal(lesion_counts, 0))
    print(build_queue_table(dataset_name, eyes_by_group))
    rows = [(name, float(value)) for name, value in metrics.items()]
    print(MarkdownTable(f"{dataset_name}: scores", ("metric", "value"), rows), flush=True)


def main(options):
    bundle = Bundle(options.bundle)
    analyzer = PhotographAnalyzer.from_bundle(bundle)
    thresholds = resolve_thresholds(bundle, TriageSettings())
    for name in options.datasets:
        eyes_by_group = {
            group: [[triage_image(image, analyzer, thresholds) for image in eye] for eye in eyes]
            for group, eyes in select_eyes(options.data, name, options.split, options.limit).items()
        }
        print_tables(name, eyes_by_group, analyzer.screener.thresholds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("datasets", nargs="*", default=DEFAULT_DATASETS)
    parser.add_argument("--split", type=Split, default=Split.TEST)
    parser.add_argument("--all-splits", dest="split", action="store_const", const=None)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--bundle", type=Path, default=SHIPPED)
    main(parser.parse_args())
