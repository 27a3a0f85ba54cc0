import numpy as np
import pytest

from training.research.method_comparison import compute_risk_coverage_area


def test_risk_coverage_area_true_order_is_lowest():
    errors = np.array([0.3, 0.1, 0.2])
    assert compute_risk_coverage_area(errors, [3, 1, 2]) == pytest.approx((0.1 + 0.15 + 0.2) / 3)
    assert compute_risk_coverage_area(errors, [1, 3, 2]) == pytest.approx((0.3 + 0.25 + 0.2) / 3)
