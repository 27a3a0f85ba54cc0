"""Reads the DICOM objects that fundusd writes, and validates them with third-party tools."""

import subprocess

import pydicom

from storage.dicom.codes import LATERALITY_CODES

IOD_NAMES = {"Segmentation", "ComprehensiveSR", "SCImage", "KeyObjectSelectionDocument", "EncapsulatedPDF"}


def read_segments(seg):
    """Return the stored values of each segment's frame, by label. `seg` is a dataset, a path or a file object."""
    dataset = seg if isinstance(seg, pydicom.Dataset) else pydicom.dcmread(seg)
    labels = {segment.SegmentNumber: segment.SegmentLabel for segment in dataset.SegmentSequence}
    frames = dataset.pixel_array.reshape(-1, dataset.Rows, dataset.Columns)
    return {
        labels[functional_groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber]: frame
        for functional_groups, frame in zip(dataset.PerFrameFunctionalGroupsSequence, frames, strict=True)
    }


def get_source_uid(result):
    """Return the SOP Instance UID of the photograph that a SEG, SR or Secondary Capture references."""
    if result.Modality == "SR":
        series = result.CurrentRequestedProcedureEvidenceSequence[0].ReferencedSeriesSequence[0]
        return series.ReferencedSOPSequence[0].ReferencedSOPInstanceUID
    return result.SourceImageSequence[0].ReferencedSOPInstanceUID


def get_result_laterality(result):
    """Return "R", "L" or None: Image Laterality, or for an SR the laterality of its finding site."""
    if result.Modality != "SR":
        return result.get("ImageLaterality")
    code_values = {element.value for element in result.iterall() if element.keyword == "CodeValue"}
    return "".join(eye.value for eye, code in LATERALITY_CODES.items() if code.value in code_values) or None


def list_dciodvfy_errors(path, scratch_directory):
    """Return dciodvfy's error lines. It cannot read a deflated file, and its exit status is 0 in spite of errors."""
    if pydicom.filereader.read_file_meta_info(path).TransferSyntaxUID.is_deflated:
        inflated_path = scratch_directory / "inflated.dcm"
        subprocess.run(["dcmconv", "+te", path, inflated_path], check=True)
        path = inflated_path
    lines = subprocess.run(["dciodvfy", path], capture_output=True, text=True, errors="replace").stderr.splitlines()
    assert IOD_NAMES & set(lines), lines
    return [line for line in lines if "Error" in line]
