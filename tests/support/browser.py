"""Playwright helpers for Debian's Chromium."""

import shutil

from tests.support.review import PASSWORD

CHROMIUM_PATH = shutil.which("chromium")
BROWSER_TIMEOUT_MS = 90_000


def open_logged_in_page(browser, base_url, username, password=PASSWORD, viewport_size=(1366, 768), **context_options):
    """Open a page in a new browser context, and log in with the keyboard."""
    width, height = viewport_size
    context = browser.new_context(base_url=base_url, viewport={"width": width, "height": height}, **context_options)
    page = context.new_page()
    page.set_default_timeout(BROWSER_TIMEOUT_MS)
    page.goto("/")
    page.wait_for_selector("[name=name]:focus")
    with page.expect_navigation():
        page.keyboard.type(username)
        page.keyboard.press("Tab")
        page.keyboard.type(f"{password}\n")
    return page


def wait_until_case_rendered(page):
    """Wait until the case has rendered and its claim renewal, which would race with `advance_clock`, has returned."""
    page.wait_for_selector("#case[data-ready][data-claim-renewed]")


def press_and_wait_for_navigation(page, key="Enter"):
    with page.expect_navigation():
        page.keyboard.press(key)


def navigate_to_case(page, key="n"):
    """Press `key`, and wait until the case that it opens has rendered."""
    press_and_wait_for_navigation(page, key)
    wait_until_case_rendered(page)
