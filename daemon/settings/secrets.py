"""References to passwords and tokens, which are never written in the settings file."""

import os
from pathlib import Path

from pydantic import ConfigDict, RootModel, ValidationInfo, model_validator

from daemon.errors import SettingsError
from daemon.settings.base import get_settings_directory

CREDENTIAL_PREFIX = "credential:"


class SecretFile(RootModel[str]):
    """A path relative to the settings file, or `credential:NAME` for a systemd credential.

    The file is read on each use, so a command that needs no secret needs no access to any.
    """

    model_config = ConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _resolve_path(cls, value: object, info: ValidationInfo) -> object:
        if isinstance(value, str | Path) and not str(value).startswith(CREDENTIAL_PREFIX):
            return str(get_settings_directory(info) / value)
        return value

    def read_secret(self) -> str:
        """Return the file's content without its line terminator.

        Raises:
            SettingsError: The file is missing, unreadable or empty.
        """
        path = self._get_path()
        try:
            secret = path.read_text(encoding="utf-8-sig").strip("\r\n")
        except FileNotFoundError:
            # The name and the cause are omitted: the name may be a password that was written instead of a path.
            raise SettingsError(f"A secret file named in the settings is not in {path.parent}. Create it.") from None
        except OSError as error:
            raise SettingsError(f"The secret file {path} cannot be read: {error.strerror}.") from error
        except UnicodeDecodeError:  # The cause holds the secret's bytes.
            raise SettingsError(f"The secret file {path} is not UTF-8 text. Save it as UTF-8.") from None
        if not secret:
            raise SettingsError(f"The secret file {path} is empty. Write the secret to it.")
        return secret

    def _get_path(self) -> Path:
        if not self.root.startswith(CREDENTIAL_PREFIX):
            return Path(self.root)
        name = self.root.removeprefix(CREDENTIAL_PREFIX)
        if "CREDENTIALS_DIRECTORY" not in os.environ:
            raise SettingsError(f'There is no credential "{name}". Run under systemd with LoadCredential={name}.')
        return Path(os.environ["CREDENTIALS_DIRECTORY"], name)
