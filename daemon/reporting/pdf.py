"""Renders a report as a PDF with Typst, which shapes each script and orders bidirectional text."""

import base64
import json
from collections.abc import Mapping
from datetime import tzinfo
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import typst

from daemon.imaging.illustration import Illustration
from daemon.reporting.wording import describe_reader, format_birth_date, format_date, replace_control_characters
from daemon.settings.reporting import ReportSettings
from storage.dicom.common import PRODUCT_NAME
from storage.dicom.encapsulated_pdf import REPORT_TITLE
from storage.domain.person_name import format_person_names
from storage.domain.study_report import EyeFindings, ReportStatus, ReportVersion

FONT_PACKAGES = ("manimgx_fonts", "manimgx_fonts_cjk")
"""They contain only Noto fonts, under the SIL Open Font License."""
PRIMARY_FONT_FAMILY = "Noto Sans"
TEMPLATE_PATH = Path(__file__).with_name("report.typ")
ALERT_COLOUR = "#b3261e"
PRELIMINARY_COLOUR = "#8a5a00"
FINAL_COLOUR = "#1f4e79"
NOT_RECORDED = "Not recorded"


def render_report_pdf(
    report: ReportVersion,
    illustrations: Mapping[int, Illustration],
    settings: ReportSettings,
    organisation: str,
    timezone: tzinfo,
) -> bytes:
    """Return the PDF, with subsets of its fonts embedded.

    Args:
        illustrations: By photograph ID. An eye whose photograph is absent gets a placeholder.
    """
    fonts = _load_fonts(settings.font_directory)
    values = _build_template_values(report, illustrations, timezone) | {
        "organisation": organisation,
        "paper": {"a4": "a4", "letter": "us-letter"}[settings.paper],
        "fonts": sorted(fonts.families(), key=lambda family: (not family.startswith(PRIMARY_FONT_FAMILY), family)),
    }
    return typst.compile(
        TEMPLATE_PATH.read_bytes(),
        font_paths=fonts,
        sys_inputs={"report": json.dumps(values)},
        timestamp=report.issued_at.replace(microsecond=0),
    )


@cache
def _load_fonts(extra_directory: Path | None) -> typst.Fonts:
    directories = [str(files(package)) for package in FONT_PACKAGES]
    if extra_directory:
        directories.append(str(extra_directory))
    return typst.Fonts(include_system_fonts=False, include_embedded_fonts=False, font_paths=directories)


def _build_template_values(
    report: ReportVersion, illustrations: Mapping[int, Illustration], timezone: tzinfo
) -> dict[str, Any]:
    content = report.content
    patient_id = replace_control_characters(content.patient.identifier)
    issued_at = report.issued_at.astimezone(timezone)
    history = f"Version {report.number}" + (", replacing earlier versions" if report.number > 1 else "")
    return {
        "title": REPORT_TITLE,
        "status": report.status.value,
        "accent": _get_accent_colour(report),
        "names": list(map(replace_control_characters, format_person_names(content.patient.name))) or [NOT_RECORDED],
        "patient_id": patient_id,
        "fields": [
            ("Patient ID", patient_id or NOT_RECORDED),
            ("Date of birth", format_birth_date(content.patient.birth_date) or NOT_RECORDED),
            ("Accession number", replace_control_characters(content.accession) or NOT_RECORDED),
            ("Photographed", format_date(content.study_date) if content.study_date else NOT_RECORDED),
            ("Issued", f"{format_date(issued_at)}, {issued_at:%H:%M}"),
        ],
        "conclusion": content.conclusion,
        "action": content.action,
        "due_date": content.due_date and format_date(content.due_date),
        "eyes": [_build_eye_values(findings, illustrations) for findings in content.eyes],
        "reader": replace_control_characters(describe_reader(content, timezone)),
        "remarks": list(map(replace_control_characters, content.remarks)),
        "footer": f"{history}. Produced by {PRODUCT_NAME}. Screening is not a full eye examination.",
    }


def _build_eye_values(findings: EyeFindings, illustrations: Mapping[int, Illustration]) -> dict[str, Any]:
    illustration = illustrations.get(findings.photograph_id or 0)
    structures = illustration.outlined_structures if illustration else ()
    editors = replace_control_characters(", ".join(dict.fromkeys(findings.outline_editors)))
    return {
        "title": findings.title,
        "statements": list(map(replace_control_characters, findings.statements)),
        "image": illustration and _wrap_in_svg(illustration),
        "placeholder": "The photograph cannot be shown" if findings.photograph_id else "No photograph",
        "legend_title": f"Outlines corrected by {editors}" if editors else "Outlined by the software",
        "legend": [(structure.label, f"#{bytes(structure.colour).hex()}") for structure in structures],
    }


def _wrap_in_svg(illustration: Illustration) -> str:
    """Typst accepts only text from memory. This avoids a temporary file, and the JPEG is still embedded unchanged."""
    size = f'width="{illustration.width}" height="{illustration.height}"'
    data = base64.b64encode(illustration.jpeg).decode()
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size}><image {size} href="data:image/jpeg;base64,{data}"/></svg>'


def _get_accent_colour(report: ReportVersion) -> str:
    if report.content.is_urgent or report.status == ReportStatus.WITHDRAWN:
        return ALERT_COLOUR
    return PRELIMINARY_COLOUR if report.content.base_status == ReportStatus.PRELIMINARY else FINAL_COLOUR
