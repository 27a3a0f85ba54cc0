import pytest

from daemon.errors import SettingsError
from daemon.settings import read_settings

VALID_TOML = """[archive]
path = "archive"

[[pacs]]
name = "main"
host = "127.0.0.1"
port = 4242
ae_title = "ORTHANC"
"""


def write_and_read_settings(directory, text, encoding="utf-8"):
    (directory / "fundusd.toml").write_bytes(text.encode(encoding))
    return read_settings(directory / "fundusd.toml")


def test_read_settings_bom_and_crlf_loads_with_paths_relative_to_file(tmp_path):
    settings = write_and_read_settings(tmp_path, VALID_TOML.replace("\n", "\r\n"), "utf-8-sig")
    assert (settings.archive.path, settings.pacs[0].port, settings.ae_title) == (tmp_path / "archive", 4242, "FUNDUSD")


def test_read_settings_aliased_keys_set_their_attributes(tmp_path):
    text = VALID_TOML.replace('"archive"\n', '"archive"\nkeep_sources_days = 30\n') + (
        'most_answers = 50\ncalls_as = "MOVER"\ntimeout = 5\nassociations = 1\nsend_to = "main"\n'
        "[listener]\nassociations = 3\n"
        '[filter]\nnot_descriptions = ["research*"]\n'
        '[triage]\ncalibrated_for = "abc"\n'
        "[monitoring]\nonly_when_wrong = true\n"
    )

    settings = write_and_read_settings(tmp_path, text)

    [pacs] = settings.pacs
    assert (pacs.max_matches, pacs.calling_ae_title, pacs.timeout_seconds) == (50, "MOVER", 5)
    assert (pacs.max_associations, pacs.destination_name) == (1, "main")
    assert settings.archive.source_retention_days == 30
    assert settings.listener.max_associations == 3
    assert settings.filter.excluded_descriptions == ("research*",)
    assert settings.triage.calibrated_bundle_version == "abc"
    assert settings.monitoring.notify_on_warnings_only


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (
            VALID_TOML.replace("ae_title", "aetitle"),
            r'pacs\[1\]: there is no setting "aetitle". Did you mean "ae_title"',
        ),
        (VALID_TOML.replace("4242", "70000"), r"pacs\[1\].port"),
        (VALID_TOML.replace("ORTHANC", "A TITLE THAT IS TOO LONG"), "1 to 16"),
        (VALID_TOML.replace('"archive"', "archive"), "not valid TOML.*line 2"),
        (VALID_TOML + "[triage]\nuncertainty = 40\n", "triage.uncertainty"),
        (VALID_TOML + "[schedule]\nstop_at = 7.30\n", 'schedule.stop_at.*"07:30"'),
        (VALID_TOML + "[schedule]\nstop_at = 7\n", 'schedule.stop_at.*"07:30"'),
        (VALID_TOML + '[schedule]\nstop_at = "07:30+02:00"\n', "schedule.stop_at.*offset"),
        (VALID_TOML + "[triage]\nreferral_score = true\n", "triage.referral_score.*number"),
        (VALID_TOML + "retries = false\n", r"pacs\[1\].retries.*number"),
        (VALID_TOML + "timeout = inf\n", r"pacs\[1\].timeout"),
        (VALID_TOML + "most_answers = 1\n", r"pacs\[1\].most_answers"),
        (VALID_TOML + "timeout_seconds = 5\n", 'no setting "timeout_seconds". Did you mean "timeout"'),
    ],
)
def test_read_settings_invalid_value_raises_one_line_with_key(tmp_path, text, expected_message):
    with pytest.raises(SettingsError, match=expected_message) as exception_info:
        write_and_read_settings(tmp_path, text)
    assert "\n" not in str(exception_info.value)
