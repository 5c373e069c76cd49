"""Finds what our source uses of vLLM, so that the contract tests need no list that could fall behind it."""

import ast
from dataclasses import dataclass

_PACKAGES = ("vllm", "vllm_ascend")


@dataclass(frozen=True)
class Use:
    symbol: str
    place: str  # `file:function` or `file:Class`
    call: ast.Call | None

    def check(self, source):
        """That the symbol is there, and takes the arguments that it is called with."""
        is_callable = isinstance(source.find(self.symbol).node, ast.FunctionDef | ast.ClassDef)
        if self.call and is_callable:
            keywords = [keyword.arg for keyword in self.call.keywords]
            is_whole = all(keywords) and not any(isinstance(argument, ast.Starred) for argument in self.call.args)
            source.assert_binds(self.symbol, len(self.call.args), [*filter(None, keywords)], partial=not is_whole)


def uses_in(file, classes):
    """All that is imported from vLLM, with its attributes, and the attributes of its objects.

    `classes` gives an object's class by how its expression ends: `config` stands for `driver.config` too.
    """
    tree = ast.parse(file.read_text())
    imported = dict(_imports(tree))
    ours = {alias.name for node in tree.body if isinstance(node, ast.ImportFrom) for alias in node.names}

    def symbol_of(node):
        if isinstance(node, ast.Name):
            return imported.get(node.id)
        if isinstance(node, ast.Attribute) and (owner := class_of(node.value) or path_of(node.value)):
            return f"{owner}.{node.attr}"
        return None

    def path_of(node):
        """An imported name, or an instance of it that is made on the spot."""
        node = node.func if isinstance(node, ast.Call) else node
        return imported.get(node.id) if isinstance(node, ast.Name) else None

    def class_of(node):
        text = f".{ast.unparse(node)}"
        if text[1:] in ours:  # our module `worker`, say, and not vLLM's object
            return None
        return classes.get(max((end for end in classes if text.endswith(f".{end}")), key=len, default=None))

    calls = {node.func: node for node in ast.walk(tree) if isinstance(node, ast.Call)}
    return [
        Use(symbol, f"{file.stem}:{getattr(top, 'name', '')}", calls.get(node))
        for top in tree.body
        for node in ast.walk(top)
        if (symbol := symbol_of(node))
    ]


def keys_in(file, *functions):
    """The strings that these functions or classes write as keys of a dict, but for a dict put into another."""
    found = set()
    for name in functions:
        [function] = [node for node in ast.parse(file.read_text()).body if getattr(node, "name", None) == name]
        nested = {node.value for node in ast.walk(function) if _is_an_entry(node)}
        for node in set(ast.walk(function)) - nested:
            is_written = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
            keys = [node.slice] if is_written else node.keys if isinstance(node, ast.Dict) else []
            found |= {key.value for key in keys if isinstance(key, ast.Constant)}
    return found


def _is_an_entry(node):
    return isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Subscript)


def _imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and not node.level and node.module.partition(".")[0] in _PACKAGES:
            yield from ((alias.asname or alias.name, f"{node.module}:{alias.name}") for alias in node.names)
        elif isinstance(node, ast.Import):
            plain = [alias.name for alias in node.names if alias.name.partition(".")[0] in _PACKAGES]
            assert not plain, f"write `from ... import` for {plain}, or its uses go unchecked"
