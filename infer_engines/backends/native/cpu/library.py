"""Builds the C kernels with the machine's own compiler, once, and keeps them in the user's cache folder."""

import contextlib
import ctypes
import functools
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch
import xxhash

_SOURCES = Path(__file__).parent
_FLAGS = ("-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-fPIC")
_ELEMENTS = {torch.float32: "-DFLOAT32", torch.bfloat16: "-DBFLOAT16"}
_TIMEOUT_SECONDS = 120


class KernelUnavailableError(Exception):
    """Says why kernels or graphs cannot be used on this machine or model."""


def cache_folder() -> Path | None:
    """None where it cannot be written."""
    with contextlib.suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "swiftlite")
        folder.mkdir(parents=True, exist_ok=True)
        return folder if os.access(folder, os.W_OK) else None
    return None


def load_library(dtype: torch.dtype) -> ctypes.CDLL:
    if dtype not in _ELEMENTS:
        raise KernelUnavailableError(f"there are none for {dtype}")
    compiler = shlex.split(os.environ.get("CC") or shutil.which("gcc") or "cc")
    if not shutil.which(compiler[0]):
        raise KernelUnavailableError(f"there is no C compiler ({compiler[0]})")
    return _load(tuple(compiler), (*_FLAGS, _ELEMENTS[dtype]))


@functools.cache
def _load(compiler: tuple[str, ...], flags: tuple[str, ...]) -> ctypes.CDLL:
    # The compiler's macros name its release and this CPU's instructions, as machines may share a home folder.
    macros = _run(*compiler, *flags, "-dM", "-E", "-x", "c", os.devnull)
    sources = [path.read_bytes() for path in sorted(_SOURCES.glob("*.[ch]"))]
    name = f"kernels-{xxhash.xxh3_64_hexdigest(repr((sorted(macros.splitlines()), flags, sources)).encode())}.so"
    if folder := cache_folder():
        with contextlib.suppress(OSError):
            return ctypes.CDLL(str(folder / name))
    try:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            built = _build(compiler, flags, Path(scratch, name))
            return ctypes.CDLL(str(built.replace(folder / name) if folder else built))
    except OSError as error:
        raise KernelUnavailableError(f"they do not load ({error})") from error


def _build(compiler: tuple[str, ...], flags: tuple[str, ...], library: Path) -> Path:
    whole, code = library.with_suffix(".c"), library.with_suffix(".o")
    whole.write_text("".join(f'#include "{path.name}"\n' for path in sorted(_SOURCES.glob("*.c"))))
    _run(*compiler, *flags, "-I", str(_SOURCES), "-c", str(whole), "-o", str(code))
    # Linked without OpenMP, so that they run on torch's threads and never bring a second runtime.
    _run(*compiler, "-shared", str(code), "-lm", "-o", str(library))
    return library


def _run(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise KernelUnavailableError(f"{command[0]} does not run ({error})") from error
    if done.returncode:
        complaint = next((line for line in done.stderr.splitlines() if "error" in line), done.stderr[:200])
        raise KernelUnavailableError(f"{command[0]} does not build them ({complaint.strip()})")
    return done.stdout
