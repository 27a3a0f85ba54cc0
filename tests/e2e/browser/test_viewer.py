import io
from dataclasses import asdict
from datetime import date

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect
from sqlalchemy import select

from daemon.demo.synthetic_studies import create_ophthalmic_photograph
from monai_bundle.structures import ARTERY
from storage.dicom.common import encode_dataset
from storage.domain.artifacts import ArtifactName
from storage.domain.dicom_entities import Eye
from storage.models.auth import AuditLogEntry
from storage.models.screening import File
from tests.support.browser import navigate_to_case
from tests.support.result_summaries import create_result_summary
from tests.support.review import FINDINGS_FLAG, create_seg_files, create_uniform_photograph, encode_full_chroma_jpeg

IMAGE_HEIGHT = 1403
IMAGE_WIDTH = 2101
PATCH_TOP = 431
PATCH_WIDTH = 36
BACKGROUND_RED = 40


@pytest.fixture
def patch_harness(review_harness):
    """Return a harness with one photograph, whose blue patch coincides with its masks and its uncertainty."""
    patch_mask = np.zeros((IMAGE_HEIGHT, IMAGE_WIDTH), bool)
    patch_mask[PATCH_TOP : PATCH_TOP + 27, 1377 : 1377 + PATCH_WIDTH] = True
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3  # A browser that received this tag would rotate the image by 180 degrees.
    pixels = np.where(patch_mask[..., None], np.uint8([0, 0, 255]), np.uint8([BACKGROUND_RED, 0, 0]))
    study = review_harness.create_study()
    source = create_ophthalmic_photograph(encode_full_chroma_jpeg(pixels, exif=exif), study, Eye.RIGHT)
    seg_files = create_seg_files(source, {"artery": patch_mask, "hard exudate": patch_mask}, patch_mask * np.uint8(255))
    summary = create_result_summary(fovea={"x": 900, "y": 800}, disc_diameter=200)
    review_harness.insert_case(study, [(source, seg_files)], [FINDINGS_FLAG], summary)
    return review_harness


def compute_bounds(mask):
    """Return [left, top, right, bottom] of a non-empty boolean mask."""
    left, top, width, height = cv2.boundingRect(mask.astype(np.uint8))
    assert width and height
    return np.array([left, top, left + width, top + height])


def capture_pane(page, keystrokes=""):
    """Type `keystrokes`, and return an RGB screenshot of the pane without its captions and border."""
    page.keyboard.type(keystrokes)
    expect(page.locator(".pane")).to_have_attribute("aria-busy", "false")
    page.locator(".pane .model").evaluate("caption => { caption.style.visibility = 'hidden'; }")
    screenshot = np.array(Image.open(io.BytesIO(page.locator(".pane").screenshot())).convert("RGB"))
    screenshot[: len(screenshot) // 16] = screenshot[-3:] = screenshot[:, :3] = screenshot[:, -3:] = 0
    return screenshot


def assert_pane_colour(page, expected_colour):
    screenshot = capture_pane(page)
    centre_pixel = screenshot[screenshot.shape[0] // 2, screenshot.shape[1] // 2]
    assert centre_pixel.tolist() == pytest.approx(expected_colour, abs=3)


def add_case_with_colour(harness, colour):
    study = harness.create_study()
    return harness.insert_case(study, [(create_uniform_photograph(study, Eye.RIGHT, colour), {})], [FINDINGS_FLAG])


def test_viewer_with_prior_study_shows_it_labelled_in_matching_eye_column(review_harness, open_page):
    review_harness.add_case(None, eyes=[Eye.LEFT], identifier="P1", study_date=date(2025, 2, 3))
    review_harness.add_case(None, identifier="P1", name="Someone^Else", study_date=date(2025, 6, 7))
    review_harness.add_case(identifier="P1")
    page = open_page(review_harness, "ann")
    navigate_to_case(page)

    page.keyboard.press("p")

    expect(page.locator("[data-eye=L] .pane.earlier[data-ready]")).to_contain_text("Earlier: 3 Feb 2025")
    selectors = ("[data-eye=R] .pane", "[data-eye=L] .pane", "#visits button")
    assert [page.locator(selector).count() for selector in selectors] == [1, 2, 1]
    expect(page.locator("#visits").get_by_alt_text("Left eye")).to_have_js_property("naturalWidth", 64)


def test_viewer_with_prefetching_shows_current_photograph_of_each_case(review_harness, open_page):
    red, green, blue, grey = [50, 0, 0], [0, 50, 0], [0, 0, 50], [50, 50, 50]
    case_ids = [add_case_with_colour(review_harness, colour) for colour in (red, green, blue)]
    page = open_page(review_harness, "ann")
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    with page.expect_response("**/photographs/2/preview.jpg"):
        navigate_to_case(page)
    assert_pane_colour(page, red)
    audit_entries = review_harness.fetch_rows(select(AuditLogEntry.action, AuditLogEntry.case_id))
    assert ("was sent photographs", case_ids[1]) in audit_entries

    with page.expect_response("**/photographs/3/preview.jpg"):
        navigate_to_case(page, "j")
    assert_pane_colour(page, green)
    assert sum(url.endswith("/photographs/2/preview.jpg") for url in requested_urls) == 1

    replacement = encode_dataset(create_uniform_photograph(review_harness.create_study(), Eye.RIGHT, grey))
    archived_file = review_harness.archive.write_file(3, ArtifactName.SOURCE, replacement)
    review_harness.update_row(3, File, **asdict(archived_file))
    navigate_to_case(page, "j")
    assert_pane_colour(page, grey)


def test_brightness_keys_apply_only_to_active_eye(review_harness, open_page):
    review_harness.add_case()
    page = open_page(review_harness, "ann")
    navigate_to_case(page)
    page.keyboard.type("l]]]]r")
    expect(page.locator("[data-eye=L] canvas").first).to_have_css("filter", "brightness(2) contrast(1)")
    expect(page.locator("[data-eye=R] canvas").first).to_have_css("filter", "none")
    expect(page.locator("#brightness")).to_have_value("0")
    page.keyboard.type("l")
    expect(page.locator("#brightness")).to_have_value("1")


@pytest.mark.parametrize("pixel_ratio", [1, 2])
def test_overlay_at_every_zoom_aligns_with_photograph(patch_harness, open_page, pixel_ratio):
    page = open_page(patch_harness, "ann", device_scale_factor=pixel_ratio)
    navigate_to_case(page)
    page.keyboard.type("kv")
    patch_widths = []
    for pan_key in ("ArrowUp", "ArrowDown", "ArrowLeft", "ArrowRight", "ArrowRight"):
        patch_bounds = compute_bounds(capture_pane(page, "h")[..., 2] > 128)
        overlay_bounds = compute_bounds(capture_pane(page, "h")[..., 0] > (BACKGROUND_RED + ARTERY.colour[0]) / 2)
        assert np.abs(overlay_bounds - patch_bounds).max() <= 1
        patch_widths.append((patch_bounds[2] - patch_bounds[0]) / pixel_ratio)
        pane_box = page.locator(".pane").bounding_box()
        page.mouse.move(
            pane_box["x"] + overlay_bounds[::2].mean() / pixel_ratio,
            pane_box["y"] + overlay_bounds[1::2].mean() / pixel_ratio,
        )
        previous_zoom_text = page.locator(".pane output").text_content()
        page.mouse.wheel(0, -280 * pixel_ratio)
        expect(page.locator(".pane output")).not_to_have_text(previous_zoom_text)
        page.keyboard.press(pan_key)
    assert patch_widths == sorted(set(patch_widths))
    assert patch_widths[0] < PATCH_WIDTH / 3 and patch_widths[-1] > 3 * PATCH_WIDTH
    expect(page.locator(".pane")).to_have_attribute("data-drawn", str(IMAGE_WIDTH))


def test_viewer_shortcuts_change_rendered_pixels(patch_harness, open_page):
    page = open_page(patch_harness, "ann")
    navigate_to_case(page)
    baseline = capture_pane(page, "k")
    patch_bounds = compute_bounds(baseline[..., 2] > 128)
    scale = baseline.shape[1] / IMAGE_WIDTH

    assert np.abs(compute_bounds(capture_pane(page, "u")[..., 1] > 100) - patch_bounds).max() <= 2
    expect(page.locator("[data-eye=R] .legend")).to_be_visible()
    left, _, right, bottom = compute_bounds(capture_pane(page, "uo")[..., 1] > 100)
    expected_ring_bounds = (500 * scale, 1300 * scale, patch_bounds[1] + (1200 - PATCH_TOP) * scale)
    assert (left, right, bottom) == pytest.approx(expected_ring_bounds, abs=2)
    assert np.array_equal(capture_pane(page, "vkh"), baseline)
    assert capture_pane(page, "]]]]")[..., 0].mean() == pytest.approx(2 * baseline[..., 0].mean(), rel=0.05)
    assert capture_pane(page, "zb").mean() < 1 < baseline.mean()

    page.keyboard.type("bn")
    expect(page.locator("[data-eye=R] .stop")).to_have_text("Hard exudate · 1 of 3")
    left, top, right, bottom = compute_bounds(capture_pane(page)[..., 2] > 128)
    assert ((top + bottom) / 2, (left + right) / 2) == pytest.approx(np.divide(baseline.shape[:2], 2), abs=2)
    for expected_caption in ("Fovea · 2 of 3", "Doubtful region · 3 of 3"):
        page.keyboard.type("n")
        expect(page.locator("[data-eye=R] .stop")).to_have_text(expected_caption)
