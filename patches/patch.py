"""What a patch is, and whether the installed release needs it."""

import functools
import importlib
import importlib.metadata
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

Function = Callable[..., Any]


class PatchError(RuntimeError):
    """A release in a patch's range is not as the patch expects, or a patch cannot be taken off."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Patch:
    """A symbol is written `module:attribute` or `module:Class.attribute`."""

    name: str
    package: str  # as pip knows it
    versions: str
    reason: str
    wraps: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)  # from upstream's value to ours
    adds: Mapping[str, Any] = field(default_factory=dict)
    needs: tuple[str, ...] = ()  # further symbols or modules, which are imported first and in this order
    environment: Mapping[str, str] = field(default_factory=dict)
    unless: Callable[[], str | None] = lambda: None  # why a release in the range does without it on this machine

    @property
    def symbols(self) -> tuple[str, ...]:
        """All that must exist."""
        return (*self.needs, *self.wraps)

    def why_not_needed(self) -> str | None:
        version = installed_version(self.package)
        if version is None:
            return f"{self.package} is not installed"
        if release_of(version) is None:
            return f"the version of {self.package}, {version!r}, cannot be compared with {self.versions}"
        if not in_range(version, self.versions):
            return f"{self.package} {version} is outside {self.versions}"
        return self.unless()


def around(replacement: Function) -> Function:
    """Makes a value for `wraps` from a function that takes upstream's first, and then the arguments of its call."""

    def wrap(upstream: Any) -> Any:
        function = getattr(upstream, "__func__", upstream)

        @functools.wraps(function)
        def wrapper(*arguments: Any, **options: Any) -> Any:
            return replacement(function, *arguments, **options)

        return type(upstream)(wrapper) if isinstance(upstream, classmethod | staticmethod) else wrapper

    return wrap


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def release_of(version: str) -> Version | None:
    """A nightly, a candidate or a local build counts as the release that it leads to. A post-release is its own."""
    try:
        parsed = Version(version)
    except InvalidVersion:
        return None
    return Version(parsed.base_version + ("" if parsed.post is None or parsed.pre else f".post{parsed.post}"))


def in_range(version: str, versions: str) -> bool:
    release = release_of(version)
    return release is not None and release in SpecifierSet(versions)


def locate(symbol: str) -> tuple[Any, str]:
    """The module or class that holds a symbol, and its name there. Imports the module."""
    module, _, path = symbol.partition(":")
    *parents, name = path.split(".")
    owner = importlib.import_module(module)
    for parent in parents:
        owner = getattr(owner, parent)
    return owner, name
