"""Chooses the suites that a change can break, for `.ci/run`. When in doubt, it chooses all of them.

python -m tests.backends.selection            prints their names
python -m tests.backends.selection --passed   records that this commit has passed, for later ones to be compared with
"""

import ast
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

from tests.backends.environments import CACHE, ROOT
from tests.backends.suite import UNSHARED, all_suites

PASSED = CACHE / "passed"  # an empty file for each commit
PROSE = re.compile(r"docs/.*|[^/]*\.md|LICENSE")
# A folder of tests, which may hold files that are not imported, or a package of the unshared source.
AREA = re.compile(r"(?:\w+\.backends|tests|swiftlite|examples|benchmarks)\.\w+")


def choose(paths, suites):
    """The suites that a change to these files can break."""
    chosen = set()
    for path in paths:
        if PROSE.fullmatch(path):
            continue
        affected = {suite.name for suite in suites if is_affected(suite, path)}
        if is_shared(path, affected):
            return suites
        chosen |= affected
    return [suite for suite in suites if suite.name in chosen]


def is_shared(path, affected):
    if re.match(r"tests/backends/[^/]+/", path):
        return not affected  # no suite imports the requirements, for one
    return not (path.startswith(UNSHARED) or re.match(r"tests/(?!backends/)([^/]+/|test_)", path))


def is_affected(suite, path):
    if path.startswith(suite.covers):
        return True
    imported = imports_of(suite.module, *suite.arguments)
    if Path(path).match("test_*.py"):
        return module_of(path) in imported
    return area_of(module_of(path)) in {*map(area_of, imported)} - {None}


def module_of(path):
    return str(path).removesuffix(".py").replace("/", ".")


def area_of(module):
    return (found := AREA.match(module)) and found[0]


@cache
def imports_of(module, *arguments):
    """The test modules that pytest runs for these arguments, and what they import. The source is not followed."""
    pending, found = {module, *(name for argument in arguments for name in _test_modules_in(argument))}, set()
    ignored = {ROOT / argument.removeprefix("--ignore=") for argument in arguments if argument.startswith("--ignore=")}
    for path in (ROOT / argument.partition("::")[0] for argument in arguments if argument.startswith("tests")):
        files = {path, *path.rglob("test_*.py")} - ignored
        conftests = {folder / "conftest.py" for file in files for folder in file.parents if folder.is_relative_to(ROOT)}
        pending |= {module_of(file.relative_to(ROOT)) for file in [*files, *conftests]}
    while pending:
        found |= pending
        pending = {name for each in pending if each.startswith("tests.") for name in _imported_by(each)} - found
    return found


@cache
def _imported_by(module):
    """A test module that a string names counts too, as in `python -m`."""
    file, names = ROOT / f"{module.replace('.', '/')}.py", set()
    for node in ast.walk(ast.parse(file.read_text() if file.exists() else "")):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names |= {*_test_modules_in(node.value)}
    return names


def _test_modules_in(text):
    return re.findall(r"\btests(?:\.\w+)+", text)


def changed_files(root=ROOT):
    """A commit that is known to have passed, and the files that differ from it, or None if there is no such commit.

    It is $SWIFTLITE_CI_BASE if that is set. Otherwise it is the nearest of the commits that have passed on this machine
    and the one where this branch left its remote's main. One that equals the working tree is passed over: in a fresh
    clone, the remote's main is the very thing to be tested.
    """
    try:
        if given := os.environ.get("SWIFTLITE_CI_BASE"):
            bases = _git(root, "rev-parse", "--verify", f"{given}^{{commit}}")
        else:
            upstream = set(_git(root, "rev-list", "--ignore-missing", "refs/remotes/origin/main", "--"))
            ancestors = _git(root, "rev-list", "--topo-order", "HEAD", "--")
            bases = [commit for commit in ancestors if (PASSED / commit).exists()]
            bases += [commit for commit in ancestors if commit in upstream][:1]
            bases.sort(key=ancestors.index)
        for base in bases:
            if paths := _differing(root, base):
                return base, paths
    except (OSError, subprocess.CalledProcessError):
        pass
    return None


def record_pass(root=ROOT):
    """Changes that are not committed may be why it passed, so with any of those nothing is recorded."""
    try:
        if not _differing(root, "HEAD"):
            PASSED.mkdir(parents=True, exist_ok=True)
            (PASSED / _git(root, "rev-parse", "HEAD")[0]).touch()
    except (OSError, subprocess.CalledProcessError):
        pass


def _differing(root, commit):
    tracked = _git(root, "diff", "--name-only", "--no-renames", commit, "--")
    return tracked + _git(root, "ls-files", "--others", "--exclude-standard")


def _git(root, *arguments):
    return subprocess.run(["git", *arguments], cwd=root, capture_output=True, text=True, check=True).stdout.splitlines()


def main(arguments):
    if arguments:
        return record_pass() if arguments == ["--passed"] else __doc__
    suites = all_suites()
    if change := changed_files():
        base, paths = change
        chosen = choose(paths, suites)
        print(f"{len(paths)} files differ from {base[:10]}: {len(chosen)} of {len(suites)} suites.", file=sys.stderr)
    else:
        chosen = suites
        print("No earlier commit is known to have passed, so all suites run.", file=sys.stderr)
    print(*(suite.name for suite in chosen))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
