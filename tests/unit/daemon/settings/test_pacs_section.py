import pytest

from daemon.errors import SettingsError
from daemon.settings import read_settings


@pytest.mark.parametrize(
    ("section_text", "expected_message"),
    [
        ("host = 'a'\nport = 104", "ae_title is missing"),
        ("url = 'pacs/web'", "url must look like"),
        ("url = 'https://me:pw@a/web'", "no password"),
        ("url = 'https://a/web'\nhost = 'a'", "either url"),
        ("url = 'http://a/web'\nca = 'ca.pem'", "https"),
        ("url = 'https://a/web'\nuser = 'me'", "both user and password"),
        ("url = 'https://a/web'\nsend_to = 'other'", 'has the name "other"'),
        ("host = 'a'\nport = 104\nae_title = 'A'\nca = 'ca.pem'", "tls = true"),
    ],
)
def test_read_settings_with_inconsistent_pacs_section_raises(tmp_path, section_text, expected_message):
    config_path = tmp_path / "site.toml"
    config_path.write_text(f"[archive]\npath = 'a'\n[[pacs]]\nname = 'main'\n{section_text}\n")

    with pytest.raises(SettingsError, match=expected_message):
        read_settings(config_path)
