import cv2
import numpy as np
import pytest

from daemon.demo.synthetic_studies import encode_jpeg, load_retina_image
from daemon.errors import UnreadableError


def create_wide_field_image(scale):
    """Blend the sample retina, reduced by `scale`, into the centre of a uniform field."""
    retina = load_retina_image()
    size = len(retina)
    reduced = cv2.resize(retina, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    reduced_size = len(reduced)
    color = retina[size // 3 : -size // 3, size // 3 : -size // 3].mean(axis=(0, 1)).tolist()
    pixels = cv2.circle(np.zeros_like(retina), (size // 2, size // 2), size // 2 - 5, color, cv2.FILLED)
    weights = np.zeros(reduced.shape, np.float32)
    cv2.circle(weights, (reduced_size // 2,) * 2, int(0.45 * reduced_size), (1, 1, 1), cv2.FILLED)
    weights = cv2.GaussianBlur(weights, (0, 0), reduced_size / 100)
    centre = np.s_[(size - reduced_size) // 2 : (size - reduced_size) // 2 + reduced_size]
    pixels[centre, centre] = reduced * weights + pixels[centre, centre] * (1 - weights)
    return pixels


def test_analyze_image_disc_at_wide_field_scale_fails_with_cause(analyzer):
    with pytest.raises(UnreadableError, match=r"wide-field.* [45]% of the field"):
        analyzer.analyze_image(encode_jpeg(create_wide_field_image(0.3)))
