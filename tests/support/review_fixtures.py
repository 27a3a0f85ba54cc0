"""Fixtures for tests of the review site."""

import pytest


@pytest.fixture
def create_review_harness(tmp_path, request):
    """Return a function that creates a ReviewHarness, whose database is closed at the end of the test."""
    from tests.support.review import ReviewHarness  # Imported lazily, because every test run loads this plugin.

    def create_harness(review_settings="", **options):
        harness = ReviewHarness(tmp_path / "site", review_settings, **options)
        request.addfinalizer(harness.database.close)
        return harness

    return create_harness


@pytest.fixture
def review_harness(create_review_harness):
    return create_review_harness()
