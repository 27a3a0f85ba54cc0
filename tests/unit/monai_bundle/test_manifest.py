import pytest

from monai_bundle.manifest import Bundle


@pytest.mark.parametrize("branch_name", ["lesions", "vessels"])
def test_branch_config_after_round_trip_is_byte_identical(branch_name):
    """The bundle version is a digest of these bytes. These two shipped files contain every key."""
    bundle = Bundle()
    expected = bundle.get_model_path(branch_name, "json").read_text()
    assert bundle.branches[branch_name].model_dump_json() + "\n" == expected
