"""Puts patches on and takes them off."""

import contextlib
import importlib
import inspect
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .catalog import PATCHES
from .patch import Patch, PatchError, installed_version, locate

# The names of the applied patches, for the processes that this one starts.
INHERITED = "SWIFTLITE_PATCHES"

_ABSENT = object()
_lock = threading.RLock()
_applied: dict[Patch, list["_Change"]] = {}


@dataclass(frozen=True)
class PatchStatus:
    name: str
    package: str
    versions: str
    reason: str
    state: str  # "applied", "needed" or "not needed"
    detail: str


def status() -> list[PatchStatus]:
    """Imports none of the patched packages."""

    def of(patch: Patch) -> PatchStatus:
        why_not = patch.why_not_needed()
        state = "applied" if patch in _applied else "not needed" if why_not else "needed"
        detail = why_not or f"{patch.package} {installed_version(patch.package)} is in {patch.versions}"
        return PatchStatus(patch.name, patch.package, patch.versions, patch.reason, state, detail)

    return [of(patch) for patch in PATCHES]


def apply(*names: str) -> list[str]:
    """Takes names of patches or of packages. Returns those now on that were not. If one fails, none is applied."""
    with _lock, contextlib.ExitStack() as undo:
        fresh = []
        for patch in _select(names):
            if patch not in _applied and not patch.why_not_needed():  # an import on the way may have applied it
                _applied[patch] = []
                undo.callback(_take_off, patch)
                _put_on(patch)
                fresh.append(patch.name)
        undo.pop_all()
    return fresh


def revert(*names: str) -> None:
    """Takes the same names. If one cannot come off, all stay on."""
    with _lock:
        selected = _select(names)
        chosen = [patch for patch in reversed(_applied) if patch in selected]
        _check_uncovered(chosen)
        for patch in chosen:
            _take_off(patch)


@contextlib.contextmanager
def applied(*names: str) -> Iterator[None]:
    """For a block. A patch that was on already stays on."""
    fresh = apply(*names)
    try:
        yield
    finally:
        revert(*fresh)


def apply_inherited() -> None:
    """In a worker: the patches that were on in the process that started it."""
    apply(*_announced())


@dataclass(frozen=True)
class _Change:
    name: str
    read: Callable[[], object]
    write: Callable[[Any], None]
    before: object
    after: object


def _select(names: tuple[str, ...]) -> list[Patch]:
    known = {name for patch in PATCHES for name in (patch.name, patch.package)}
    for name in set(names) - known:
        raise PatchError(f"there is no patch or patched package {name!r}: choose from {', '.join(sorted(known))}")
    return [patch for patch in PATCHES if patch.name in names or patch.package in names]


def _put_on(patch: Patch) -> None:
    def make(change: _Change) -> None:
        change.write(change.after)
        _applied[patch].append(change)

    for variable, value in patch.environment.items():  # first, since a package may read it as it is imported
        make(_of_environment(variable, value))
    originals = {symbol: _find(patch, symbol) for symbol in patch.symbols}
    for symbol, wrap in patch.wraps.items():
        make(_of_attribute(symbol, wrap(originals[symbol])))
    for symbol, value in patch.adds.items():
        _find(patch, symbol, default=None)
        make(_of_attribute(symbol, value))
    _applied[patch] = _applied.pop(patch)  # last, also if its imports applied others
    _announce([*_announced(), patch.name])


def _check_uncovered(latest_first: list[Patch]) -> None:
    """Putting back what a patch found would drop whatever has wrapped it since."""
    uncovered: dict[str, object] = {}
    for patch in latest_first:
        for change in _applied[patch]:
            if not isinstance(change.after, str) and uncovered.get(change.name, change.read()) is not change.after:
                raise PatchError(
                    f"{patch.name} cannot be reverted: another patch or other code has replaced {change.name} since"
                )
            uncovered[change.name] = change.before


def _take_off(patch: Patch) -> None:
    for change in reversed(_applied.pop(patch)):
        change.write(change.before)
    _announce([name for name in _announced() if name != patch.name])


def _find(patch: Patch, symbol: str, **default: object) -> Any:
    """As it is stored, so that a static or class method is still one."""
    try:
        if ":" not in symbol:
            return importlib.import_module(symbol)
        owner, name = locate(symbol)
        if inspect.ismodule(owner):
            return getattr(owner, name, *default.values())
        return inspect.getattr_static(owner, name, **default)
    except Exception as error:  # a build for another torch or device fails in many ways as it is imported
        raise PatchError(
            f"the patch {patch.name} needs {symbol}, which {patch.package} {installed_version(patch.package)} "
            f"does not provide ({error})"
        ) from error


def _of_attribute(symbol: str, value: object) -> _Change:
    owner, name = locate(symbol)

    def read() -> object:
        return vars(owner).get(name, _ABSENT)

    def write(value: object) -> None:
        delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)

    return _Change(symbol, read, write, read(), value)


def _of_environment(variable: str, value: str) -> _Change:
    def write(value: str | None) -> None:
        if value is None:
            os.environ.pop(variable, None)
        else:
            os.environ[variable] = value

    return _Change(variable, lambda: os.environ.get(variable), write, os.environ.get(variable), value)


def _announced() -> list[str]:
    return os.environ.get(INHERITED, "").split()


def _announce(names: list[str]) -> None:
    if names:
        os.environ[INHERITED] = " ".join(dict.fromkeys(names))
    else:
        os.environ.pop(INHERITED, None)
