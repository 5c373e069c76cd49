"""A stand-in for the `modelscope` package, whose hub no test can reach. The ms-swift suite holds it to the source."""

import fnmatch
import shutil
import sys
from types import SimpleNamespace

VERSION = "1.40.2"


class ModelScope:
    def __init__(self, cache, monkeypatch):
        self._cache, self._repos = cache, {}
        monkeypatch.setitem(sys.modules, "modelscope", SimpleNamespace(snapshot_download=self.snapshot_download))

    def publish(self, name, folder, kind="model", revision="master"):
        self._repos[name, kind, revision] = shutil.copytree(folder, self._cache / "hub" / kind / name / revision)

    def snapshot_download(self, model_id=None, revision=None, *, ignore_patterns=None, repo_type=None):
        kind, revision = repo_type or "model", revision or "master"
        print(f"Downloading {model_id}")
        if (repo := self._repos.get((model_id, kind, revision))) is None:
            raise OSError(f"{model_id} does not exist")  # as requests' HTTPError is one
        folder = self._cache / f"{kind}s" / model_id.replace("/", "--") / "snapshots" / revision
        for file in filter(lambda path: path.is_file(), repo.rglob("*")):
            path = file.relative_to(repo)
            if not ((folder / path).exists() or any(fnmatch.fnmatch(path, each) for each in ignore_patterns or ())):
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, folder / path)
        return str(folder)
