import io

import numpy as np
from PIL import Image
from pydicom import Dataset

from daemon.imaging.jpeg import render_photograph
from storage.domain.triage import Reason


def test_render_photograph_monochrome_multi_frame_returns_first_frame():
    dataset = Dataset()
    dataset.set_pixel_data(np.stack([np.full((8, 16), level, np.uint8) for level in (90, 200)]), "MONOCHROME2", 8)

    image = Image.open(io.BytesIO(render_photograph(dataset).full_jpeg))

    assert np.array_equal(image, np.full((8, 16), 90))


def test_reason_urgency_with_not_screened_matches_stored_values():
    reasons = (Reason.FAILED, Reason.NOT_SCREENED, Reason.CUPPING, Reason.FINDINGS)
    assert [reason.create_flag("").urgency for reason in reasons] == [600, 600, 700, 1000]
