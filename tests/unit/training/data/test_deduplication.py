import numpy as np
from PIL import Image

from daemon.demo.synthetic_studies import load_retina_image
from training.data.deduplication import find_duplicate_eyes


def test_find_duplicate_eyes_shifted_and_resized_copy_is_detected(tmp_path):
    pixels = load_retina_image()
    reference_path, duplicate_path, other_path = (tmp_path / f"{name}.jpg" for name in ("reference", "copy", "other"))
    Image.fromarray(pixels).save(reference_path)
    Image.fromarray(np.roll(pixels, (40, 60), (0, 1))[::2, ::2]).save(duplicate_path)
    Image.fromarray(pixels[::-1, ::-1]).save(other_path)

    assert find_duplicate_eyes((duplicate_path, other_path), (reference_path,)) == {duplicate_path}
