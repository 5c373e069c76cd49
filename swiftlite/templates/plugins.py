"""Tells from its source whether importing one of ms-swift's plugins can change the model or the prompt.

Whatever runs on import must be known to leave both alone. The body of a reward function never runs at inference.
"""

import ast
import builtins
import sys
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

_MAX_BYTES = 2**20
# Importing these patches nothing, as importing unsloth does.
_LIBRARIES = sys.stdlib_module_names | {
    *("swift", "torch", "transformers", "datasets", "numpy", "pandas", "scipy", "sklearn", "PIL", "cv2", "tqdm"),
    *("math_verify", "latex2sympy2_extended", "mathruler", "sympy", "nltk", "jieba", "rouge", "rouge_score"),
    *("sacrebleu", "Levenshtein", "rapidfuzz", "regex", "json_repair", "jsonschema", "pydantic", "yaml"),
    *("requests", "httpx", "aiohttp", "openai", "tenacity", "typing_extensions"),
    *("peft", "accelerate", "wandb", "swanlab", "mlflow", "swiftlite"),
}


def _of_swift(*names: str) -> list[str]:
    """Its releases keep a name in different modules."""
    return [pattern for name in names for pattern in (f"swift.{name}", f"swift.*.{name}")]


# Only training reads these. Inference reads others, such as `tuners_map`, `agent_template_map` and `loss_scale_map`.
_REGISTRIES = _of_swift(
    *("orms", "prms", "rm_plugins", "multi_turns", "envs", "context_managers"),
    *("loss_map", "eval_metrics_map", "optimizers_map", "callbacks_map"),
)
_REGISTER_DATASET = _of_swift("register_dataset", "register_dataset_info")
# Each gives a logger or a new container, whose methods and items reach nothing else.
_CONSTRUCTORS = [
    *_of_swift("get_logger"),
    *("logging.getLogger", "json.load", "json.loads", "yaml.safe_load", "collections.defaultdict"),
    *("builtins.list", "builtins.set", "builtins.dict"),
]
_CONTAINERS = ast.Dict | ast.List | ast.Set | ast.DictComp | ast.ListComp | ast.SetComp
_CALLS = [
    *_CONSTRUCTORS,
    *_REGISTER_DATASET,
    "swiftlite.integrations.ms_swift.install",  # all that our own plugin does, which only chooses the engine
    *(f"{registry}.update" for registry in _REGISTRIES),
    *_of_swift("DatasetMeta", "SubsetDataset", "*Preprocessor", "ORM", "AsyncORM"),
    *("logging.*", "warnings.*", "json.dumps", "openai.OpenAI", "openai.AsyncOpenAI"),
    *("re.compile", "re.escape", "textwrap.dedent", "math.*", "os.getenv", "os.environ.get", "os.path.*"),
    *("pathlib.Path", "typing.*", "collections.*", "dataclasses.*", "abc.abstractmethod", "contextlib.contextmanager"),
    *("functools.cache", "functools.lru_cache", "functools.cached_property", "functools.partial", "torch.no_grad"),
    *(f"builtins.{name}" for name in ("bool", "int", "float", "str", "tuple", "frozenset")),
    *(f"builtins.{name}" for name in ("len", "range", "print", "property", "staticmethod", "classmethod", "super")),
]

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_Definition = ast.ClassDef | _Function


class OpaquePluginError(Exception):
    """Says where a plugin does something whose effect is not known."""


def registers_dataset(plugin: Path) -> bool:
    """Raises `OpaquePluginError` unless all else that the plugin does is for training alone."""
    files = {plugin}
    pending, found = [plugin], False
    while pending:
        reader = _Reader(pending.pop(), plugin.parent)
        found |= reader.registers_dataset
        pending += reader.neighbours - files
        files |= reader.neighbours
    return found


class _Reader(ast.NodeVisitor):
    """Visits the code of one file that runs on import."""

    def __init__(self, path: Path, folder: Path) -> None:
        self.registers_dataset = False
        self.neighbours: set[Path] = set()  # the files that it imports from `folder`, which ms-swift puts on the path
        self._path, self._folder = path, folder
        self._imported: dict[str, str] = {}
        self._defined: dict[str, _Definition] = {}
        self._values: dict[str, ast.expr] = {}  # what was assigned to each name
        self._running: list[_Definition] = []
        self._bindings = Counter[str]()  # a name that is bound twice may stand for anything
        try:
            if not path.is_file() or path.stat().st_size > _MAX_BYTES:
                raise OpaquePluginError(f"there is no file {path} of at most {_MAX_BYTES:,} bytes to read")
            self.visit(ast.parse(path.read_bytes()))
        except (OSError, SyntaxError, ValueError, RecursionError) as error:
            raise OpaquePluginError(f"{path} cannot be read ({error})") from None

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            self._check_import(node, alias.name)
            package = alias.name.partition(".")[0]
            self._bind_import(alias.asname or package, alias.name if alias.asname else package)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        if node.level or not node.module or node.names[0].name == "*":
            raise self._opaque(node)
        self._check_import(node, node.module)
        for alias in node.names:
            self._bind_import(alias.asname or alias.name, f"{node.module}.{alias.name}")

    def visit_If(self, node: ast.If) -> None:
        is_script = ast.unparse(node.test) == "__name__ == '__main__'"
        self._visit_all(node.orelse if is_script else [node.test, *node.body, *node.orelse])

    def visit_FunctionDef(self, node: _Function) -> None:
        self._define(node, [*node.args.defaults, *filter(None, node.args.kw_defaults)])

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> None:
        self.visit_FunctionDef(node)

    def visit_Lambda(self, node: ast.Lambda) -> None:
        self.visit(node.args)

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        if node.keywords or _methods(node, "__init_subclass__", "__set_name__"):  # hooks that run by themselves
            raise self._opaque(node)
        self._define(node, [*node.bases, *node.body])

    def visit_Assign(self, node: ast.Assign) -> None:
        self.generic_visit(node)
        for target in node.targets:
            self._assign(target, node.value)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        self.generic_visit(node)
        self._assign(node.target, node.value)

    def visit_withitem(self, node: ast.withitem) -> None:
        self.generic_visit(node)
        self._assign(node.optional_vars, node.context_expr)

    def visit_Call(self, node: ast.Call) -> None:
        if not self._opens_to_read(node):
            self._check_call(node.func)
        self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> None:
        self._bindings[node.id] += not isinstance(node.ctx, ast.Load)

    def visit_Attribute(self, node: ast.Attribute) -> None:
        if not isinstance(node.ctx, ast.Load) and not (self._running and ast.unparse(node.value) == "self"):
            raise self._opaque(node)
        self.generic_visit(node)

    def visit_Subscript(self, node: ast.Subscript) -> None:
        if not (isinstance(node.ctx, ast.Load) or self._is_one_of(node.value, _REGISTRIES) or self._is_own(node.value)):
            raise self._opaque(node)
        self.generic_visit(node)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        raise self._opaque(node)  # it may change another module's list or dict in place

    def _define(self, node: _Definition, evaluated: Iterable[ast.AST]) -> None:
        for decorator in node.decorator_list:
            self._check_call(decorator.func if isinstance(decorator, ast.Call) else decorator)
        self._visit_all([*node.decorator_list, *evaluated])
        self._defined[node.name] = node
        self._bindings[node.name] += 1

    def _assign(self, target: ast.expr | None, value: ast.expr | None) -> None:
        if isinstance(target, ast.Name) and value:
            self._values[target.id] = value

    def _value_of(self, node: ast.expr) -> ast.expr:
        return self._values.get(node.id, node) if isinstance(node, ast.Name) and self._bindings[node.id] == 1 else node

    def _is_own(self, node: ast.expr) -> bool:
        """An object that the plugin has made, so that changing it changes no other module."""
        value = self._value_of(node)
        is_constructed = isinstance(value, ast.Call) and self._is_one_of(value.func, _CONSTRUCTORS)
        return is_constructed or isinstance(value, _CONTAINERS) or self._is_text(value)

    def _is_text(self, node: ast.expr) -> bool:
        """A constant, a file that is being read, or what their methods return."""
        value = self._value_of(node)
        if not isinstance(value, ast.Call):
            return isinstance(value, ast.Constant | ast.JoinedStr)
        return self._opens_to_read(value) or (isinstance(value.func, ast.Attribute) and self._is_text(value.func.value))

    def _opens_to_read(self, call: ast.Call) -> bool:
        modes = [*call.args[1:2], *(keyword.value for keyword in call.keywords if keyword.arg in ("mode", None))]
        only_reads = all(isinstance(mode, ast.Constant) and mode.value in ("r", "rt", "rb") for mode in modes)
        return only_reads and self._is_one_of(call.func, ["builtins.open"])

    def _check_call(self, callee: ast.expr) -> None:
        self.registers_dataset |= self._is_one_of(callee, _REGISTER_DATASET)
        name = ast.unparse(callee)
        is_own_method = isinstance(callee, ast.Attribute) and self._is_own(callee.value)
        # `_run` has checked the bases that `super` leads to.
        if is_own_method or self._is_one_of(callee, _CALLS) or (self._running and name == "super().__init__"):
            return
        if name not in self._defined or self._bindings[name] > 1:
            raise self._opaque(callee)
        if (definition := self._defined[name]) not in self._running:
            self._run(definition)

    def _run(self, definition: _Definition) -> None:
        """Visits what a call of the plugin's own function or class runs."""
        self._running.append(definition)
        if isinstance(definition, ast.ClassDef):
            for base in definition.bases:
                self._check_call(base)
            for method in _methods(definition, "__new__", "__init__", "__post_init__"):
                self._run(method)
        else:
            self._bindings.update(node.arg for node in ast.walk(definition.args) if isinstance(node, ast.arg))
            self._visit_all(definition.body)
        self._running.pop()

    def _check_import(self, node: ast.stmt, module: str) -> None:
        package = module.partition(".")[0]
        if (neighbour := self._folder / f"{module}.py").is_file():
            self.neighbours.add(neighbour)
        elif package not in _LIBRARIES or (self._folder / package / "__init__.py").is_file():
            raise self._opaque(node)

    def _bind_import(self, name: str, target: str) -> None:
        self._bindings[name] += self._imported.get(name) != target
        self._imported[name] = target

    def _is_one_of(self, node: ast.expr, patterns: list[str]) -> bool:
        """By its full name, such as `swift.rewards.orms`."""
        first, dot, rest = ast.unparse(node).partition(".")
        if first in self._imported and self._bindings[first] == 1:
            name = self._imported[first] + dot + rest
        elif hasattr(builtins, first) and not self._bindings[first]:
            name = f"builtins.{first}{dot}{rest}"
        else:
            return False
        return name.replace(".", "").isidentifier() and any(fnmatchcase(name, pattern) for pattern in patterns)

    def _visit_all(self, nodes: Iterable[ast.AST]) -> None:
        for node in nodes:
            self.visit(node)

    def _opaque(self, node: ast.stmt | ast.expr) -> OpaquePluginError:
        code = ast.unparse(node).partition("\n")[0][:80]
        return OpaquePluginError(f"line {node.lineno} of {self._path} has `{code}`")


def _methods(definition: ast.ClassDef, *names: str) -> list[_Function]:
    return [node for node in definition.body if isinstance(node, _Function) and node.name in names]
