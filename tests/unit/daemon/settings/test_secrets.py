import pytest

from daemon.errors import SettingsError
from daemon.settings.base import SETTINGS_DIRECTORY_CONTEXT_KEY
from daemon.settings.secrets import SecretFile


def create_secret_file(reference, settings_directory):
    return SecretFile.model_validate(reference, context={SETTINGS_DIRECTORY_CONTEXT_KEY: settings_directory})


def test_read_secret_relative_path_strips_only_bom_and_line_terminator(tmp_path):
    (tmp_path / "password").write_bytes(b"\xef\xbb\xbf open sesame \r\n")
    assert create_secret_file("password", tmp_path).read_secret() == " open sesame "


def test_read_secret_systemd_credential_reads_credentials_directory(tmp_path, monkeypatch):
    (tmp_path / "token").write_text("abc\n")
    token = create_secret_file("credential:token", tmp_path / "other")
    monkeypatch.delenv("CREDENTIALS_DIRECTORY", raising=False)
    with pytest.raises(SettingsError, match="LoadCredential=token"):
        token.read_secret()
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    assert token.read_secret() == "abc"


def test_read_secret_password_given_as_path_omits_it_from_error(tmp_path):
    with pytest.raises(SettingsError, match="is not in") as exception_info:
        create_secret_file("open-sesame", tmp_path).read_secret()
    assert "sesame" not in str(exception_info.value)


def test_read_secret_empty_file_raises(tmp_path):
    (tmp_path / "password").write_text("\n")
    with pytest.raises(SettingsError, match="is empty"):
        create_secret_file("password", tmp_path).read_secret()
