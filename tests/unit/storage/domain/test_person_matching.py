from dataclasses import replace

import pytest

from storage.domain.dicom_entities import PatientIdentity
from storage.domain.person_matching import is_same_person

PATIENT = PatientIdentity("HOSP", "7", "Baker^Jo", "19600102")


@pytest.mark.parametrize(
    ("differences", "expected"),
    [
        ({"name": "BAKER^JO^A"}, True),
        ({"name": "Baker^Jo A.^^Dr"}, True),
        ({"name": "Baker^Joan"}, False),
        ({"name": "Baker"}, False),
        ({"name": "Baker Smith^Jo"}, False),
        ({"birth_date": "19600103"}, False),
        ({"issuer": "OTHER"}, False),
    ],
)
def test_is_same_person_ignores_only_case_and_middle_names(differences, expected):
    assert is_same_person(PATIENT, replace(PATIENT, **differences)) == expected
