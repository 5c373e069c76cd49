"""`swiftlite doctor`: what can run on this machine, and why the rest cannot."""

import contextlib
import platform
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import distributions, version
from pathlib import Path

from packaging.requirements import Requirement

from infer_engines import __version__
from infer_engines.errors import SwiftliteError
from infer_engines.patching import patches
from infer_engines.registry import backend_names, describe_backend
from swiftlite.cli.parsing import parse
from swiftlite.integrations.ms_swift import PLUGIN

_SHARED = ("torch", "transformers", "peft")
_ENGINES = ("vllm", "sglang", "lmdeploy")


@dataclass(frozen=True)
class DoctorFlags:
    """Show the devices, what each backend can do here, whose `swift` is on the path, and each patch's state."""


def run(arguments: Sequence[str]) -> int:
    parse(DoctorFlags, "doctor", arguments)
    from infer_engines import devices
    from infer_engines.executors import ray_cluster

    packages = ", ".join(f"{name} {version(name)}" for name in _SHARED)
    print(f"swiftlite {__version__}, {packages}, Python {platform.python_version()}\n\nDevices")
    for device in devices.available():
        _entry(device, devices.describe(device))

    statuses = patches.status()  # now, since looking at a backend applies its patches
    print("\nBackends")
    for name in backend_names():
        _entry(name, _state_of(partial(describe_backend, name)))
    _entry("replicas of any but remote", _state_of(ray_cluster.probe))

    print("\nWhat cannot share an environment")
    _entry("The latest vLLM, SGLang and LMDeploy", "Each needs another torch. Give each an environment of its own.")
    _entry("LMDeploy and a recent peft, which LoRA in TRL needs", "Upgrade peft afterwards, or use `swift deploy`.")
    for conflict in _conflicts():
        _entry(conflict)

    print("\nms-swift")
    release = patches.patch.installed_version("ms-swift")
    _entry(f"{release} is installed" if release else "It is not installed", f"Its plugin file is {PLUGIN}")
    _entry(*_whose_swift())

    print("\nPatches. A backend applies those that it needs as it loads.")
    absent = [status for status in statuses if status.detail == f"{status.package} is not installed"]
    for status in statuses:
        if status not in absent:
            _entry(f"{status.name}: {status.state}", f"Here: {status.detail}.", f"Why: {status.reason}.")
    if libraries := sorted({status.package for status in absent}):
        _entry(f"{len(absent)} for libraries that are not installed: {', '.join(libraries)}")
    return 0


def _conflicts() -> Iterator[str]:
    """What the installed engines ask of the packages that they share with a trainer, and do not get."""
    for engine in (found for name in _ENGINES for found in distributions(name=name)):
        for needed in map(Requirement, engine.requires or ()):
            applies = needed.name in _SHARED and (needed.marker is None or needed.marker.evaluate({"extra": ""}))
            if applies and not patches.patch.in_range(found := version(needed.name), str(needed.specifier)):
                wanted = f"{needed.name}{needed.specifier}"
                yield f"Here, {engine.name} {engine.version} asks for {wanted}, and {found} is installed"


def _whose_swift() -> tuple[str, ...]:
    """Both packages install a program of that name, and a script says which module it starts."""
    if (program := shutil.which("swift")) is None:
        return ("No `swift` is on the path",)
    try:
        with Path(program).open("rb") as file:
            script = file.read(2**20)  # on Windows, it follows a launcher
    except OSError as error:
        return (f"`swift` is {program}, which cannot be read: {error.strerror}",)
    if b"from swiftlite.cli import" in script:
        return (f"`swift` is swiftlite's: {program}",)
    if b"from swift.cli.main import" in script:
        remedy = "It has no --rollout_backend: run `swiftlite rlhf`, or give it the plugin file in --external_plugins."
        return f"`swift` is ms-swift's: {program}", remedy
    return f"`swift` is another program's: {program}", "Run `swiftlite` in its place."


def _state_of(describe: Callable[[], str]) -> str:
    try:
        with contextlib.redirect_stdout(sys.stderr):  # other libraries print as they are imported
            return describe()
    except SwiftliteError as error:
        return str(error)
    except Exception as error:  # one broken backend must not hide the others
        return f"it failed with {type(error).__name__}: {error}"


def _entry(title: str, *paragraphs: str) -> None:
    print(f"  {title}")
    for paragraph in paragraphs:
        print(textwrap.indent(paragraph, "    "), flush=True)
