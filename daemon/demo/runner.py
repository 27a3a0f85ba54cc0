"""Run the demo's batch, print its results and create an account for the review site."""

import secrets
import shlex
import shutil
import sys
from collections import Counter
from datetime import date
from pathlib import Path

from daemon.batch.runner import BatchRunner
from daemon.context import SiteContext, open_site_exclusively
from daemon.demo.embedded_pacs import AE_TITLE, EmbeddedPacs
from daemon.demo.synthetic_studies import create_demo_photographs
from daemon.errors import FundusdError
from daemon.review.formatting import format_person_name
from daemon.settings import read_settings
from daemon.triage.capture_advice import get_study_advice
from storage.dicom.encapsulated_pdf import extract_pdf
from storage.domain.artifacts import ArtifactName
from storage.domain.review import Role
from storage.repositories.arrivals import list_cases_of_day
from storage.repositories.auth import accounts
from storage.repositories.cases import list_queued_cases

DEMO_USERNAME = "demo"
REPORTS_DIRECTORY_NAME = "reports"
SETTINGS_FILE_NAME = "fundusd.toml"
SETTINGS_MARKER = "# Written by `fundusd demo`, which replaces this file and its archive each time."
"""Identifies a directory that is safe to overwrite. Existing demo directories contain this exact line."""
SETTINGS_TEMPLATE = """{marker}
[archive]
path = "archive"

[[pacs]]
name = "demo"
host = "127.0.0.1"
port = {port}
ae_title = "{ae_title}"
"""


def run_demo(output_directory: Path) -> None:
    _prepare_output_directory(output_directory)
    config_path = output_directory / SETTINGS_FILE_NAME
    photographs = create_demo_photographs(date.today())
    with EmbeddedPacs(photographs) as pacs:
        print(f"A PACS on 127.0.0.1:{pacs.port} holds {len(photographs)} images. Running a batch.", flush=True)
        config_path.write_text(SETTINGS_TEMPLATE.format(marker=SETTINGS_MARKER, port=pacs.port, ae_title=AE_TITLE))
        with open_site_exclusively(read_settings(config_path)) as context:
            run_state = BatchRunner(context).run()
            if run_state.errors:
                raise FundusdError("The demo's batch run failed with the errors above.")
            print(run_state)
            modality_counts = Counter(dataset.Modality for dataset in pacs.instances.values())
            print(
                f"The PACS now also holds {modality_counts['SEG']} segmentations, "
                f"{modality_counts['SR']} measurement reports and {modality_counts['DOC']} PDF reports."
            )
            _export_pdf_reports(pacs, output_directory / REPORTS_DIRECTORY_NAME)
            _print_queue(context, output_directory / "archive")
            _print_capture_advice(context)
            print(f"\n{create_demo_account(context)}")


def create_demo_account(context: SiteContext) -> str:
    """Create or reset an account with every role and a random password. Return the login instructions."""
    password = secrets.token_hex(8)
    password_hash = accounts.hash_password(password)
    with context.store.begin_write() as unit:
        if accounts.find_account(unit, DEMO_USERNAME) is None:
            accounts.create_account(unit, DEMO_USERNAME, "Demo reviewer", Role, password_hash)
        accounts.set_password_hash(unit, DEMO_USERNAME, password_hash)
    executable_path = Path(sys.executable).with_name("fundusd")
    config_path = context.settings.archive.path.parent / SETTINGS_FILE_NAME
    serve_command = shlex.join([str(executable_path), "serve", "--config", str(config_path)])
    return (
        "The demo's PACS has now stopped, so the site will say that it cannot fetch earlier visits or send verdicts.\n"
        f"To review these cases, run\n\n    {serve_command}\n\n"
        f"then open {context.settings.review.url} and log in as {DEMO_USERNAME}, with the password {password}"
    )


def _prepare_output_directory(output_directory: Path) -> None:
    """Create `output_directory`, or delete an earlier demo's archive in it. Other content is never deleted."""
    config_path = output_directory / SETTINGS_FILE_NAME
    if config_path.is_file() and config_path.read_bytes().startswith(SETTINGS_MARKER.encode()):
        shutil.rmtree(output_directory / "archive", ignore_errors=True)
    elif output_directory.exists() and any(output_directory.iterdir()):
        raise FundusdError(
            f"{output_directory} contains files that are not the demo's. Specify another directory with --out."
        )
    output_directory.mkdir(parents=True, exist_ok=True)


def _export_pdf_reports(pacs: EmbeddedPacs, reports_directory: Path) -> None:
    """Write each PDF that the PACS received, and print its path."""
    print("\nThe page that a referring doctor reads in the PACS, for each study:\n")
    reports_directory.mkdir(exist_ok=True)
    documents = (dataset for dataset in pacs.instances.values() if dataset.Modality == "DOC")
    for index, document in enumerate(documents, 1):
        path = reports_directory / f"study-{index}.pdf"
        path.write_bytes(extract_pdf(document))
        print(f"{document.PatientID}  {path}")


def _print_queue(context: SiteContext, archive_directory: Path) -> None:
    print("\nThe queue, most urgent first:")
    with context.store.begin_read() as unit:
        for case in list_queued_cases(unit):
            print(f"\n{case.patient.identifier}  {case.patient.name.replace('^', ': ')}")
            for flag in case.triage_flags:
                print(f"  - {flag.message}")
            for photograph in case.photographs:
                overlay = photograph.current_files.get(ArtifactName.OVERLAY)
                detail = archive_directory / overlay.path if overlay else photograph.message
                laterality = photograph.eye.name.lower() if photograph.eye else "unknown"
                print(f"    {laterality:<5} {photograph.state}: {detail}")


def _print_capture_advice(context: SiteContext) -> None:
    print(f"\nThe photographer's page, {context.settings.review.url}/arrivals, shows for today:\n")
    with context.store.begin_read() as unit:
        for case in list_cases_of_day(unit, date.today(), unit.now, limit=10):
            print(f"  {format_person_name(case.patient.name):<24}{get_study_advice(case, unit.now).message}")
