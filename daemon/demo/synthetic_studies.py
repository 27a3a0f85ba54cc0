"""Synthetic studies for the demo, the bundle smoke test, tests and benchmarks.

Every image derives from scikit-image's public-domain photograph of a healthy left eye. Images are uint8 arrays of shape
(rows, columns, 3), in RGB order.
"""

import io
from collections.abc import Callable
from datetime import date

import cv2
import numpy as np
import skimage.data
from PIL import Image
from pydicom import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate
from pydicom.uid import JPEGBaseline8Bit, OphthalmicPhotography8BitImageStorage, generate_uid

from monai_bundle.array_types import RgbImage
from storage.dicom.common import TYPE_2_KEYWORDS, UTF8_CHARACTER_SET, create_dataset
from storage.domain.dicom_entities import Eye, PatientIdentity, Study

LESION_SPECIFICATIONS = ((14, 0.009, (0.8, 0.55, 0.65)), (30, 0.003, (1.12, 1.75, 1.3)))
"""For haemorrhages and exudates: the count, the radius as a fraction of the image width, and the RGB gain."""


def load_retina_image(eye: Eye = Eye.LEFT) -> RgbImage:
    """Return the sample photograph, mirrored if `eye` is RIGHT."""
    left_image = np.asarray(skimage.data.retina(), np.uint8)
    return left_image if eye == Eye.LEFT else np.ascontiguousarray(left_image[:, ::-1])


def encode_jpeg(pixels: RgbImage) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=92, subsampling="4:2:2")
    return buffer.getvalue()


def blur_image(pixels: RgbImage) -> RgbImage:
    return np.asarray(cv2.GaussianBlur(pixels, (0, 0), pixels.shape[1] / 110), np.uint8)


def darken_image(pixels: RgbImage) -> RgbImage:
    return np.clip(pixels * 0.05 + np.random.default_rng(0).normal(0, 1, pixels.shape), 0, 255).astype(np.uint8)


def convert_to_greyscale(pixels: RgbImage) -> RgbImage:
    """Copy the green channel into all three channels."""
    return np.repeat(pixels[..., 1:2], 3, 2)


def paint_lesions(pixels: RgbImage) -> RgbImage:
    """Add simulated haemorrhages and exudates, each made of four overlapping circles."""
    rng = np.random.default_rng(1)
    width = pixels.shape[1]
    gain = np.ones(pixels.shape, np.float32)
    for lesion_count, relative_radius, rgb_gain in LESION_SPECIFICATIONS:
        for lesion_centre in rng.normal(0.5, 0.11, (lesion_count, 2)):
            for circle_centre in lesion_centre + rng.normal(0, relative_radius * 0.8, (4, 2)):
                radius = round(relative_radius * width * rng.uniform(0.4, 1))
                cv2.circle(gain, (circle_centre * width).astype(int).tolist(), radius, rgb_gain, cv2.FILLED)
    return np.asarray(np.clip(pixels * cv2.GaussianBlur(gain, (0, 0), width / 800), 0, 255), np.uint8)


def create_study(patient_number: int, given_name: str, study_date: date) -> Study:
    """Create a study with a new UID. The patient ID, birth date and accession number derive from `patient_number`."""
    patient = PatientIdentity(
        "DEMO", f"DEMO-{patient_number:03d}", f"Demo^{given_name}", f"19{50 + patient_number % 50}0101"
    )
    return Study(generate_uid(None), patient, study_date, f"A{patient_number:05d}", "Diabetic eye screening")


def create_ophthalmic_photograph(jpeg_bytes: bytes, study: Study, eye: Eye) -> Dataset:
    """Encapsulate a baseline JPEG in an Ophthalmic Photography 8 Bit Image instance, as a fundus camera does."""
    columns, rows = Image.open(io.BytesIO(jpeg_bytes)).size
    study_date = f"{study.date or date.today():%Y%m%d}"
    attributes = {
        "SpecificCharacterSet": UTF8_CHARACTER_SET,
        "SOPClassUID": OphthalmicPhotography8BitImageStorage,
        "SOPInstanceUID": generate_uid(None),
        "SeriesInstanceUID": generate_uid(None),
        "StudyInstanceUID": study.uid,
        "StudyDate": study_date,
        "StudyTime": "090000",
        "ContentDate": study_date,
        "ContentTime": "090000",
        "AccessionNumber": study.accession,
        "StudyDescription": study.description,
        "PatientID": study.patient.identifier,
        "IssuerOfPatientID": study.patient.issuer,
        "PatientName": study.patient.name,
        "PatientBirthDate": study.patient.birth_date,
        "Modality": "OP",
        "SeriesNumber": 1,
        "InstanceNumber": 1,
        "ImageType": ["ORIGINAL", "PRIMARY", "", "COLOR"],
        "ImageLaterality": eye.value,
        "PatientOrientation": ["L", "F"],
        "Rows": rows,
        "Columns": columns,
        "NumberOfFrames": 1,
        "SamplesPerPixel": 3,
        "PhotometricInterpretation": "YBR_FULL_422",
        "PlanarConfiguration": 0,
        "BitsAllocated": 8,
        "BitsStored": 8,
        "HighBit": 7,
        "PixelRepresentation": 0,
        "LossyImageCompression": "01",
    }
    dataset = create_dataset(**dict.fromkeys(TYPE_2_KEYWORDS, "") | attributes)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = JPEGBaseline8Bit
    dataset.add_new("PixelData", "OB", encapsulate([jpeg_bytes]))
    dataset["PixelData"].is_undefined_length = True
    return dataset


def create_demo_photographs(study_date: date) -> list[Dataset]:
    transforms_by_patient: dict[str, list[tuple[Eye, Callable[[RgbImage], RgbImage] | None]]] = {
        "Clean": [(Eye.RIGHT, None), (Eye.LEFT, None), (Eye.LEFT, convert_to_greyscale)],
        "Painted lesions": [(Eye.RIGHT, paint_lesions), (Eye.LEFT, None)],
        "Blurred and dark": [(Eye.RIGHT, blur_image), (Eye.LEFT, darken_image)],
        "One eye": [(Eye.LEFT, None)],
    }
    photographs = []
    for patient_number, (given_name, transforms) in enumerate(transforms_by_patient.items(), 1):
        study = create_study(patient_number, given_name, study_date)
        for eye, transform in transforms:
            pixels = load_retina_image(eye)
            jpeg_bytes = encode_jpeg(transform(pixels) if transform else pixels)
            photographs.append(create_ophthalmic_photograph(jpeg_bytes, study, eye))
    return photographs
