"""The columns of a site's sheet of grades, which validation and tuning both read."""

from monai_bundle.sheets.reader import SheetColumn

IMAGE_COLUMN = SheetColumn("image", ("image name", "image file", "image path", "file", "file name", "photograph"))
GRADE_COLUMN = SheetColumn("grade", ("icdr", "icdr grade", "dr grade", "retinopathy grade"))
EYE_COLUMN = SheetColumn("eye", ("laterality", "side"), is_required=False)
PATIENT_COLUMN = SheetColumn("patient", ("patient id", "patient number"), is_required=False)
OEDEMA_COLUMN = SheetColumn(
    "oedema", ("edema", "macular oedema", "macular edema", "dme", "dmo", "oedema risk"), is_required=False
)
