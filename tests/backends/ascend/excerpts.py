"""vllm-ascend cannot be imported without an NPU, so its functions are taken from the wheel and run one by one."""

import ast
import sys
import types

from tests.backends.contracts import Source


class Release:
    """Installed for one test: it has a version, and those modules that `load` has put together."""

    def __init__(self, version, folder, monkeypatch):
        self.source = Source.of("vllm-ascend", version)
        self._monkeypatch = monkeypatch
        (folder / "vllm_ascend-0.dist-info").mkdir()
        (folder / "vllm_ascend-0.dist-info/METADATA").write_text(f"Name: vllm-ascend\nVersion: {version}\n")
        monkeypatch.syspath_prepend(folder)
        self.module("vllm_ascend.patch.platform")

    def module(self, name, **contents):
        module = types.ModuleType(name)
        vars(module).update(contents)
        self._monkeypatch.setitem(sys.modules, name, module)
        return module

    def load_module(self, name):
        return self._run(name, self.source.find(name).node.body, {})

    def load_function(self, symbol, **surroundings):
        module, _, name = symbol.partition(":")
        return getattr(self._run(module, [self.source.find(symbol).node], surroundings), name)

    def load(self, symbol, methods, bases=(), **surroundings):
        """The class with only these of its methods. `surroundings` are the globals that they use."""
        module, _, name = symbol.partition(":")
        [kind] = ast.parse(f"class {name}({', '.join(bases)}): pass").body
        kind.body = [self.source.find(f"{symbol}.{method}").node for method in methods]
        return getattr(self._run(module, [kind], surroundings), name)

    def _run(self, name, statements, surroundings):
        module = self.module(name, **surroundings)
        lazy_annotations = ast.parse("from __future__ import annotations").body
        exec(compile(ast.Module([*lazy_annotations, *statements], []), name, "exec"), vars(module))
        return module
