import random
from datetime import date, timedelta

import pytest

from daemon.errors import PacsRequestError
from daemon.pacs.client import TruncatedResponseError
from daemon.settings.pacs import PacsSettings
from storage.dicom.common import create_dataset
from storage.domain.dicom_entities import StudyQuery
from tests.support.memory_pacs import MEMORY_PACS_SECTION, MemoryPacs

TODAY = date.today()
WINDOW_QUERY = StudyQuery(TODAY - timedelta(7))


def create_pacs(study_count, get_attributes=lambda index: {}, **pacs_attributes):
    pacs = MemoryPacs()
    vars(pacs).update(pacs_attributes)
    for index in range(study_count):
        uids = dict.fromkeys(("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"), f"1.{index}")
        attributes = {"StudyDate": f"{TODAY:%Y%m%d}", "StudyTime": "090000", "Modality": "OP", "PatientID": f"P{index}"}
        pacs.add_instances([create_dataset(**uids | attributes | get_attributes(index))])
    return pacs, pacs.create_client(PacsSettings(**MEMORY_PACS_SECTION))


def get_spread_attributes(index):
    return {"StudyDate": f"{TODAY - timedelta(index % 3):%Y%m%d}", "StudyTime": f"08{index % 60:02}00"}


@pytest.mark.parametrize("seed", range(6))
def test_find_all_studies_random_limit_and_empty_keys_returns_every_study(seed):
    rng = random.Random(seed)

    def get_attributes(_):
        return {
            "StudyDate": rng.choice(["", "20000101", "20990101", f"{TODAY:%Y%m%d}", f"{TODAY:%Y%m%d}"]),
            "StudyTime": rng.choice(["", "000000", "235959.9", f"10{rng.randrange(60):02}00"]),
            "Modality": rng.choice(["OP", "OP", "OP", "SC"]),
        }

    pacs, client = create_pacs(40, get_attributes, max_matches=rng.randint(3, 12), truncates_silently=bool(seed % 2))

    assert {match.study.uid for match in client.find_all_studies()} == set(pacs.instances)


def test_find_studies_silent_limit_used_up_by_radiology_returns_photograph_studies():
    _, client = create_pacs(
        54, lambda index: get_spread_attributes(index) | {"Modality": "CT" if index < 52 else "OP"}, max_matches=50
    )

    assert {study.uid for study in client.find_studies(WINDOW_QUERY)} == {"1.52", "1.53"}


def test_find_studies_without_limit_sends_three_queries():
    pacs, client = create_pacs(100, get_spread_attributes)

    assert len(list(client.find_studies(WINDOW_QUERY))) == 100
    assert len(pacs.queries) == 3


def test_find_studies_study_without_time_beyond_limit_is_returned():
    _, client = create_pacs(7, lambda index: {"StudyTime": f"080{index}00" if index < 6 else ""}, max_matches=4)

    assert len(list(client.find_studies(WINDOW_QUERY))) == 7


def test_find_studies_study_time_refused_splits_by_patient_id():
    def refuse_study_time(_, keys):
        if keys["StudyTime"]:
            raise PacsRequestError("HTTP 400")

    _, client = create_pacs(6, max_matches=4, truncates_silently=False, before_request=refuse_study_time)

    assert len(list(client.find_studies(WINDOW_QUERY))) == 6


@pytest.mark.parametrize(("max_matches", "truncates_silently"), [(50, True), (3, False), (0, False)])
def test_find_studies_every_key_ignored_raises_after_few_queries(max_matches, truncates_silently):
    pacs, client = create_pacs(60, max_matches=max_matches, truncates_silently=truncates_silently)
    pacs.ignored_keywords = {"StudyDate", "StudyTime", "PatientID"}

    with pytest.raises(TruncatedResponseError):
        list(client.find_studies(WINDOW_QUERY))
    assert len(pacs.queries) < 100


def test_find_studies_date_key_ignored_returns_only_studies_in_range():
    _, client = create_pacs(2, lambda index: {"StudyDate": "20000101"} if index else {}, ignored_keywords={"StudyDate"})

    assert [study.uid for study in client.find_studies(WINDOW_QUERY)] == ["1.0"]
