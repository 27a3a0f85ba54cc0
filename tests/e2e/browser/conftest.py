from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

from daemon.review.server import run_http_server
from tests.support.browser import BROWSER_TIMEOUT_MS, CHROMIUM_PATH, open_logged_in_page

expect.set_options(timeout=BROWSER_TIMEOUT_MS)


# Playwright's synchronous API occupies the thread's event loop, so it must stop before other modules' tests run.
@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM_PATH:
        pytest.skip("Chromium is not installed (Debian: chromium)")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM_PATH)


@pytest.fixture
def open_page(browser, create_review_harness):
    """Yield a function that serves a harness and opens a logged-in page on it.

    The test fails on a script error or a Content Security Policy violation. The dependency on `create_review_harness`
    makes the server stop before the database closes.
    """
    page_errors = []
    served_harnesses = set()

    def record_csp_violation(console_message):
        if "Content Security Policy" in console_message.text:
            page_errors.append(console_message.text)

    with ExitStack() as stack:

        def open_harness_page(harness, username, **context_options):
            if harness not in served_harnesses:
                stack.enter_context(run_http_server(harness.app, harness.settings.review))
                served_harnesses.add(harness)
            page = open_logged_in_page(browser, harness.settings.review.url, username, **context_options)
            page.on("pageerror", lambda error: page_errors.append(error))
            page.on("console", record_csp_violation)
            stack.callback(page.context.close)
            return page

        yield open_harness_page
    assert page_errors == []
