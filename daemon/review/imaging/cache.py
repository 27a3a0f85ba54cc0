"""In-memory caches of rendered images. They hold patient data, so they are never written to disk."""

import threading
from collections.abc import Callable, Mapping, Sequence

from cachetools import LRUCache, cached

from daemon.imaging.contours import trace_contours
from daemon.imaging.jpeg import render_photograph
from daemon.ingest.parsing import parse_dicom
from daemon.review.imaging.heatmap import render_heatmap
from storage.archive import Archive
from storage.domain.artifacts import ArchivedFile, ArtifactName

MAX_CACHED_FILES = 48


class ImageCache:
    """Thread-safe. Concurrent requests for one file share a single rendering, and errors are not cached."""

    def __init__(self, archive: Archive) -> None:
        self.get_photograph = _create_loader(archive, lambda content: render_photograph(parse_dicom(content)))
        self.get_contours_json = _create_loader(archive, lambda content: trace_contours(content).model_dump_json())
        self.get_heatmap = _create_loader(archive, render_heatmap)

    def prefetch_images(self, photograph_files: Sequence[Mapping[str, ArchivedFile]]) -> None:
        """Render each photograph's files, in the order in which the viewer requests them."""
        loaders = {
            ArtifactName.SOURCE: self.get_photograph,
            ArtifactName.SEGMENTATION: self.get_contours_json,
            ArtifactName.UNCERTAINTY: self.get_heatmap,
        }
        for name, load_file in loaders.items():
            for files in photograph_files:
                if name in files:
                    load_file(files[name])


def _create_loader[T](archive: Archive, render: Callable[[bytes], T]) -> Callable[[ArchivedFile], T]:
    @cached(LRUCache(MAX_CACHED_FILES), condition=threading.Condition())
    def load_file(archived_file: ArchivedFile) -> T:
        return render(archive.read_file(archived_file))

    return load_file
