"""Compare a tuned bundle with its base on held-out patients, by running both as the daemon does."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from monai_bundle.backends.factory import create_backend
from monai_bundle.comparison import BundleComparison, ComparedMetric
from monai_bundle.diagnoses import Diagnosis
from monai_bundle.inference.screening import Screener, ScreeningScores
from monai_bundle.inference.segmenter import Segmenter
from monai_bundle.manifest import Bundle
from monai_bundle.runtime.progress import ProgressReporter
from monai_bundle.structures import LESIONS
from training.data.labelled_image import LabelledImage
from training.evaluation.diagnosis_metrics import compute_diagnosis_metrics
from training.tuning.branch_selection import has_lost_lesions
from training.tuning.mask_errors import MaskErrors, count_mask_errors
from training.tuning.scores import FLAGGED_DIAGNOSES

LESION_LABELS = tuple(lesion.label for lesion in LESIONS)


@dataclass(frozen=True)
class BundleResults:
    """One bundle's results. The lists have an item for each photograph."""

    scores: list[ScreeningScores]
    mask_errors: list[dict[str, MaskErrors]]
    thresholds: dict[Diagnosis, float]

    def pool_errors(self, *labels: str) -> MaskErrors:
        return MaskErrors.from_parts(
            errors[label] for errors in self.mask_errors for label in labels if label in errors
        )


def compare_bundles(base: Bundle, tuned: Bundle, images: Sequence[LabelledImage], notes: list[str]) -> BundleComparison:
    base_results = _run_bundle(base, images, "Testing the base bundle")
    is_changed = tuned.version != base.version
    tuned_results = _run_bundle(tuned, images, "Testing the tuned bundle") if is_changed else base_results
    if not any(image.referable for image in images):
        notes = [*notes, "No held-out photograph is graded as referable, so the sensitivity is unmeasured."]
    return BundleComparison(
        base_version=base.version,
        tuned_version=tuned.version,
        patient_count=len({image.patient for image in images}),
        image_count=len(images),
        metrics=[*_compare_masks(base_results, tuned_results), *_compare_scores(images, base_results, tuned_results)],
        notes=notes,
        regressions=list(find_regressions(images, base_results, tuned_results)),
    )


def find_regressions(images: Sequence[LabelledImage], base: BundleResults, tuned: BundleResults) -> Iterator[str]:
    """Describe each loss of sensitivity. Without a grade, a photograph with a true lesion counts as referable."""
    if not images:
        yield "No patient was held out, so the tuned bundle is untested."
    for diagnosis in FLAGGED_DIAGNOSES:
        if diagnosis not in base.thresholds:
            continue
        positive_indices = [
            index
            for index, (image, errors) in enumerate(zip(images, base.mask_errors, strict=True))
            if image.diagnoses.get(diagnosis, diagnosis == Diagnosis.REFERABLE and _has_true_lesion(errors))
        ]
        base_eyes, tuned_eyes = (
            {
                images[index].eye_id if images[index].laterality else images[index].image_path
                for index in positive_indices
                if results.scores[index].probabilities[diagnosis] >= results.thresholds[diagnosis]
            }
            for results in (base, tuned)
        )
        if lost_eyes := base_eyes - tuned_eyes:
            yield (
                f"{len(lost_eyes)} of the {len(base_eyes)} diseased eyes that the base bundle flags for {diagnosis}"
                " are no longer flagged."
            )
    if has_lost_lesions(base.pool_errors(*LESION_LABELS), tuned.pool_errors(*LESION_LABELS)):
        yield "More than a tenth of the lesions that the base bundle finds are now missed."


def _has_true_lesion(errors: dict[str, MaskErrors]) -> bool:
    return any(errors[label].true_region_count for label in LESION_LABELS if label in errors)


def _run_bundle(bundle: Bundle, images: Sequence[LabelledImage], title: str) -> BundleResults:
    segmenter = Segmenter(bundle, create_backend(bundle))
    screener = Screener(bundle, segmenter.backend)
    results = BundleResults([], [], screener.thresholds)
    with ProgressReporter(title, len(images)) as progress:
        for image in images:
            pixels = image.read_pixels()
            segmentation, scores = screener.screen_image(pixels, segmenter.segment_image(pixels))
            results.scores.append(scores)
            truth = image.read_ground_truth()
            results.mask_errors.append(
                count_mask_errors(segmentation.predictions, truth, segmentation.shape) if truth else {}
            )
            progress.advance()
    return results


def _compare_masks(base: BundleResults, tuned: BundleResults) -> Iterator[ComparedMetric]:
    for label in dict.fromkeys(label for errors in base.mask_errors for label in errors):
        before, after = base.pool_errors(label), tuned.pool_errors(label)
        sample = f"{sum(label in errors for errors in base.mask_errors)} photographs"
        if before.true_region_count:
            yield ComparedMetric(name=f"{label} Dice", base=before.dice, tuned=after.dice, sample=sample)
        if label in LESION_LABELS:
            yield ComparedMetric(
                name=f"{label}, false regions",
                base=before.false_region_count,
                tuned=after.false_region_count,
                sample=sample,
            )
            yield ComparedMetric(
                name=f"{label}, missed regions",
                base=before.missed_region_count,
                tuned=after.missed_region_count,
                sample=f"{before.true_region_count} true regions",
            )


def _compare_scores(
    images: Sequence[LabelledImage], base: BundleResults, tuned: BundleResults
) -> Iterator[ComparedMetric]:
    base_metrics, tuned_metrics = (
        compute_diagnosis_metrics(
            list(zip(images, results.scores, strict=True)),
            {key: threshold for key, threshold in results.thresholds.items() if key in FLAGGED_DIAGNOSES},
        )
        for results in (base, tuned)
    )
    samples = {"grade": f"{sum(Diagnosis.MILD in image.diagnoses for image in images)} photographs"}
    for diagnosis in FLAGGED_DIAGNOSES:
        labels = [image.diagnoses.get(diagnosis) for image in images]
        subject = "referral" if diagnosis == Diagnosis.REFERABLE else diagnosis.replace("_", " ")
        samples[subject] = f"{labels.count(True)} positive and {labels.count(False)} negative photographs"
    for name, value in base_metrics.items():
        if sample := samples.get(name.rpartition(" ")[0]):
            yield ComparedMetric(name=name, base=value, tuned=tuned_metrics[name], sample=sample)
