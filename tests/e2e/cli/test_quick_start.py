"""Runs the README's commands verbatim, in a directory that contains only the Makefile and the environment."""

import re
import shlex
import signal
import subprocess

import httpx
import pytest

from daemon.demo.embedded_pacs import AE_TITLE, EmbeddedPacs
from tests.support.batch_harness import assert_results_stored_once
from tests.support.machine import REPOSITORY_ROOT
from tests.support.orthanc import find_free_port
from tests.support.site import BIN_DIRECTORY, get_status, run_fundusd
from tests.support.study_reports import read_pdf_text

README_CODE_BLOCKS = re.findall(r"```sh\n(.*?)```", (REPOSITORY_ROOT / "README.md").read_text(), re.DOTALL)
COMMAND_LINE_BY_NAME = {
    arguments[1]: arguments
    for block in README_CODE_BLOCKS
    for line in block.splitlines()
    if (arguments := shlex.split(line, comments=True))[1:]
}


@pytest.fixture
def run_readme_command(tmp_path, monkeypatch):
    """Run the README's command line for a make target or a fundusd command, and return its stdout."""
    (tmp_path / ".venv").mkdir()
    (tmp_path / ".venv" / "bin").symlink_to(BIN_DIRECTORY)
    for name in ("Makefile", ".python-version"):
        (tmp_path / name).symlink_to(REPOSITORY_ROOT / name)
    for name in ("pyproject.toml", "constraints.txt", ".venv/installed"):
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)

    def run_command(name, *extra_arguments):
        command_line = [*COMMAND_LINE_BY_NAME[name], *extra_arguments]
        result = subprocess.run(command_line, input="a made-up password\n", capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run_command


def test_make_demo_prints_stored_counts_queue_and_overlay_paths(run_readme_command, tmp_path):
    output = run_readme_command("demo")

    assert "14 segmentations, 7 measurement reports and 4 PDF reports" in output
    pdf_texts = [read_pdf_text((tmp_path / path).read_bytes()) for path in re.findall(r"\S+\.pdf", output)]
    [painted_text] = [text for text in pdf_texts if "Painted lesions" in text]
    assert (len(pdf_texts), "Outlined by the software: hard exudate" in painted_text) == (4, True)
    cases = re.findall(r"^DEMO-\d+  Demo: (.*)\n((?:  - .*\n)+)", output, re.MULTILINE)
    assert [title for title, _ in cases] == ["Painted lesions", "Blurred and dark", "One eye", "Clean"]
    expected_phrases = ("referable", "to grade", "right eye", "quality control")
    for (_, messages), expected_phrase in zip(cases, expected_phrases, strict=True):
        assert expected_phrase in messages
    assert [(tmp_path / path).is_file() for path in re.findall(r"\S+overlay.png", output)] == [True] * 7
    assert get_status(tmp_path / "demo/fundusd.toml")["photographs"]["delivered"] == 7
    for expected_advice in (
        "/arrivals",
        "Both eyes complete.",
        "Retake the left eye: too dark.",
        "Photograph the right",
    ):
        assert expected_advice in output
    assert "pytest" in run_readme_command("test", "--dry-run")


def test_demo_in_existing_site_directory_is_refused(tmp_path):
    (tmp_path / "archive").mkdir()
    (tmp_path / "fundusd.toml").write_text("[archive]\n")
    assert "not the demo's" in run_fundusd("demo", "--out", tmp_path).stderr
    assert (tmp_path / "archive").exists()


def test_readme_commands_from_empty_directory_start_review_site(
    run_readme_command, tmp_path, make_study, small_jpegs, quick_bundle
):
    (tmp_path / "photographs").mkdir()
    (tmp_path / "photographs" / "eye.jpg").write_bytes(small_jpegs["L"])
    config_path = tmp_path / "fundusd.toml"
    port = find_free_port()
    photographs = make_study()[:1]
    with EmbeddedPacs(photographs) as pacs:
        run_readme_command("init")
        replacements = {
            "4242": str(pacs.port),
            "ORTHANC": AE_TITLE,
            "#port = 8080": f"port = {port}",
            '#device = "auto"': f"bundle = '{quick_bundle}'",
        }
        settings_text = re.sub("|".join(replacements), lambda match: replacements[match[0]], config_path.read_text())
        config_path.write_text(settings_text)
        for name, command_line in COMMAND_LINE_BY_NAME.items():
            if command_line[0] != "make" and name not in ("init", "serve"):
                run_readme_command(name)

    assert (tmp_path / "results" / "eye" / "segmentation.dcm").is_file()
    assert_results_stored_once(pacs.instances.values(), photographs)
    with subprocess.Popen(COMMAND_LINE_BY_NAME["serve"], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("The review site is at" in line for line in process.stderr)
            response = httpx.get(f"http://127.0.0.1:{port}/login", trust_env=False, timeout=300)
        finally:
            process.send_signal(signal.SIGTERM)
            process.communicate()
    assert 'type="password"' in response.text
    assert process.returncode == 0
