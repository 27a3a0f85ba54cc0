"""The base class and field types shared by all settings sections."""

import difflib
from datetime import date, time, timedelta
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

SETTINGS_DIRECTORY_CONTEXT_KEY = "settings_directory"
MAX_AE_TITLE_LENGTH = 16


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def get_settings_directory(info: ValidationInfo) -> Path:
    """Return the directory of the settings file, against which relative paths are resolved."""
    return Path((info.context or {}).get(SETTINGS_DIRECTORY_CONTEXT_KEY, "."))


def _resolve_path(path: Path, info: ValidationInfo) -> Path:
    return get_settings_directory(info) / path.expanduser()


def _validate_ae_title(title: str) -> str:
    if not (0 < len(title) <= MAX_AE_TITLE_LENGTH and title.isascii() and title.isprintable() and "\\" not in title):
        raise ValueError(f"an AE title is 1 to {MAX_AE_TITLE_LENGTH} ASCII characters, with no backslash")
    return title


SettingsPath = Annotated[Path, AfterValidator(_resolve_path)]
AeTitle = Annotated[str, AfterValidator(_validate_ae_title)]
Port = Annotated[int, Field(ge=1, le=65535)]
Fraction = Annotated[float, Field(ge=0, le=1)]


class SettingsSection(BaseModel):
    """A table of the settings file.

    A field's key is its alias, if it has one; the attribute name is then not accepted as input. Attribute docstrings
    are the text of the generated settings reference.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True, allow_inf_nan=False)

    @classmethod
    def get_keys(cls) -> list[str]:
        """Return the keys as they are written in the settings file."""
        return [field.alias or name for name, field in cls.model_fields.items()]

    @field_validator("*", mode="wrap")
    @classmethod
    def _reject_coercion(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        """Reject the conversions of pydantic that change a value's meaning: true to 1, and 7.30 to 00:00:07."""
        result = validate(value)
        if isinstance(value, bool) and not isinstance(result, bool):
            raise ValueError(f"it must be a number, not {str(value).lower()}")
        if isinstance(value, int | float) and isinstance(result, time | date | timedelta):
            raise ValueError(f'it must be a time or date in quotes, such as "07:30", not the number {value}')
        if isinstance(result, time) and result.tzinfo:
            raise ValueError("a time of day must have no UTC offset. Set schedule.timezone")
        return result

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: object) -> object:
        valid_keys = cls.get_keys()
        for key in values if isinstance(values, dict) else ():
            if key not in valid_keys:
                suggestions = difflib.get_close_matches(key.lower(), valid_keys, n=1)
                advice = (
                    f'Did you mean "{suggestions[0]}"?' if suggestions else f"The keys are: {', '.join(valid_keys)}."
                )
                raise ValueError(f'there is no setting "{key}". {advice}')
        return values
