"""Triage and the summary of a photograph, for given screening scores."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from daemon.analysis.measurements.summary import withhold_measurements
from daemon.results.summary import build_summary
from daemon.triage.photograph_rules import triage_photograph
from monai_bundle.diagnoses import Diagnosis
from monai_bundle.inference.screening import ScreeningScores
from storage.domain.triage import TriageThresholds
from tests.support.fake_pipeline import CONSTANT_FINDINGS

THRESHOLDS = TriageThresholds(0.2, sight_threatening=0.3, glaucoma=0.2, macular_degeneration=0.1, other_disease=0.3)


def summarise_scores(*, quality_defect=None, is_unfamiliar=False, **probabilities):
    scores = ScreeningScores(
        {diagnosis: probabilities.get(diagnosis, 0.01) for diagnosis in Diagnosis},
        is_ungradable=bool(quality_defect),
        is_unfamiliar=is_unfamiliar,
    )
    findings = replace(CONSTANT_FINDINGS, scores=scores, quality_defect=quality_defect)
    if not findings.is_gradable:
        findings = replace(findings, measurements=withhold_measurements("Not gradable."))
    analysis = SimpleNamespace(findings=findings, bundle_version="test")
    return build_summary(analysis, triage_photograph(findings, None, THRESHOLDS), THRESHOLDS)


@pytest.mark.parametrize(
    ("probabilities", "expected_reasons", "expected_text"),
    [
        ({"referable": 0.3}, ("findings",), "referable retinopathy is put at 30%"),
        ({"glaucoma": 0.4}, ("cupping",), "glaucoma is put at 40%"),
        ({"macular_degeneration": 0.7, "referable": 0.3}, ("other_disease",), "macular degeneration is put at 70%"),
        ({"macular_degeneration": 0.7, "referable": 0.6}, ("findings", "other_disease"), "retinopathy"),
        ({"other_disease": 0.9, "myopia": 0.8}, ("other_disease",), "probably pathological myopia"),
    ],
)
def test_triage_with_raised_score_names_that_disease(probabilities, expected_reasons, expected_text):
    summary = summarise_scores(**probabilities)
    assert summary.reasons == expected_reasons
    assert expected_text in summary.triage_flags[0].message
    assert not summary.is_sight_threatening


def test_triage_with_sight_threatening_score_outranks_any_other_finding():
    summary = summarise_scores(sight_threatening=0.3)
    assert summary.is_sight_threatening
    assert summary.triage_flags[0].urgency > summarise_scores(referable=1).triage_flags[0].urgency


@pytest.mark.parametrize(("referable", "expected"), [(0.9, True), (0.7, False)])
def test_triage_of_ungradable_photograph_reaches_highest_tier_only_with_high_referral_score(referable, expected):
    summary = summarise_scores(quality_defect="too dark", referable=referable, sight_threatening=0.5)
    assert summary.is_sight_threatening == expected
    assert "ungradable" in summary.reasons


def test_triage_of_unfamiliar_photograph_with_severe_disease_reaches_highest_tier():
    summary = summarise_scores(is_unfamiliar=True, referable=0.9, sight_threatening=0.5)
    assert (summary.is_sight_threatening, summary.reasons) == (True, ("findings", "unfamiliar"))


def test_triage_of_ungradable_photograph_names_probable_cataract():
    (flag,) = summarise_scores(quality_defect="too blurred or obscured", cataract=0.8).triage_flags
    assert flag.message == "The photograph is too blurred or obscured to grade. The cause may be cataract."


def test_summary_with_inconsistent_levels_has_valid_grade_distribution():
    retinopathy = summarise_scores(mild=0.6, moderate=0.9, severe=0.2, proliferative=0.05).retinopathy
    assert retinopathy.probabilities == pytest.approx((0.1, 0, 0.7, 0.15, 0.05))
    assert retinopathy.grade == 2


@pytest.mark.parametrize(
    ("condition", "expected_reason"),
    [({"quality_defect": "too dark"}, "ungradable"), ({"is_unfamiliar": True}, "unfamiliar")],
)
def test_summary_of_unjudged_photograph_has_no_healthy_figure(condition, expected_reason):
    summary = summarise_scores(**condition)
    assert summary.reasons == (expected_reason,)
    assert (summary.gradable, summary.referral_score, summary.retinopathy) == (False, None, None)
    assert summary.scores.model_dump(exclude_none=True).keys() == {"ungradable"}
    assert summary.measurements == {}
    assert {"referral_score", "lesions", "cup_to_disc"} <= summary.missing_measurements.keys()
