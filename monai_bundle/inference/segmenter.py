"""Runs the four branches of a bundle on a photograph, and combines their outputs."""

from dataclasses import replace

import cv2
import numpy as np

from monai_bundle.array_types import Float32Array
from monai_bundle.backends.base import Backend
from monai_bundle.inference.segmentation import Segmentation
from monai_bundle.manifest import Bundle
from monai_bundle.postprocessing.artery_vein import refine_artery_vein
from monai_bundle.postprocessing.disc_validation import find_disc_defect
from monai_bundle.postprocessing.label_prediction import LabelPrediction, apply_platt_scaling
from monai_bundle.structures import ARTERY, CUP, DISC, FOVEA, HAEMORRHAGE, LESIONS, MACULA, VEIN, VESSEL, Structure
from monai_bundle.transforms.field_of_view import FieldOfView, find_field_of_view
from monai_bundle.transforms.geometry import Circle, CropTransform, Point, SourcePixels, create_pyramid

MIN_CROSSING_LEVEL = 190
"""A pixel is both artery and vein if both uint8 probabilities reach this."""
HALF_DISEASED_AREA_PIXELS = 500
"""The lesion area, in grid pixels, at which `BranchConfig.diseased_calibration` has half its strength."""
LANDMARK_THRESHOLD = 0.06
"""It is low because a weak response still gives a candidate, which anatomical constraints then check."""
MIN_FOVEA_OFFSET_DISC_DIAMETERS = 1.3
TYPICAL_FOVEA_OFFSET_DISC_DIAMETERS = 2.6
FOVEA_PRIOR_SIGMA_DISC_DIAMETERS = 0.9
TYPICAL_DISC_TO_FIELD_RATIO = 0.15
"""Gives the size of the macula when no optic disc is detected."""
MACULA_RADIUS_DISC_DIAMETERS = 2


class Segmenter:
    def __init__(self, bundle: Bundle, backend: Backend) -> None:
        self.bundle = bundle
        self.backend = backend

    def segment_image(self, pixels: SourcePixels) -> Segmentation:
        """Segment every structure in a photograph of any size."""
        pixels = create_pyramid(pixels)
        field_of_view = find_field_of_view(pixels.source)
        for branch_name in ("vessels", "lesions"):
            view = self.bundle.branches[branch_name].view
            crop = view.create_crop(field_of_view.circle, pixels.shape)
            self.backend.precompile_branch(branch_name, (*view.get_padded_shape(crop.shape), pixels.shape[2]))
        landmarks = self.predict_landmarks(pixels, field_of_view)
        vessels = self.predict_vessels(pixels, field_of_view)
        # An exudate plaque or glare can resemble the disc, so select the candidate that contains the most vessels.
        disc_candidates = landmarks[DISC.label]
        vessel_weights = vessels[VEIN].crop.resample_to(vessels[VEIN].decision_map, disc_candidates.crop)
        coarse_disc = disc_candidates.keep_strongest_region(np.maximum(vessel_weights, 1))
        disc_and_cup = self.predict_disc_and_cup(pixels, field_of_view, coarse_disc)
        disc = disc_and_cup[DISC].crop.fit_circle(disc_and_cup[DISC].mask)
        disc_defect = find_disc_defect(disc_and_cup[DISC], field_of_view)
        if disc and disc_defect:
            # The visible part of a cut disc still locates the fovea, but does not give the scale.
            disc = Circle(disc.centre, TYPICAL_DISC_TO_FIELD_RATIO * field_of_view.circle.diameter)
        fovea = find_fovea(landmarks[FOVEA], disc)
        lesions, features = self.predict_lesions(pixels, field_of_view)
        macula = _draw_macula(field_of_view, lesions[LESIONS[0]].crop, fovea, disc)
        predictions = _exclude_haemorrhages(vessels, lesions[HAEMORRHAGE]) | disc_and_cup | {MACULA: macula} | lesions
        source_shape = (pixels.shape[0], pixels.shape[1])
        return Segmentation(
            source_shape, field_of_view, predictions, None if disc_defect else disc, fovea, features, disc_defect
        )

    def predict_branch(
        self, branch_name: str, pixels: SourcePixels, field_of_view: FieldOfView, subject: Circle
    ) -> tuple[dict[str, LabelPrediction], Float32Array]:
        """Run one branch on the crop around `subject`. Return its predictions by label, and its pooled features."""
        branch = self.bundle.branches[branch_name]
        crop = branch.view.create_crop(subject, pixels.shape)
        fov_mask = field_of_view.create_mask(crop)
        image = branch.view.normalize_image(crop.crop_and_resize(branch.view.select_bands(pixels)), fov_mask)
        output = self.backend.run_branch(branch_name, branch.view.pad_image(image))
        rows, columns = crop.shape
        predictions = {}
        for index, label in enumerate(branch.network.labels):
            probability = output.probability[index, :rows, :columns] & fov_mask
            predictions[label] = LabelPrediction(
                crop=crop,
                probability=probability,
                epistemic=output.epistemic[index, :rows, :columns] & fov_mask,
                aleatoric=output.aleatoric[index, :rows, :columns] & fov_mask,
                threshold=branch.calibration[label].threshold,
                decision_map=probability,
                error_calibration=branch.error_calibration,
                high_resolution_calibration=branch.high_resolution_calibration,
            )
        return predictions, output.features

    def predict_landmarks(self, pixels: SourcePixels, field_of_view: FieldOfView) -> dict[str, LabelPrediction]:
        """Return the candidate regions of the optic disc and the fovea, by label."""
        predictions, _ = self.predict_branch("landmarks", pixels, field_of_view, field_of_view.circle)
        return {label: replace(prediction, threshold=LANDMARK_THRESHOLD) for label, prediction in predictions.items()}

    def predict_vessels(self, pixels: SourcePixels, field_of_view: FieldOfView) -> dict[Structure, LabelPrediction]:
        """Assign each vessel pixel to the more probable of artery and vein, or to both at a crossing."""
        predictions, _ = self.predict_branch("vessels", pixels, field_of_view, field_of_view.circle)
        artery, vein, vessel = (predictions[label] for label in (ARTERY.label, VEIN.label, VESSEL))
        if model := self.bundle.branches["vessels"].artery_vein_model:
            artery_map, vein_map = refine_artery_vein(model, artery.probability, vein.probability, vessel.probability)
            artery = replace(artery, probability=artery_map)
            vein = replace(vein, probability=vein_map)
        # Above 127 where artery is the more probable. Its bitwise complement is the same map for vein.
        artery_margin = np.asarray(cv2.addWeighted(artery.probability, 0.5, vein.probability, -0.5, 127.5), np.uint8)
        is_crossing = np.minimum(artery.probability, vein.probability) >= MIN_CROSSING_LEVEL
        crossing_map = is_crossing.view(np.uint8) * np.uint8(160)
        return {
            structure: replace(
                prediction,
                decision_map=vessel.probability,
                threshold=vessel.threshold,
                region_mask=np.maximum(margin, crossing_map),
            )
            for structure, prediction, margin in ((ARTERY, artery, artery_margin), (VEIN, vein, ~artery_margin))
        }

    def predict_lesions(
        self, pixels: SourcePixels, field_of_view: FieldOfView
    ) -> tuple[dict[Structure, LabelPrediction], Float32Array]:
        """Return the lesions after the image-level and region-level thresholds, and the branch's pooled features."""
        predictions, features = self.predict_branch("lesions", pixels, field_of_view, field_of_view.circle)
        branch = self.bundle.branches["lesions"]
        reaches_image_threshold = any(
            predictions[label].probability.max() >= 255 * calibration.image_threshold
            for label, calibration in branch.calibration.items()
        )
        lesions = {}
        for lesion in LESIONS:
            min_peak = branch.calibration[lesion.label].region_peak_threshold if reaches_image_threshold else np.inf
            lesions[lesion] = predictions[lesion.label].keep_confident_regions(min_peak)
        lesion_area = sum(int(np.count_nonzero(prediction.mask)) for prediction in lesions.values())
        strength = lesion_area / (lesion_area + HALF_DISEASED_AREA_PIXELS)
        for lesion, prediction in lesions.items():
            probability = apply_platt_scaling(prediction.probability, branch.diseased_calibration, strength)
            lesions[lesion] = replace(prediction, probability=probability)
        return lesions, features

    def locate_disc(self, pixels: SourcePixels, field_of_view: FieldOfView) -> dict[Structure, LabelPrediction]:
        """Segment the disc and cup without the vessel branch, which `segment_image` uses to reject false discs."""
        coarse_disc = self.predict_landmarks(pixels, field_of_view)[DISC.label].keep_strongest_region()
        return self.predict_disc_and_cup(pixels, field_of_view, coarse_disc)

    def predict_disc_and_cup(
        self, pixels: SourcePixels, field_of_view: FieldOfView, coarse_disc: LabelPrediction
    ) -> dict[Structure, LabelPrediction]:
        """Run the disc branch twice. The first pass corrects the centre and scale of the crop for the second."""
        disc = coarse_disc
        for _ in range(2):
            circle = disc.crop.fit_circle(disc.mask)
            if circle is None:
                zeros = np.zeros_like(disc.probability)
                return {DISC: disc, CUP: LabelPrediction(disc.crop, zeros, zeros, zeros, 0.5, zeros)}
            predictions, _ = self.predict_branch("disc", pixels, field_of_view, circle)
            disc = predictions[DISC.label].keep_strongest_region()
        # Restrict the cup to the interior of the disc.
        cup = predictions[CUP.label]
        disc_interior = cv2.erode(disc.mask.view(np.uint8), np.ones((3, 3), np.uint8))
        cup = replace(cup, decision_map=np.asarray(cup.decision_map * disc_interior, np.uint8))
        return {DISC: disc, CUP: cup.keep_strongest_region()}


def find_fovea(prediction: LabelPrediction, disc: Circle | None) -> Point | None:
    """Return the centroid, in source pixels, of the most probable candidate at a plausible offset from `disc`."""
    weights = prediction.probability
    if disc:
        rows, columns = np.indices(prediction.crop.shape)
        disc_centre = prediction.crop.to_grid(disc.centre)
        disc_diameters_per_pixel = np.sqrt(prediction.crop.pixel_area) / disc.diameter
        offset_x = np.abs(columns - disc_centre.x) * disc_diameters_per_pixel
        offset_y = np.abs(rows - disc_centre.y) * disc_diameters_per_pixel
        is_plausible = (offset_x > MIN_FOVEA_OFFSET_DISC_DIAMETERS) & (offset_y < offset_x)
        prediction = replace(prediction, decision_map=prediction.decision_map * is_plausible)
        squared_distance = (offset_x - TYPICAL_FOVEA_OFFSET_DISC_DIAMETERS) ** 2 + offset_y**2
        weights = (weights * np.exp(-squared_distance / (2 * FOVEA_PRIOR_SIGMA_DISC_DIAMETERS**2))).astype(np.uint8)
    moments = cv2.moments(prediction.probability * prediction.keep_strongest_region(np.maximum(weights, 1)).mask)
    if not moments["m00"]:
        return None
    return prediction.crop.to_source(Point(moments["m10"] / moments["m00"], moments["m01"] / moments["m00"]))


def _draw_macula(
    field_of_view: FieldOfView, crop: CropTransform, fovea: Point | None, disc: Circle | None
) -> LabelPrediction:
    """Draw the macula as a circle around the fovea, because the training sets have no macula masks."""
    zeros = np.zeros(crop.shape, np.uint8)
    macula = np.zeros(crop.shape, np.uint8)
    if fovea is not None:
        disc_diameter = disc.diameter if disc else TYPICAL_DISC_TO_FIELD_RATIO * field_of_view.circle.diameter
        centre = crop.to_grid(fovea)
        axes = 2 * MACULA_RADIUS_DISC_DIAMETERS * disc_diameter * np.array(crop.shape[::-1]) / (crop.width, crop.height)
        cv2.ellipse(macula, ((centre.x, centre.y), tuple(axes), 0), (255,), -1, cv2.LINE_AA)
        macula &= field_of_view.create_mask(crop)
    return LabelPrediction(crop, macula, zeros, zeros, 0.5, macula)


def _exclude_haemorrhages(
    vessels: dict[Structure, LabelPrediction], haemorrhage: LabelPrediction
) -> dict[Structure, LabelPrediction]:
    """Remove probable haemorrhages from the vessel masks, which would otherwise hide them.

    The vessel training sets contain few haemorrhages, so that branch can classify one as a vein.
    """
    is_haemorrhage = haemorrhage.crop.resample_to(haemorrhage.probability * haemorrhage.mask, vessels[VEIN].crop) > 127
    return {
        structure: replace(prediction, decision_map=prediction.decision_map * ~is_haemorrhage)
        for structure, prediction in vessels.items()
    }
