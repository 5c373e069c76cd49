"""Other libraries' releases, each in a folder that goes on `PYTHONPATH` ahead of the project's own environment."""

import fcntl
import hashlib
import inspect
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
_USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
# Every checkout shares it, so nothing in it may point into one.
CACHE = Path(os.environ.get("SWIFTLITE_TEST_ENVS") or _USER_CACHE / "swiftlite-tests").resolve()

# Nothing reports usage, and nothing listens beyond this machine.
QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
# Suites start many processes, and without bytecode each would compile all that it imports.
OWN = QUIET | {"PYTHONDONTWRITEBYTECODE": ""}
OWN |= {"RAY_worker_niceness": "0"}  # at Ray's low priority, a replica would starve while kernels are compiled
# torch.compile would reuse loops that it wrote for another CPU's vector width, and those compute wrong values.
OWN |= {"TORCHINDUCTOR_CACHE_DIR": str(CACHE / f"inductor-{torch.backends.cpu.get_cpu_capability()}")}


@dataclass(frozen=True)
class Environment:
    name: str  # also of its file in requirements/
    variables: dict[str, str] = field(default_factory=dict)
    finish: Callable[[Path, dict[str, str]], None] | None = None  # takes the folder, and the variables that use it

    def build(self) -> dict[str, str]:
        """The variables of a process that runs in it."""
        requirements = Path(__file__).with_name("requirements") / f"{self.name}.txt"
        files = [requirements, *([Path(inspect.getfile(self.finish))] if self.finish else [])]
        recipe = b"".join(file.read_bytes() for file in files) + version("torch").encode()  # kernels link to it

        def install(folder):
            pip("install", "--no-deps", "--no-compile", "--target", folder, "--requirement", requirements)
            if self.finish:
                self.finish(folder, self._variables(folder))

        return self._variables(_cached(self.name, recipe, install))

    def _variables(self, folder):
        path = filter(None, [str(folder), str(ROOT), self.variables.get("PYTHONPATH")])
        return os.environ | OWN | self.variables | {"PYTHONPATH": os.pathsep.join(path)}


def wheel_source(package, version):
    """The Python files of a published wheel, to be read and not imported."""

    def unpack(folder):
        platforms = ["manylinux1", "manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 40))]
        options = ["--only-binary=:all:", "--python-version=3.11", *(f"--platform={tag}_x86_64" for tag in platforms)]
        with tempfile.TemporaryDirectory() as downloads:
            pip("download", "--no-deps", *options, "--dest", downloads, f"{package}=={version}")
            with zipfile.ZipFile(next(Path(downloads).glob("*.whl"))) as wheel:
                wheel.extractall(folder, [name for name in wheel.namelist() if name.endswith(".py")])

    return _cached(f"source-{package}-{version}", b"", unpack)


def pip(*arguments, env=None):
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", *map(str, arguments)]
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stdout[-4000:]}")


def _cached(name, recipe, make):
    folder, digest = CACHE / name, hashlib.sha256(recipe + sys.version.encode()).hexdigest()
    stamp = folder / ".recipe"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f".{name}.lock").open("w") as lock:  # two suites may want it at once
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (stamp.exists() and stamp.read_text() == digest):
            print(f"Building {name}", flush=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            make(folder)
            stamp.write_text(digest)
    return folder
