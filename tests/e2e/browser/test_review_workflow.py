import re
from datetime import date

import pytest
from playwright.sync_api import expect
from sqlalchemy import select

from storage.domain.dicom_entities import Eye
from storage.domain.triage import Reason
from storage.models.review import GradedEye, Review, Verdict
from storage.models.screening import Photograph
from tests.support.browser import navigate_to_case, press_and_wait_for_navigation, wait_until_case_rendered
from tests.support.review import PASSWORD, REFER_VERDICT


def fetch_verdicts(harness):
    statement = select(Verdict.case_id, Verdict.reviewer_name, Verdict.reading, Verdict.outcome, Verdict.note)
    return harness.fetch_rows(statement.order_by(Verdict.id))


def test_case_page_with_keyboard_only_saves_consecutive_verdicts(review_harness, open_page):
    second_case_id = review_harness.add_case(Reason.UNGRADABLE, name="Second^Patient")
    first_case_id = review_harness.add_case(eyes=(Eye.LEFT, Eye.RIGHT), name="First^Patient")
    page = open_page(review_harness, "ann")
    navigate_to_case(page)

    expect(page.locator("header h1")).to_have_text("First, Patient")
    right_box, left_box = (page.get_by_role("region", name=f"{side} eye").bounding_box() for side in ("Right", "Left"))
    assert right_box["x"] + right_box["width"] <= left_box["x"]
    page.keyboard.type("3myl\n")
    expect(page.locator("#verdict .fault")).to_have_text("Grade the left eye.")
    page.keyboard.type("1gsfcSee in 2 weeks, r4!")
    navigate_to_case(page, "Control+Enter")
    expect(page.locator("header h1")).to_have_text("Second, Patient")
    assert page.locator("[form=verdict]:checked").count() == 0
    page.keyboard.type("0lxt")
    press_and_wait_for_navigation(page)

    expect(page.get_by_text("No case is waiting.")).to_be_visible()
    assert fetch_verdicts(review_harness) == [
        (first_case_id, "ann", "first", "refer", "See in 2 weeks, r4!"),
        (second_case_id, "ann", "first", "retake", ""),
    ]
    statement = select(
        GradedEye.eye, GradedEye.grade, GradedEye.oedema, GradedEye.glaucoma_suspect, GradedEye.segmentation_acceptable
    )
    assert review_harness.fetch_rows(statement.order_by(GradedEye.id)) == [
        ("R", "severe", True, False, False),
        ("L", "mild", False, True, True),
        ("R", "none", False, False, None),
        ("L", "ungradable", False, False, None),
    ]


@pytest.mark.parametrize("reason_filter", ["", "findings"])
def test_queue_after_skipping_a_case_lists_the_skipped_case(review_harness, open_page, reason_filter):
    first_case_id = review_harness.add_case(name="First^Patient")
    review_harness.add_case(name="Second^Patient")
    page = open_page(review_harness, "ann")
    page.goto(f"/queue?reason={reason_filter}")
    navigate_to_case(page)
    navigate_to_case(page, "j")
    expect(page.locator("header h1")).to_have_text("Second, Patient")

    press_and_wait_for_navigation(page, "q")

    assert page.locator(".cases td a").all_text_contents() == ["First, Patient", "Second, Patient"]
    expect(page.locator("h1.grow")).to_have_text("2 cases waiting")
    assert not any(review_harness.fetch_column(Review.claimed_by))
    expect(page.get_by_label("Reason")).to_have_value(reason_filter)
    navigate_to_case(page)
    expect(page.locator("#case")).to_have_attribute("data-case", f"/cases/{first_case_id}")


def test_case_page_with_two_reviewers_does_not_overwrite_verdict(review_harness, open_page):
    case_id = review_harness.add_case()
    ann_page = open_page(review_harness, "ann")
    ben_page = open_page(review_harness, "ben")
    navigate_to_case(ann_page)
    ann_page.keyboard.type("2l2fcAnn's note")
    ben_page.goto(f"/cases/{case_id}")
    wait_until_case_rendered(ben_page)
    expect(ben_page.locator("#barred")).to_contain_text("Reviewer ANN has this case open")
    ben_page.keyboard.type("0l0a\n")
    expect(ben_page.locator("#verdict .fault")).to_contain_text("Reviewer ANN has this case open")

    review_harness.advance_clock(minutes=11)
    press_and_wait_for_navigation(ben_page)
    ann_page.keyboard.press("Control+Enter")
    expect(ann_page.locator("#verdict .fault")).to_contain_text("changed since you opened it")
    assert len(fetch_verdicts(review_harness)) == 1

    ann_page.reload()
    wait_until_case_rendered(ann_page)
    expect(ann_page.locator("#history")).to_contain_text("Reviewer BEN")
    ann_page.keyboard.press("Enter")
    expect(ann_page.locator("#replace")).to_contain_text("Replace the verdict of Reviewer BEN?")
    ann_page.keyboard.press("Enter")
    expect(ann_page.locator("#replace")).to_be_hidden()
    assert len(fetch_verdicts(review_harness)) == 1
    with ann_page.expect_navigation():
        ann_page.keyboard.press("Enter")
        ann_page.get_by_role("button", name="Replace it with mine").click()
    assert fetch_verdicts(review_harness) == [
        (case_id, "ben", "first", "routine_recall", ""),
        (case_id, "ann", "amendment", "refer", "Ann's note"),
    ]


def test_case_page_for_arbitration_shows_both_readings(create_review_harness, open_page):
    harness = create_review_harness("second_reading = true")
    case_id = harness.add_case()
    for username, keystrokes, expected_reading_count in (("ann", "0l0a", 0), ("ben", "2l0f", 0), ("cat", "1l0e", 2)):
        page = open_page(harness, username)
        navigate_to_case(page)
        assert page.locator("#history li").count() == expected_reading_count
        page.keyboard.type(keystrokes)
        press_and_wait_for_navigation(page)

    assert [row[1:4] for row in fetch_verdicts(harness)] == [
        ("ann", "first", "routine_recall"),
        ("ben", "second", "refer"),
        ("cat", "arbitration", "early_recall"),
    ]
    page.goto(f"/cases/{case_id}/summary")
    expect(page.locator(".outcome")).to_have_text("Outcome: Early recall")


def test_case_page_after_session_expiry_hides_patient_and_keeps_draft(review_harness, open_page):
    case_id = review_harness.add_case()
    page = open_page(review_harness, "ann")
    navigate_to_case(page)
    page.keyboard.type("2l0fcDraft note")
    # A poll for prior studies after the expiry would open the login dialog before the verdict is submitted.
    expect(page.locator("#visits-state")).not_to_contain_text("Asking")
    review_harness.advance_clock(minutes=16)

    page.keyboard.press("Control+Enter")
    expect(page.locator("#unlock")).to_be_visible()
    expect(page.locator("header h1")).to_be_hidden()
    page.keyboard.type("wrong4\n")
    expect(page.locator("#unlock .fault")).to_contain_text("wrong")
    page.keyboard.type(PASSWORD)
    press_and_wait_for_navigation(page)

    assert fetch_verdicts(review_harness) == [(case_id, "ann", "first", "refer", "Draft note")]


def test_queue_page_after_idle_timeout_hides_patients(review_harness, open_page):
    review_harness.add_case()
    page = open_page(review_harness, "ann")
    page.clock.install()
    page.reload()
    expect(page.get_by_text("Test, Patient")).to_be_visible()
    page.clock.fast_forward("16:00")
    expect(page.get_by_text("Test, Patient")).to_be_hidden()


def test_summary_page_with_longest_note_prints_on_one_page(review_harness, open_page):
    case_id = review_harness.add_case()
    details = {"left_other_diseases": ["cataract", "macular_hole"], "left_visual_acuity": "6/9", "sides": "1L 2R"}
    review_harness.create_client("ben").submit_verdict(case_id, REFER_VERDICT | details, note="Many words.\n" * 125)
    page = open_page(review_harness, "ann")
    page.goto(f"/cases/{case_id}/summary")
    for paper_format in ("A4", "Letter"):
        assert len(re.findall(rb"/Type /Page\b", page.pdf(format=paper_format))) == 1


def test_next_case_inherits_only_anatomy_layers_and_rings(review_harness, open_page):
    first_case_id = review_harness.add_case()
    second_case_id = review_harness.add_case()
    page = open_page(review_harness, "ann")
    navigate_to_case(page)
    page.keyboard.type("vdokhwb]3ml3gfcFirst note")
    navigate_to_case(page, "Control+Enter")

    checked = page.locator("#case :checked").evaluate_all("inputs => inputs.map(input => input.id || input.value)")
    assert checked == ["rings", "artery", "vein", "hard exudate", "soft exudate", "haemorrhage", "microaneurysm"]
    assert (page.locator("#brightness").input_value(), page.locator("textarea").input_value()) == ("0", "")
    assert page.url.endswith(f"/cases/{second_case_id}")
    expect(page.locator(".eye.active")).to_have_attribute("data-eye", "R")

    page.go_back()
    expect(page.locator("#case")).to_have_attribute("data-case", f"/cases/{first_case_id}")
    expect(page.locator("#history")).to_contain_text("First note")


def test_grade_after_zoom_applies_to_zoomed_eye_and_case_can_be_reopened(review_harness, open_page):
    review_harness.add_case()
    page = open_page(review_harness, "ann")
    navigate_to_case(page)
    page.locator("[data-eye=L] .pane").hover()
    page.mouse.wheel(0, -100)
    expect(page.locator(".eye.active")).to_have_attribute("data-eye", "L")
    page.keyboard.type("4r0f")
    press_and_wait_for_navigation(page)

    page.get_by_role("link", name="Open it again").click()
    expect(page.locator("#history")).to_contain_text("L Proliferative")


def test_english_form_with_keyboard_only_saves_every_field_and_amends_from_them(create_review_harness, open_page):
    harness = create_review_harness('grading_scale = "english"')
    case_id = harness.add_case()
    page = open_page(harness, "ann")
    navigate_to_case(page)

    page.keyboard.type("/")
    expect(page.locator("[data-eye=L] .pane.moved")).to_contain_text("Moved from Right")
    page.keyboard.type("l/4mg#%")
    page.keyboard.press("Tab")
    page.keyboard.type(" \n@6/12")
    page.keyboard.press("Escape")
    page.keyboard.type("l0e>3")
    press_and_wait_for_navigation(page)
    page.get_by_role("link", name="Open it again").click()
    wait_until_case_rendered(page)
    page.keyboard.type("fcChanged.")
    press_and_wait_for_navigation(page, "Control+Enter")

    first, amendment = page.request.get(f"/api/cases/{case_id}").json()["history"]
    assert [(verdict["outcome"], verdict["recall_months"]) for verdict in (first, amendment)] == [
        ("early_recall", 3),
        ("refer", None),
    ]
    assert (amendment["eyes"], amendment["coverage"]) == (first["eyes"], first["coverage"])
    assert [photograph["eye"] for photograph in first["coverage"]["photographs"]] == ["L", "R"]
    assert first["eyes"][0] == {
        "eye": "R",
        "grade": "proliferative",
        "english_grade": "R3S",
        "oedema": True,
        "glaucoma_suspect": True,
        "laser_scars": True,
        "other_diseases": ["cataract"],
        "visual_acuity": "6/12",
        "segmentation_acceptable": None,
    }


def test_case_page_in_small_window_explains_unknown_side_and_scrolls_by_keyboard(review_harness, open_page):
    for year in (2022, 2023, 2024):
        prior_id = review_harness.add_case(None, identifier="P1", name="Test^Patient^A", study_date=date(year, 1, 1))
    review_harness.create_client("ben").submit_verdict(prior_id, REFER_VERDICT)
    review_harness.add_case(eyes=(Eye.RIGHT, Eye.LEFT, Eye.LEFT), identifier="P1")
    review_harness.update_row(9, Photograph, eye=None)
    review_harness.add_case(None, identifier="P1")
    page = open_page(review_harness, "ann", viewport_size=(1366, 660))
    navigate_to_case(page)

    page.keyboard.type("i2")
    expect(page.locator("#verdict .fault")).to_contain_text("This photograph has no side")
    expect(page.locator("#save")).to_be_in_viewport(ratio=1)
    expect(page.locator(".visit").last).not_to_be_in_viewport()
    for _ in range(3):
        page.keyboard.press("PageDown")
    expect(page.locator(".visit").last).to_be_in_viewport()

    expect(page.locator(".visit b").first).to_have_text("Same day: 4 Mar 2026")
    expect(page.locator(".visit").nth(1)).to_contain_text("R: Severe non-proliferative")
    expect(page.locator(".visit a").nth(1)).to_have_attribute("href", f"/cases/{prior_id}")
    page.keyboard.type("rwpp")
    expect(page.locator(".pane:visible .title")).to_have_text(["", "Earlier: 1 Jan 2024"])


def test_blinded_case_page_saves_healthy_case_with_five_keys_and_reveals_model(create_review_harness, open_page):
    harness = create_review_harness("hide_model_until_saved = true")
    harness.add_case()
    page = open_page(harness, "ann")
    navigate_to_case(page)
    expect(page.locator("#case")).not_to_contain_text("referable 10%")

    page.keyboard.type("0l0a")
    press_and_wait_for_navigation(page)

    expect(page.locator("#saved")).to_contain_text("routine recall. Model: R referable 10%; L referable 10%.")


def test_replace_dialog_reopened_within_one_frame_saves_verdict(review_harness, open_page):
    case_id = review_harness.add_case()
    review_harness.create_client("ben").submit_verdict(case_id, REFER_VERDICT)
    page = open_page(review_harness, "ann")
    page.goto(f"/cases/{case_id}")
    wait_until_case_rendered(page)
    page.keyboard.type("cAmended.")
    page.keyboard.press("Escape")
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Keep it")).to_be_focused()

    # One task, so that the key precedes the dialog's `close` event and the browser's focus fixup.
    page.evaluate("""() => {
        document.activeElement.click();
        document.activeElement.dispatchEvent(new KeyboardEvent("keydown", { key: "Enter", bubbles: true }));
    }""")

    assert page.locator("#replace").is_visible()
    with page.expect_navigation():
        page.get_by_role("button", name="Replace it with mine").click()
    assert [verdict.reviewer_name for verdict in fetch_verdicts(review_harness)] == ["ben", "ann"]


@pytest.mark.parametrize("keystrokes", ["q", "0l0a\n"])
def test_leaving_case_during_claim_renewal_leaves_no_claim(review_harness, open_page, keystrokes):
    case_id = review_harness.add_case()
    page = open_page(review_harness, "ann")
    held_routes = []
    page.route("**/claim", lambda route: held_routes.append(route))
    with page.expect_request("**/claim"):
        page.goto(f"/cases/{case_id}")
    page.evaluate("""() => {
        const originalFetch = fetch;
        window.postCount = 0;
        window.fetch = (url, options) => ((postCount += options?.method === "POST"), originalFetch(url, options));
    }""")

    page.keyboard.type(keystrokes)

    assert page.evaluate("postCount") == 0
    with page.expect_navigation():
        held_routes[0].continue_()
    assert not any(review_harness.fetch_column(Review.claimed_by))
