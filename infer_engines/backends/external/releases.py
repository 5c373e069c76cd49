"""Which releases of a library a backend runs on. Imports nothing of that library's."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from infer_engines.errors import BackendUnavailableError
from infer_engines.patching import patches, warn_if_untested


@dataclass(frozen=True)
class Releases:
    package: str  # also the name of the backend, and of our extra
    ranges: tuple[str, ...]
    tested: str = ""  # the upper bound of the tests, and of our extra

    def require(self) -> str:
        """The installed version, if it is one of ours."""
        version = patches.patch.installed_version(self.package)
        if version is None:
            raise self.unavailable(f"{self.package} is not installed")
        if not any(map(self.is_in, self.ranges)):
            raise self.unavailable(f"it runs on {self.package} {' or '.join(self.ranges)}, not on {version}")
        warn_if_untested(self.package, self.tested)
        return version

    def is_in(self, versions: str) -> bool:
        return patches.patch.in_range(patches.patch.installed_version(self.package) or "", versions)

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        """A build for another torch or another device fails in many ways as it is imported."""
        self.require()
        try:
            yield
        except Exception as error:
            raise self.unavailable(f"importing {self.package} failed with {type(error).__name__}: {error}") from error

    def unavailable(self, reason: str) -> BackendUnavailableError:
        return BackendUnavailableError(
            f"the {self.package} backend is not available: {reason}. "
            f"Install it with `pip install '{self.package}{','.join(filter(None, [self.ranges[-1], self.tested]))}'`"
        )
