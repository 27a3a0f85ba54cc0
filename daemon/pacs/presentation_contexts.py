"""The transfer syntaxes and storage presentation contexts that fundusd proposes and accepts."""

from itertools import product

from pydicom import uid

from monai_bundle.decoding.dicom import JPEG_XL_SYNTAXES

UNCOMPRESSED_SYNTAXES = (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian)
PHOTOGRAPH_SYNTAXES = (
    uid.JPEGBaseline8Bit,
    uid.JPEGExtended12Bit,
    uid.JPEGLossless,
    uid.JPEGLosslessSV1,
    uid.JPEGLSLossless,
    uid.JPEGLSNearLossless,
    uid.JPEG2000Lossless,
    uid.JPEG2000,
    uid.HTJ2KLossless,
    uid.HTJ2KLosslessRPCL,
    uid.HTJ2K,
    *JPEG_XL_SYNTAXES,
    uid.RLELossless,
    *UNCOMPRESSED_SYNTAXES,
    uid.ExplicitVRBigEndian,
)
RESULT_CONTEXTS = (
    *product(
        [uid.SegmentationStorage],
        (uid.DeflatedExplicitVRLittleEndian, uid.JPEGLSLossless, uid.RLELossless, *UNCOMPRESSED_SYNTAXES),
    ),
    *product([uid.SecondaryCaptureImageStorage], (uid.JPEGBaseline8Bit, *UNCOMPRESSED_SYNTAXES)),
    *product([uid.ComprehensiveSRStorage, uid.KeyObjectSelectionDocumentStorage], UNCOMPRESSED_SYNTAXES),
    *product([uid.EncapsulatedPDFStorage], UNCOMPRESSED_SYNTAXES),
)
"""Pairs of SOP class and transfer syntax, proposed for C-STORE."""
RETRIEVED_DOCUMENT_CONTEXTS = tuple(
    context for context in RESULT_CONTEXTS if context[0] != uid.SecondaryCaptureImageStorage
)
"""What is retrieved besides photographs: other systems' rejection notes, and results that a restored site lacks."""
