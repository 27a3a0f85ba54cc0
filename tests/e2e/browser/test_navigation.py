from playwright.sync_api import expect

from daemon.batch.retrieval import SourceRetriever
from storage.dicom.common import encode_dataset
from storage.domain.dicom_entities import Eye
from storage.models.auth import LoginSession
from tests.support.browser import press_and_wait_for_navigation
from tests.support.review import PASSWORD, create_uniform_photograph


def test_back_button_after_search_result_shows_results_again(review_harness, open_page):
    review_harness.add_case(name="Müller^Anna^Maria^Dr^PhD")
    page = open_page(review_harness, "ann")
    page.fill("[name=term]", "muller")
    press_and_wait_for_navigation(page)
    assert "muller" not in page.url
    page.goto("/cases/abc")
    expect(page.get_by_role("alert")).to_have_text("There is no such page.")

    page.go_back()

    expect(page.locator(".cases td a")).to_have_text("Müller, Dr Anna Maria, PhD")


def test_logout_from_tab_of_earlier_login_ends_current_session(review_harness, open_page):
    old_tab = open_page(review_harness, "ann")
    new_tab = old_tab.context.new_page()
    new_tab.goto("/login")
    new_tab.fill("main [name=name]", "ann")
    new_tab.fill("main [name=password]", PASSWORD)
    press_and_wait_for_navigation(new_tab)

    old_tab.get_by_role("button", name="Log out").click()

    old_tab.wait_for_url("**/login")
    assert review_harness.fetch_column(LoginSession.id) == []


def test_arrivals_page_after_push_shows_study_without_reload(review_harness, open_page):
    page = open_page(review_harness, "pho")
    expect(page.get_by_text("No study has arrived today.")).to_be_visible()
    photograph = create_uniform_photograph(review_harness.create_study(name="<b>Ng^Li"), Eye.LEFT)

    SourceRetriever(review_harness.site).store_pushed_instance(encode_dataset(photograph))

    expect(page.locator(".advice")).to_have_text("Photograph the right eye. Checking the left eye.")
    expect(page.locator(".study h2")).to_have_text("<b>Ng, Li")
    page.context.set_offline(True)
    expect(page.locator("#offline")).to_be_visible()
