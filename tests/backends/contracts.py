"""What a published wheel defines, read from its syntax. Nothing of it is imported, so it needs no device.

A symbol is written `module:name` or `module:Class.attribute`. One that is not there raises `AssertionError`.
"""

import ast
import functools
from dataclasses import dataclass
from inspect import Parameter, Signature
from pathlib import Path

from tests.backends.environments import wheel_source

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class Definition:
    module: str
    node: ast.AST  # a module, class, function or assignment
    is_member: bool = False

    @property
    def text(self):
        return ast.unparse(self.node)

    @property
    def is_async(self):
        return isinstance(self.node, ast.AsyncFunctionDef)

    @property
    def decorators(self):
        return [ast.unparse(decorator) for decorator in getattr(self.node, "decorator_list", [])]


class Source:
    """The modules under some folders. Give it several where one package's classes derive from another's."""

    def __init__(self, *folders):
        self._folders = [Path(folder) for folder in folders]

    @classmethod
    def of(cls, package, version):
        return cls(wheel_source(package, version))

    def over(self, package, version):
        """With the package whose classes these derive from."""
        return Source(*self._folders, wheel_source(package, version))

    def find(self, symbol):
        """Follows imports, aliases and base classes. Fields, and what a method assigns on `self`, are attributes."""
        found = self._resolve(symbol)
        assert found, f"{symbol} is not in {', '.join(folder.name for folder in self._folders)}"
        return found

    def has(self, symbol):
        return self._resolve(symbol) is not None

    def signature(self, symbol):
        """As a caller sees it, so without `self`. A class with no `__init__` takes its annotated fields."""
        found = self.find(symbol)
        value = getattr(found.node, "value", None)
        if isinstance(value, ast.Call) and ast.unparse(value.func) == "staticmethod":
            return self.signature(f"{found.module}:{ast.unparse(value.args[0])}")
        if isinstance(found.node, ast.ClassDef):
            constructor = self._attribute(found, "__init__")
            if constructor is None:
                return self._signature_of_fields(found)
            found = constructor
        assert isinstance(found.node, _FUNCTIONS), f"{symbol} is neither a function nor a class"
        parameters = _parameters_of(found.node.args)
        return Signature(parameters[1:] if found.is_member and "staticmethod" not in found.decorators else parameters)

    def parameters(self, symbol):
        """The names, in order, without `*args` and `**kwargs`."""
        return [name for name, parameter in self.signature(symbol).parameters.items() if not _is_starred(parameter)]

    def assert_binds(self, symbol, positional=0, keywords=(), *, partial=False):
        """A keyword must be declared: that `**kwargs` would swallow it shows nothing. A `partial` call has more."""
        signature = self.signature(symbol)
        undeclared = sorted(set(keywords) - set(self.parameters(symbol)))
        assert not undeclared, f"{symbol} has no parameter {', '.join(undeclared)}: {signature}"
        try:
            (signature.bind_partial if partial else signature.bind)(*[None] * positional, **dict.fromkeys(keywords))
        except TypeError as error:
            raise AssertionError(f"{symbol}{signature}: {error}") from None

    def _resolve(self, symbol):
        module, _, path = symbol.partition(":")
        return self._follow(self._module(module), path)

    def _follow(self, found, path, seen=()):
        for name in filter(None, path.split(".")):
            found = found and self._attribute(found, name, seen)
        return found

    def _file(self, module):
        stems = [folder.joinpath(*module.split(".")) for folder in self._folders]
        files = (file for stem in stems for file in (stem / "__init__.py", stem.with_suffix(".py")))
        return next(filter(Path.is_file, files), None)

    def _module(self, name):
        file = self._file(name)
        return file and Definition(name, _parse(file))

    def _attribute(self, owner, name, seen=()):
        if isinstance(owner.node, ast.ClassDef):
            return next(filter(None, (_member(kind, name) for kind in self._lineage(owner))), None)
        if not isinstance(owner.node, ast.Module):
            return None
        step = (owner.module, name)
        statements = [] if step in seen else reversed(list(_statements(owner.node)))
        bindings = (self._binding(owner, statement, name, (*seen, step)) for statement in statements)
        return next(filter(None, bindings), None) or self._module(f"{owner.module}.{name}")

    def _binding(self, module, statement, name, seen):
        """What a statement at the top of a module binds to the name, if it does."""
        if isinstance(statement, ast.Import):
            imported = {alias.asname or alias.name.partition(".")[0]: alias for alias in statement.names}.get(name)
            return imported and self._module(imported.name if imported.asname else name)
        if isinstance(statement, ast.ImportFrom):
            names = {alias.asname or alias.name: alias.name for alias in statement.names}
            if name not in names and "*" not in names:
                return None
            return self._follow(self._module(self._origin(module, statement)), names.get(name, name), seen)
        if name not in _names_bound_by(statement):
            return None
        is_alias = isinstance(getattr(statement, "value", None), ast.Name | ast.Attribute)
        target = is_alias and self._follow(module, ast.unparse(statement.value), seen)
        return target or Definition(module.module, statement)

    def _origin(self, module, statement):
        if not statement.level:
            return statement.module
        depth = statement.level - (self._file(module.module).stem == "__init__")
        return ".".join(filter(None, [module.module.rsplit(".", depth)[0], statement.module]))

    def _lineage(self, kind):
        """The class, then those of its bases that are in these folders."""
        yield kind
        for base in kind.node.bases:
            parent = self._follow(self._module(kind.module), ast.unparse(base).partition("[")[0])
            if parent and isinstance(parent.node, ast.ClassDef) and parent.node is not kind.node:
                yield from self._lineage(parent)

    def _signature_of_fields(self, kind):
        fields = {
            statement.target.id: Parameter.empty if statement.value is None else ...
            for ancestor in reversed(list(self._lineage(kind)))
            for statement in ancestor.node.body
            if isinstance(statement, ast.AnnAssign)
            and not any(marker in ast.unparse(statement.annotation) for marker in ("ClassVar", "KW_ONLY"))
        }
        parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=value) for name, value in fields.items()]
        return Signature(parameters, __validate_parameters__=False)  # with kw_only, a required field may come last


@functools.cache
def _parse(file):
    return ast.parse(file.read_bytes(), file)


def _statements(node):
    """Those of one scope, also under `if`, `try` and `with`."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.If | ast.Try | ast.ExceptHandler | ast.With):
            yield from _statements(child)
        elif isinstance(child, ast.stmt):
            yield child


def _names_bound_by(statement):
    if isinstance(statement, (*_FUNCTIONS, ast.ClassDef)):
        return [statement.name]
    return [target for target in _assigned_by(statement) if target.isidentifier()]


def _assigned_by(statement):
    if not isinstance(statement, ast.Assign | ast.AnnAssign):
        return []
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    return [ast.unparse(part) for target in targets for part in getattr(target, "elts", [target])]


def _member(kind, name):
    body = list(_statements(kind.node))
    declared = [statement for statement in reversed(body) if name in _names_bound_by(statement)]
    inside = (node for method in body if isinstance(method, _FUNCTIONS) for node in ast.walk(method))
    node = declared[0] if declared else next((node for node in inside if f"self.{name}" in _assigned_by(node)), None)
    return node and Definition(kind.module, node, is_member=True)


def _parameters_of(arguments):
    positional = [(argument, Parameter.POSITIONAL_ONLY) for argument in arguments.posonlyargs]
    positional += [(argument, Parameter.POSITIONAL_OR_KEYWORD) for argument in arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    keywords = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    declared = [
        *((argument, kind, default) for (argument, kind), default in zip(positional, defaults, strict=True)),
        (arguments.vararg, Parameter.VAR_POSITIONAL, None),
        *((argument, Parameter.KEYWORD_ONLY, default) for argument, default in keywords),
        (arguments.kwarg, Parameter.VAR_KEYWORD, None),
    ]
    return [
        Parameter(argument.arg, kind, default=Parameter.empty if default is None else ...)
        for argument, kind, default in declared
        if argument
    ]


def _is_starred(parameter):
    return parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
