"""Resolves the image names in a sheet to files."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path, PureWindowsPath

from monai_bundle.sheets.values import parse_identifier

IMAGE_SUFFIX_PATTERN = re.compile(r"\.(?:jpe?g|png|tiff?|dcm|dicom)$")

type PathParts = tuple[str, ...]


class ImageIndex:
    """Matches a name to the end of a file's path. A directory in the name must match, since it may be the patient."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths_by_suffix: dict[PathParts, list[Path]] = defaultdict(list)
        parts_by_path = {path: _normalize_parts(os.path.abspath(path)) for path in paths}
        directory_levels = zip(*(parts[:-1] for parts in parts_by_path.values()), strict=False)
        self._common_depth = len(list(takewhile(lambda names: len(set(names)) == 1, directory_levels)))
        self._depth_by_path = {path: len(parts) for path, parts in parts_by_path.items()}
        for path, parts in parts_by_path.items():
            for start in range(len(parts)):
                self._paths_by_suffix[parts[start:]].append(path)

    def find_paths(self, name: str) -> list[Path]:
        """Return the files that `name` may denote. More than one means that it is ambiguous.

        Letter case, the extension, the type of slash and a number's leading zeros matter only to break a tie.
        """
        name = parse_identifier(name)
        parts = _normalize_parts(name)
        paths = self._paths_by_suffix.get(parts, [])
        if not paths and PureWindowsPath(name).root:
            # An absolute path from another machine matches a file whose whole path below the common root ends it.
            paths = [
                path
                for start in range(len(parts))
                for path in self._paths_by_suffix.get(parts[start:], [])
                if len(parts) - start >= self._depth_by_path[path] - self._common_depth
            ]
        paths = list(dict.fromkeys(paths))
        file_name = PureWindowsPath(name).name
        return [path for path in paths if file_name in (path.name, path.stem)] or paths


def _normalize_parts(path: str) -> PathParts:
    text = IMAGE_SUFFIX_PATTERN.sub("", unicodedata.normalize("NFC", path).casefold())
    parts = [part for part in re.split(r"[\\/]", text) if part not in ("", ".")]
    # A spreadsheet stores "007" as the number 7.
    return (*parts[:-1], *(re.sub(r"^0+(?=\d+$)", "", part) for part in parts[-1:]))
