"""Splits and formats DICOM person names."""


def split_person_name(name: str) -> list[list[str]]:
    """Return the family, given and middle names, prefix and suffix of each non-empty group of a DICOM PN value."""
    groups = (group.split("^", 4) for group in name.split("=") if group.strip("^ "))
    return [[*map(str.strip, components), *[""] * (5 - len(components))] for components in groups]


def format_person_names(name: str) -> list[str]:
    """Format the alphabetic, ideographic and phonetic groups of a DICOM PN value, family name first."""
    return [
        ", ".join(filter(None, (family, " ".join(filter(None, (prefix, given, middle))), suffix)))
        for family, given, middle, prefix, suffix in split_person_name(name)
    ]
