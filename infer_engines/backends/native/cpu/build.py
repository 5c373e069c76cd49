"""Builds the C kernels with the machine's own compiler, and keeps the library for later processes."""

import contextlib
import ctypes
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import torch
import xxhash

SOURCES = Path(__file__).parent
ELEMENTS = {torch.float32: "-DFLOAT32", torch.bfloat16: "-DBFLOAT16"}
FLAGS = ("-O3", "-ffp-contract=fast", "-fPIC")
_THIS_CPU = "-mcpu=native" if platform.machine() in ("aarch64", "arm64") else "-march=native"
_CLANG_OPENMP = SOURCES / "clang_openmp.c"
_TIMEOUT_SECONDS = 120
_ANOTHER_COMPILER = "Install gcc or clang with the C library's headers, or name a working one in $CC."


class KernelUnavailableError(Exception):
    """Says why kernels or graphs cannot be used on this machine or model, and what the user can do about it."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(reason)
        self.remedy = remedy


def cache_folder() -> Path | None:
    """None where it cannot be written."""
    with contextlib.suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "swiftlite")
        folder.mkdir(parents=True, exist_ok=True)
        return folder if os.access(folder, os.W_OK) else None
    return None


def load_library(dtype: torch.dtype) -> ctypes.CDLL:
    if dtype not in ELEMENTS:
        raise KernelUnavailableError(f"there are none for {dtype}", "Pass dtype='float32' or dtype='bfloat16'.")
    compiler = shlex.split(os.environ.get("CC", "")) or [next(filter(shutil.which, ["gcc", "clang"]), "cc")]
    if not shutil.which(compiler[0]):
        raise KernelUnavailableError(f"there is no C compiler ({compiler[0]})", _ANOTHER_COMPILER)
    return _load(tuple(compiler), (_THIS_CPU, *FLAGS, ELEMENTS[dtype]))


def compile_library(compiler: tuple[str, ...], flags: tuple[str, ...], library: Path) -> Path:
    """It is linked without OpenMP, so that it runs on torch's threads and never brings a second runtime."""
    is_clang = "__clang__" in _macros(compiler, flags)
    whole, code = library.with_suffix(".c"), library.with_suffix(".o")
    kernels = sorted(set(SOURCES.glob("*.c")) - {_CLANG_OPENMP})
    whole.write_text("".join(f'#include "{path.name}"\n' for path in kernels))
    openmp = ["-Xclang", "-fopenmp"] if is_clang else ["-fopenmp"]  # Apple's clang refuses the plain flag
    # On some CPUs GCC would not fuse the multiply-adds of a lone sum, so a row would round otherwise than in a batch.
    fusing = [] if is_clang else ["--param=avoid-fma-max-bits=0"]
    _run(*compiler, *flags, *openmp, *fusing, "-I", str(SOURCES), "-c", str(whole), "-o", str(code))
    linking = [str(_CLANG_OPENMP)] if is_clang else []
    linking += ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
    _run(*compiler, *flags, "-shared", str(code), *linking, "-lm", "-o", str(library))
    return library


@cache
def _load(compiler: tuple[str, ...], flags: tuple[str, ...]) -> ctypes.CDLL:
    # The compiler's macros name its release and this CPU's instructions, as machines may share a home folder.
    sources = [path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]"))]
    recipe = repr((sorted(_macros(compiler, flags).splitlines()), flags, sources))
    stem, folder = f"kernels-{xxhash.xxh3_64_hexdigest(recipe.encode())}", cache_folder()
    for kept in folder.glob(f"{stem}-*.so") if folder else ():
        with contextlib.suppress(OSError):
            if kept.name == _checked_name(stem, kept):
                return ctypes.CDLL(str(kept))
            kept.unlink()
    try:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            built = compile_library(compiler, flags, Path(scratch, "kernels.so"))
            library = ctypes.CDLL(str(built))
            if folder:
                built.replace(folder / _checked_name(stem, built))
            return library
    except OSError as error:
        remedy = "Set $XDG_CACHE_HOME to a folder with free space, from which programs may run, or try another $CC."
        raise KernelUnavailableError(f"they do not load ({error})", remedy) from error


def _checked_name(stem: str, library: Path) -> str:
    """It has a checksum, since loading a damaged library kills the process or computes wrong values."""
    return f"{stem}-{xxhash.xxh3_64_hexdigest(library.read_bytes())}.so"


def _macros(compiler: tuple[str, ...], flags: tuple[str, ...]) -> str:
    return _run(*compiler, *flags, "-dM", "-E", "-x", "c", os.devnull)


def _run(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise KernelUnavailableError(f"{command[0]} does not run ({error})", _ANOTHER_COMPILER) from error
    if done.returncode:
        complaint = next((line for line in done.stderr.splitlines() if "error" in line), done.stderr[:200])
        raise KernelUnavailableError(f"{command[0]} does not build them ({complaint.strip()})", _ANOTHER_COMPILER)
    return done.stdout
