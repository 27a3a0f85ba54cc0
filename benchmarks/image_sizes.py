"""The table by image size and photograph count that `benchmarks.speed --megapixels` prints."""

from itertools import cycle, islice
from statistics import mean

from benchmarks.baselines import measure_paper_recipe_seconds
from benchmarks.interfaces import measure_case_rendering_ms, open_review_page
from benchmarks.workloads import encode_rescaled_jpeg, measure_command
from daemon.demo.synthetic_studies import create_ophthalmic_photograph, create_study
from storage.dicom.common import encode_dataset
from storage.domain.dicom_entities import Eye
from storage.models.screening import Case
from tests.support.orthanc import Orthanc
from tests.support.review import ReviewHarness
from tests.support.site import get_status
from training.evaluation.markdown_table import MarkdownTable

COLUMNS = (
    *("megapixels", "photographs", "analyze, s each", "run-once, s each", "run-once / analyze", "first result, s"),
    *("worker peak, GB", "result mean, MB", "result max, MB", "case page, ms"),
)
TIMED_CASE_COUNT = 5


def measure_case_page_ms(harness):
    with open_review_page(harness) as page:
        return measure_case_rendering_ms(page, harness.fetch_column(Case.id)[:TIMED_CASE_COUNT])


def measure_workload(jpegs, photograph_count, scratch_directory):
    """Return the values of COLUMNS[2:]."""
    input_directory = scratch_directory / "input"
    output_directory = scratch_directory / "output"
    input_directory.mkdir(parents=True)
    with Orthanc(scratch_directory / "orthanc") as orthanc:
        harness = ReviewHarness(scratch_directory / "site", pacs_address=(orthanc.port, "ORTHANC"))
        for index, jpeg_bytes in enumerate(islice(cycle(jpegs), photograph_count)):
            study = create_study(index, "Bench", harness.now.date())
            photograph = create_ophthalmic_photograph(jpeg_bytes, study, Eye.LEFT)
            (input_directory / f"{index}.dcm").write_bytes(encode_dataset(photograph))
            orthanc.upload_instances([photograph])
        first_result = measure_command("analyze", input_directory / "0.dcm", "--out", scratch_directory / "first")
        analyze = measure_command("analyze", input_directory, "--out", output_directory)
        run_once = measure_command("run-once", "--config", harness.config_path)
        assert get_status(harness.config_path)["photographs"]["delivered"] == photograph_count
        case_page_ms = measure_case_page_ms(harness)
    result_megabytes = [
        sum(path.stat().st_size for path in directory.iterdir()) / 1e6 for directory in output_directory.glob("*/")
    ]
    return (
        analyze.wall_seconds / photograph_count,
        run_once.wall_seconds / photograph_count,
        run_once.wall_seconds / analyze.wall_seconds,
        first_result.wall_seconds,
        analyze.peak_gigabytes,
        mean(result_megabytes),
        max(result_megabytes),
        case_page_ms,
    )


def print_size_table(images, megapixel_counts, photograph_counts, scratch_directory):
    rows = []
    for megapixels in megapixel_counts:
        jpegs = [encode_rescaled_jpeg(image, megapixels) for image in images[: max(photograph_counts)]]
        for photograph_count in photograph_counts:
            measurements = measure_workload(jpegs, photograph_count, scratch_directory / str(len(rows)))
            rows.append((f"{megapixels:g}", str(photograph_count), *measurements))
    print(MarkdownTable("By image size and photograph count", COLUMNS, rows))
    for arguments in (("--help",), ("status", "--config", scratch_directory / "0/site/fundusd.toml")):
        print(f"fundusd {arguments[0]}: {min(measure_command(*arguments).wall_seconds for _ in range(4)):.2f} s")
    print(f"The papers' recipe: {measure_paper_recipe_seconds():.0f} s a photograph")
