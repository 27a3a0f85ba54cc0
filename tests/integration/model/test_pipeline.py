"""The result-building stage of the pipeline, inline and in its own process pool."""

import io
from types import SimpleNamespace

import pydicom
import pytest

from daemon.compute.pipeline import AnalysisJob, AnalysisPipeline
from daemon.errors import FundusdError, NotAFundusError
from daemon.triage.thresholds import SiteThresholds
from storage.domain.states import SkipReason
from storage.domain.triage import TriageThresholds
from tests.support.kills import CrashOnUnpickle


def run_pipeline(worker_count, headers, analyses):
    """Run with a fake worker pool that returns each job's image, so `analyses` are passed as the images."""
    worker_pool = SimpleNamespace(worker_count=worker_count, cpu_count=2, analyze_images=iter, close=lambda: None)
    with AnalysisPipeline(worker_pool, SiteThresholds(TriageThresholds(0.5), {})) as pipeline:
        return list(pipeline.process_jobs(map(AnalysisJob, range(len(headers)), headers, analyses, strict=True)))


@pytest.mark.parametrize("worker_count", [2, 16])
def test_pipeline_with_several_patients_yields_in_order_with_matching_identity(
    healthy_analysis, make_study, worker_count
):
    headers = [header for patient_number in range(1, 5) for header in make_study(patient_number)]
    del headers[2].SeriesInstanceUID
    analyses = [healthy_analysis, NotAFundusError("a page", SkipReason.NOT_FUNDUS), *[healthy_analysis] * 6]

    outcomes = run_pipeline(worker_count, headers, analyses)

    assert [outcome.key for outcome in outcomes] == list(range(8))
    assert [outcome.status for outcome in outcomes] == ["analysed", "skipped", "failed", *["analysed"] * 5]
    assert (outcomes[1].message, outcomes[1].skip_reason) == ("a page", SkipReason.NOT_FUNDUS)
    for outcome in (outcomes[0], *outcomes[3:]):
        segmentation = pydicom.dcmread(io.BytesIO(outcome.result.files[0].content))
        header = headers[outcome.key]
        assert (segmentation.PatientID, segmentation.ImageLaterality) == (header.PatientID, header.ImageLaterality)


def test_pipeline_with_killed_builder_process_raises_and_fails_no_photograph(make_study):
    with pytest.raises(FundusdError, match="builds results was killed"):
        run_pipeline(16, make_study()[:1], [CrashOnUnpickle()])
