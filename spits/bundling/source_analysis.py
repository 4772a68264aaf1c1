"""Static analysis of a source file: what it imports, and how it assigns its globals."""

import ast
import functools
import warnings
from collections import Counter
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

from spits.bundling.introspection import iter_code_objects

_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")
_RANDOM_CLASS_NAMES = ("Random", "SystemRandom")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class LazyInitializer(NamedTuple):
    guards: set[str]
    """The variables that it tests."""
    assigned_names: set[str]


class SourceOutline:
    """Each property is computed on first use. A syntax error is left for the import to report."""

    def __init__(self, source: bytes) -> None:
        self.source = source

    @functools.cached_property
    def _tree(self) -> ast.Module:
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse(self.source)
        except SyntaxError, ValueError:
            return ast.Module([], [])

    @functools.cached_property
    def _import_statements(self) -> list[ast.Import | ast.ImportFrom]:
        """Only statements are visited, which are a small part of the tree."""
        statements = []
        pending: list[ast.AST] = [self._tree]
        while pending:
            if isinstance(node := pending.pop(), ast.Import | ast.ImportFrom):
                statements.append(node)
            for block in _BLOCKS:
                pending += getattr(node, block, ())
        return statements

    @functools.cached_property
    def uses_global_random(self) -> bool:
        """Whether it uses anything of the module `random` other than the generator classes."""
        aliases = set()
        for statement in self._import_statements:
            if isinstance(statement, ast.Import):
                aliases |= {
                    alias.asname or alias.name
                    for alias in statement.names
                    if alias.name == "random"
                }
            elif statement.module == "random" and any(
                alias.name not in _RANDOM_CLASS_NAMES for alias in statement.names
            ):
                return True
        if not aliases:
            return False
        reference_count = class_reference_count = 0
        for node in ast.walk(self._tree):
            if isinstance(node, ast.Name):
                reference_count += node.id in aliases
            elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                class_reference_count += (
                    node.value.id in aliases and node.attr in _RANDOM_CLASS_NAMES
                )
        # An import without any reference may be there for another module, or for eval().
        return reference_count == 0 or reference_count > class_reference_count

    @functools.cached_property
    def imports(self) -> list[str]:
        """Modules, and the names that are imported from them, also inside functions."""
        names = []
        for statement in self._import_statements:
            if isinstance(statement, ast.Import):
                names += [alias.name for alias in statement.names]
            elif statement.module and not statement.level:
                names += [f"{statement.module}.{alias.name}" for alias in statement.names]
        return names

    @functools.cached_property
    def import_targets(self) -> set[str]:
        """The names that import statements bind."""
        aliases = (alias for statement in self._import_statements for alias in statement.names)
        return {alias.asname or alias.name.partition(".")[0] for alias in aliases}

    @functools.cached_property
    def assignments(self) -> dict[str, ast.expr]:
        """The expression of each global that the module's top level assigns exactly once."""
        statements = [s for s in self._tree.body if not isinstance(s, (*_FUNCTIONS, ast.ClassDef))]
        store_counts = Counter(name for s in statements for name in _iter_names(s, stored=True))
        expressions = {}
        for statement in statements:
            match statement:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                    if value and store_counts[name] == 1:
                        expressions[name] = value
        return expressions

    @functools.cached_property
    def assigned_attributes(self) -> set[str]:
        """The attribute names that occur as the target of an assignment."""
        attributes = (node for node in ast.walk(self._tree) if isinstance(node, ast.Attribute))
        return {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}

    @functools.cached_property
    def lazy_initializers(self) -> list[LazyInitializer]:
        """The functions that test a variable and then assign it."""
        initializers = []
        for function in (node for node in ast.walk(self._tree) if isinstance(node, _FUNCTIONS)):
            nodes = list(ast.walk(function))
            stored = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
            stored |= {
                node.attr
                for node in nodes
                if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            }
            tests = (node.test for node in nodes if isinstance(node, ast.If))
            guards = stored.intersection(
                n for test in tests for n in _iter_names(test, stored=False)
            )
            if guards:
                initializers.append(LazyInitializer(guards, stored))
        return initializers

    @functools.cached_property
    def code_objects(self) -> set[CodeType]:
        try:
            with warnings.catch_warnings(action="ignore"):
                return set(iter_code_objects(compile(self.source, "", "exec", dont_inherit=True)))
        except SyntaxError, ValueError:
            return set()

    @functools.cached_property
    def function_names(self) -> set[str]:
        return {code.co_qualname for code in self.code_objects}


@functools.lru_cache(maxsize=4096)
def get_outline(source: bytes) -> SourceOutline:
    return SourceOutline(source)


def list_called_names(expression: ast.expr) -> set[str]:
    """Return the last component of the name of each function that `expression` calls."""
    callees = (node.func for node in ast.walk(expression) if isinstance(node, ast.Call))
    return {getattr(callee, "attr", None) or getattr(callee, "id", "") for callee in callees}


def _iter_names(tree: ast.AST, stored: bool) -> Iterator[str]:
    """Yield the variables that `tree` assigns, or else the variables and attributes it reads."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) == stored:
            yield node.id
        elif isinstance(node, ast.Attribute) and not stored:
            yield node.attr
