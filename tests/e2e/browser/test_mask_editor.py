import json
from pathlib import Path

import cv2
import pytest
from playwright.sync_api import expect

from daemon.settings.pacs import PacsSettings
from storage.models.screening import MaskCorrection
from tests.support.browser import navigate_to_case, press_and_wait_for_navigation, wait_until_case_rendered
from tests.support.dicom import read_segments
from tests.support.mask_corrections import (
    DISC_CENTRE,
    DOT_CENTRE,
    ENLARGE_CUP,
    RING_CENTRE,
    create_photograph,
    encode_edits,
    run_batch,
)
from tests.support.memory_pacs import MEMORY_PACS_SECTION
from tests.support.review import RETAKE_VERDICT

REJECTION_SCRIPT_PATH = Path(__file__).parents[3] / "deploy/orthanc-rejection-notes.lua"


def locate_source_pixel(page, x, y):
    """Return the page coordinates of a source pixel, from the transform with which the photograph is drawn."""
    expect(page.locator(".pane")).to_have_attribute("aria-busy", "false")
    script = """(canvas, [x, y]) => {
        const point = canvas.getContext("2d").getTransform().transformPoint({ x, y });
        const { left, top, width } = canvas.getBoundingClientRect();
        return [left + (point.x * width) / canvas.width, top + (point.y * width) / canvas.width];
    }"""
    return page.locator(".pane canvas").first.evaluate(script, [x, y])


def drag_through(page, *source_pixels):
    start, *other_positions = [locate_source_pixel(page, *pixel) for pixel in source_pixels]
    page.mouse.move(*start)
    page.mouse.down()
    for position in other_positions:
        page.mouse.move(*position)
    page.mouse.up()


def wait_until_resized(page):
    page.evaluate("new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)))")


def test_mask_editor_with_mouse_after_zoom_and_pan_replaces_seg_in_orthanc(
    create_review_harness, open_page, start_orthanc
):
    orthanc = start_orthanc(LuaScripts=[str(REJECTION_SCRIPT_PATH)])
    orthanc.upload_instances([create_photograph()])
    harness = create_review_harness(pacs_address=(orthanc.port, "ORTHANC"))
    assert run_batch(harness) == []
    page = open_page(harness, "ann", device_scale_factor=2)
    navigate_to_case(page)
    status = page.locator(".pane .edits")

    page.get_by_role("button", name="Correct").click()
    page.keyboard.press("+")
    wait_until_resized(page)
    drag_through(page, DOT_CENTRE, (DOT_CENTRE[0] + 8, DOT_CENTRE[1] - 15))  # A drag pans, and rejects nothing.
    for centre in (DOT_CENTRE, RING_CENTRE, DOT_CENTRE):
        page.mouse.click(*locate_source_pixel(page, *centre))
    expect(status).to_have_text("Unsaved: 1 rejected")
    expect(page.locator("td.outdated")).to_have_attribute("data-segment", "haemorrhage")
    page.get_by_role("button", name="Add soft exudate").click()
    drag_through(page, (120, 110), (140, 110), (140, 125), (120, 125))
    page.get_by_role("button", name="Add microaneurysm").click()
    page.mouse.click(*locate_source_pixel(page, 90, 120))
    page.get_by_role("button", name="Cup").click()
    drag_through(page, (DISC_CENTRE[0], 42), (DISC_CENTRE[0], 20))  # Beyond the top of the disc, at 30.
    expect(status).to_have_text("Unsaved: 1 rejected, 2 added, cup / disc 0.71")
    page.keyboard.type("2lxf")
    press_and_wait_for_navigation(page)
    assert run_batch(harness) == []

    [segmentation] = (item for item in orthanc.list_instances() if item.SeriesNumber in (9001, 9007))
    bounds = {label: cv2.boundingRect(mask) for label, mask in read_segments(segmentation).items()}
    assert bounds["haemorrhage"] == (156, 146, 9, 9)
    assert bounds["soft exudate"] == (120, 110, 21, 16)
    assert bounds["microaneurysm"] == pytest.approx((89, 119, 4, 4), abs=1)
    assert bounds["optic cup"][1::2] == (30, 29)
    page.get_by_role("link", name="Open it again").click()
    expect(status).to_have_text("Corrected by Reviewer ANN")
    expect(page.locator("td[data-segment='optic cup']")).to_have_text("0.71*")


def test_mask_editor_with_keyboard_undoes_keeps_draft_and_discards_stale_draft(
    create_review_harness, open_page, memory_pacs
):
    memory_pacs.add_instances([create_photograph()])
    harness = create_review_harness(pacs=(PacsSettings(**MEMORY_PACS_SECTION),))
    assert run_batch(harness) == []
    page = open_page(harness, "ann")
    navigate_to_case(page)
    status = page.locator(".pane .edits")

    page.keyboard.type("55 66")
    page.keyboard.press("ArrowLeft")
    page.keyboard.type(" 77")
    for key in ("ArrowUp", "ArrowUp", "Control+z", "Control+z", "Control+y", "Escape"):
        page.keyboard.press(key)
    expect(page.locator("#editor")).to_be_hidden()
    page.reload()
    wait_until_case_rendered(page)

    expect(status).to_have_text("Unsaved: 1 rejected, 1 added, cup / disc 0.44")
    [edits] = json.loads(page.locator("[name=mask_edits]").input_value())
    assert [edits[key][0]["label"] for key in ("rejected_lesions", "added_lesions")] == ["hard exudate", "soft exudate"]

    harness.advance_clock(minutes=11)
    harness.create_client("ben").submit_verdict(1, RETAKE_VERDICT, mask_edits=encode_edits(harness, ENLARGE_CUP))
    page.reload()
    expect(page.locator("#verdict .fault")).to_contain_text("your unsaved corrections were discarded")
    expect(status).to_have_text("Corrected by Reviewer BEN")
    assert harness.fetch_column(MaskCorrection.reviewer_name) == ["ben"]
