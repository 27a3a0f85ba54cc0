"""The rendered page, read back with Poppler."""

import io
from dataclasses import replace
from datetime import UTC

import numpy as np
import pytest
from PIL import Image

from daemon.demo.synthetic_studies import create_ophthalmic_photograph
from daemon.imaging.illustration import draw_illustration
from daemon.reporting.pdf import render_report_pdf
from daemon.settings.reporting import ReportSettings
from monai_bundle.structures import HAEMORRHAGE, HARD_EXUDATE
from storage.dicom.common import encode_dataset
from storage.domain.artifacts import ArtifactName
from storage.domain.dicom_entities import Eye
from tests.support.review import create_seg_files, create_test_study, encode_full_chroma_jpeg
from tests.support.study_reports import create_report_version, read_pdf_text, run_poppler


def render_pdf(name="Test^Patient", **content_values):
    report = create_report_version(**content_values)
    content = replace(report.content, patient=replace(report.content.patient, name=name))
    return render_report_pdf(replace(report, content=content), {}, ReportSettings(), "", UTC)


@pytest.mark.parametrize(
    ("name", "font_name"),
    [
        ("Nguyễn^Łukasz", "NotoSans-"),
        ("Иванова^Ελένη", "NotoSans-"),
        ("Yamada^Tarou=山田^太郎=やまだ^たろう", "NotoSansCJK"),
        ("김^민준", "NotoSansCJK"),
        ("محمد^سعيد", "NotoSansArabic"),
        ("כהן^שרה", "NotoSansHebrew"),
        ("शर्मा^अमित", "NotoSansDevanagari"),
        ("முருகன்", "NotoSansTamil"),
        ("สมชาย", "NotoSansThai"),
        ("አበበ", "NotoSansEthiopic"),
    ],
)
def test_pdf_name_in_each_script_is_printed_with_embedded_font(name, font_name):
    pdf = render_pdf(name)
    assert set(name) - set("^=") <= set(read_pdf_text(pdf))
    assert font_name in run_poppler("pdffonts", pdf, "-").decode()


def test_pdf_markup_and_control_characters_stay_text():
    markup = '#read("x") *a* $b$ <c> \\ ]'
    text = read_pdf_text(render_pdf(markup, remarks=(f"{markup}\x00\r\nsecond line",)))
    assert text.count(markup) == 2
    assert "second line" in text


def test_pdf_long_note_stays_on_one_page():
    text = read_pdf_text(render_pdf(remarks=("A long note. " * 150 + "End.",)))
    assert "End." in text
    assert "Page 1 of 1" in text


def test_illustration_cropped_photograph_outlines_only_requested_lesion_at_its_position():
    pixels = np.zeros((300, 600, 3), np.uint8)
    pixels[:, 152:452] = 90, 30, 10
    source = create_ophthalmic_photograph(encode_full_chroma_jpeg(pixels), create_test_study(), Eye.RIGHT)
    masks = {structure.label: np.zeros((300, 600), bool) for structure in (HARD_EXUDATE, HAEMORRHAGE)}
    masks[HARD_EXUDATE.label][40:60, 202:222] = True
    masks[HAEMORRHAGE.label][200:220, 400:420] = True
    seg_content = create_seg_files(source, masks, np.zeros((300, 600), np.uint8))[ArtifactName.SEGMENTATION]
    illustration = draw_illustration(encode_dataset(source), seg_content, [HARD_EXUDATE.label])
    assert illustration.outlined_structures == (HARD_EXUDATE,)
    drawn_pixels = np.asarray(Image.open(io.BytesIO(illustration.jpeg)))
    rows, columns = np.nonzero(drawn_pixels[..., 0] > 140)
    assert (rows.mean(), columns.mean()) == pytest.approx((50, 60), abs=3)
