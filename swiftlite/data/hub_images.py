"""Where the rows of a hub dataset, which a stranger wrote, may take their images from."""

import contextlib
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from infer_engines.errors import InvalidRequestError
from infer_engines.images.access import AllowedMedia, file_under
from infer_engines.images.sources import UntrustedURL, locate
from swiftlite.data.archives import read_member, zipped_place
from swiftlite.templates.images import find_image

_ARCHIVES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z")


@dataclass(frozen=True)
class HubImages:
    repo: str
    allowed: AllowedMedia
    folder: Path | None = None  # that has its files, unless the Hugging Face hub's cache does

    def find(self, given: Any) -> Any:
        """The image as the engine takes it. A refusal is the same whether the file exists or not."""
        if zipped := zipped_place(given):
            archive, member = zipped
            return read_member(self._allowed_file(archive), member)
        with contextlib.suppress(InvalidRequestError):
            if not isinstance(found := find_image(given), Path):
                return UntrustedURL(found, self.allowed) if locate(found)[0] == "url" else found
        _, place = locate(given.strip() if isinstance(given, str) else given)
        return self._allowed_file(place)

    def _allowed_file(self, place: Path) -> Path:
        if file := self._own_file(place) or file_under(self.allowed.folder, place):
            if os.path.isfile(file):  # noqa: PTH113, as pathlib raises for a name that is too long
                return file
            raise InvalidRequestError(f"there is no image file {str(file)[:200]!r}")
        raise InvalidRequestError(
            f"the image {str(place)[:200]!r} is not among the files that were downloaded with {self.repo}: "
            "allow its folder with --allowed_local_media_path"
        )

    def _own_file(self, path: Path) -> Path | None:
        if self.folder:
            found = file_under(self.folder, path)
            return found if found and os.path.isfile(found) else None  # noqa: PTH113
        plain = Path(os.path.normpath(path))
        if plain.is_relative_to(self._snapshots):  # the links in it are the hub client's, and lead to its blobs
            return plain
        if not path.is_absolute():
            return None
        return next(filter(None, (file_under(folder, path) for folder in self._extracted)), None)

    @cached_property
    def _snapshots(self) -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE, f"datasets--{self.repo.replace('/', '--')}", "snapshots").resolve()

    @cached_property
    def _extracted(self) -> list[Path]:
        """The folders into which `datasets` has unpacked its archives."""
        from datasets import config
        from datasets.utils.file_utils import hash_url_to_filename

        archives = (path for path in self._snapshots.rglob("*") if path.suffix.lower() in _ARCHIVES)
        folder = Path(config.DOWNLOADED_DATASETS_PATH, config.EXTRACTED_DATASETS_DIR)
        return [folder / hash_url_to_filename(str(path)) for path in archives]
