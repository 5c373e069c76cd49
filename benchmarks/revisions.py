"""Another git revision of swiftlite, to be measured beside this one."""

import contextlib
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def export(revision: str, folder: Path) -> Path:
    """Its packages, with the entry points that an install would register."""
    paths = ["swiftlite", "infer_engines", "patches", "pyproject.toml"]
    archive = subprocess.run(["git", "archive", "--end-of-options", revision, *paths], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise SystemExit(f"cannot measure {revision}: {archive.stderr.decode().strip()}")
    (metadata := folder / "swiftlite-0.dist-info").mkdir(parents=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    groups = tomllib.loads((folder / "pyproject.toml").read_text())["project"].get("entry-points", {})
    lines = [line for group, points in groups.items() for line in (f"[{group}]", *map(" = ".join, points.items()))]
    (metadata / "entry_points.txt").write_text("\n".join(lines))
    (metadata / "METADATA").write_text("Name: swiftlite\nVersion: 0\n")
    return folder


@contextlib.contextmanager
def inherited(folder: Path) -> Iterator[None]:
    """A process that is spawned meanwhile imports swiftlite from there."""
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
