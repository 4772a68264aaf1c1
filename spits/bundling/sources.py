"""Collects the user's Python files that a job needs. Installed packages are not sent."""

import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

from msgspec import Struct

from spits.bundling.fingerprint import compute_fingerprint
from spits.bundling.source_analysis import get_outline
from spits.store.file_io import open_private

SPITS_PACKAGES = frozenset(
    {"spits", "spits_apps", "spits_infra", "spits_lambda", "spits_optimizer"}
)


class SourceRoot(Struct, frozen=True):
    """Files below one entry of sys.path, by their relative names."""

    path: str
    files: dict[str, bytes]

    def list_changed_files(self, include_missing: bool) -> list[Path]:
        """Return the files whose originals on this host differ, or optionally are missing."""
        changed_paths = []
        for name, content in self.files.items():
            path = Path(self.path, name)
            is_changed = (
                path.read_bytes() != content if os.access(path, os.R_OK) else include_missing
            )
            if is_changed:
                changed_paths.append(path)
        return changed_paths

    def get_module_files(self) -> dict[str, str]:
        """Map each module's name to its file."""
        return {
            file.removesuffix(".py").removesuffix("/__init__").replace("/", "."): file
            for file in self.files
        }

    def write_files(self, directory: Path) -> None:
        for name, content in self.files.items():
            copy = directory / name
            if not (copy.exists() and copy.read_bytes() == content):
                for parent in reversed(Path(directory.name, name).parents):
                    (directory.parent / parent).mkdir(mode=0o700, exist_ok=True)
                with open(copy, "wb", opener=open_private) as file:
                    file.write(content)


def list_user_roots() -> list[Path]:
    """Return the directories of sys.path that are not those of Python or installed packages."""
    installed = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib", "scripts")]
    installed += [*site.getsitepackages(), site.getusersitepackages()]
    installed_roots = [Path(path).resolve() for path in installed]
    roots = dict.fromkeys(Path(entry).resolve() for entry in sys.path)
    return [
        root
        for root in roots
        if root.is_dir()
        and os.access(root, os.R_OK)
        and not any(map(root.is_relative_to, installed_roots))
    ]


def collect_sources(modules: Iterable[str], entry: Path | None) -> list[SourceRoot]:
    """Return the user's files among `modules`, `entry` and all that they import, even lazily."""
    top_level_names_by_root = {
        root: {name.removesuffix(".py") for name in os.listdir(root)} for root in list_user_roots()
    }
    files_by_root: dict[Path, dict[str, bytes]] = {root: {} for root in top_level_names_by_root}
    pending_names, visited_names, visited_paths = list(modules), set[str](), set[Path]()

    def add_file(root: Path, path: Path) -> None:
        files, name = files_by_root.setdefault(root, {}), str(path.relative_to(root))
        if name not in files:
            files[name] = path.read_bytes()
            pending_names.extend(get_outline(files[name]).imports)

    if entry:
        add_file(entry.parent, entry)
    while pending_names:
        name = pending_names.pop()
        top_level_name = name.partition(".")[0]
        if (
            name in visited_names
            or top_level_name == "__main__"
            or top_level_name in SPITS_PACKAGES
        ):
            continue
        visited_names.add(name)
        for root, top_level_names in top_level_names_by_root.items():
            if top_level_name in top_level_names and (path := _find_module_or_package(name, root)):
                if path not in visited_paths:
                    visited_paths.add(path)
                    for source_path in _list_source_files(path):
                        add_file(root, source_path)
                break
    return [
        SourceRoot(str(root), dict(sorted(files.items())))
        for root, files in files_by_root.items()
        if files
    ]


def iter_loaded_modules(roots: list[SourceRoot]) -> Iterator[tuple[ModuleType, bytes]]:
    """Yield each of these files that this process has imported, as its module and its source."""
    sources = {Path(root.path, name): text for root in roots for name, text in root.files.items()}
    file_names = {path.name for path in sources}
    for name, module in list(sys.modules.items()):
        values = getattr(module, "__dict__", {})
        file = values.get("__file__")
        if name == "__main__" or values.get("__name__") != name or not isinstance(file, str):
            continue
        if os.path.basename(file) in file_names and (source := sources.get(Path(file).resolve())):
            yield module, source


def get_cached_copy(root: SourceRoot) -> str:
    """Return a directory of this host's cache that holds the files of `root`."""
    from spits.bundling.cache import lock_cache_entry

    with lock_cache_entry(f"code-{compute_fingerprint(root.files)}") as directory:
        root.write_files(directory)
    return str(directory)


def _find_module_or_package(module: str, root: Path) -> Path | None:
    """Return the outermost package that contains `module`, or else the module's file."""
    base = root
    for part in module.split("."):
        base = base / part
        if (base / "__init__.py").is_file():
            return base
        if (file := base.with_name(f"{part}.py")).is_file():
            return file
    return None


def _list_source_files(path: Path) -> list[Path]:
    """Return a package's files, or none if it has compiled parts and so must be installed."""
    if path.is_file():
        return [path]
    if next(path.rglob("*.so"), None):
        return []
    return [file for file in path.rglob("*.py") if file.is_file()]


def list_reachable_sources(
    roots: list[SourceRoot], module_names: Iterable[str], entry: Path | None
) -> list[bytes]:
    """Return the sources of `entry` and the named modules' packages, and of all they import."""
    packages: dict[str, list[bytes]] = {}
    for root in roots:
        for name, source in root.files.items():
            packages.setdefault(name.partition("/")[0].removesuffix(".py"), []).append(source)
    pending, reachable = [*module_names, *([entry.stem] if entry else [])], []
    while pending:
        sources = packages.pop(pending.pop().partition(".")[0], [])
        reachable += sources
        pending += list_imports(sources)
    return reachable


def list_imports(files: Iterable[bytes]) -> set[str]:
    """Return the imported modules, and the qualified names imported from them."""
    return {name for source in files for name in get_outline(source).imports}


def uses_global_random(files: Iterable[bytes]) -> bool:
    """Return True if any of these sources may draw from the global generator of `random`."""
    return any(get_outline(source).uses_global_random for source in files)
