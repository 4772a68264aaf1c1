"""A slot's private copy of the launcher's directory tree, on a host that does not share it.

Paths are those of the launcher below a root of the slot's own. The slot runs in the copy of the
working directory, finds its inputs there, and whatever it writes there goes to the Committer.
"""

import contextlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from spits.bundling.bundle import Bundle
from spits.bundling.path_rewriting import PathRewriter
from spits.task_files.stubs import create_stub, supports_access_times
from spits.wire.messages import WorkspacePlan


class Workspace:
    def __init__(
        self, root: Path, bundle: Bundle, plan: WorkspacePlan, copies: Mapping[str, str]
    ) -> None:
        """`copies` are the cached copies of the inputs that this host does not have in place."""
        self.root = root
        self.private_paths = [Path(os.fsdecode(path)) for path in plan.unshared_paths]
        self.path_mapping: dict[str, str] = {}
        """From the inputs and outputs as the job names them, to their paths here."""
        self.launcher_directory = directory = Path(os.fsdecode(bundle.working_directory))
        copied_inputs = [_normalize_path(directory, path) for path in copies]
        self.has_own_directory = (
            directory in self.private_paths
            or plan.has_private_mount
            or any(path.is_relative_to(directory) for path in copied_inputs)
        )
        """Whether the slot runs in the copy of the working directory, and not in the original."""
        root.mkdir(parents=True)
        for name in plan.directories:
            self.map_path(Path(os.fsdecode(name))).mkdir(parents=True, exist_ok=True)
        self._add_outputs(bundle.outputs)
        self._add_inputs(bundle, copies)
        if self.has_own_directory:
            self.map_path(directory).mkdir(parents=True, exist_ok=True)
            if directory not in self.private_paths:
                self._link_shared_entries(directory, copied_inputs)
        self.stub_sizes: dict[str, int] = {}
        if plan.file_sizes and supports_access_times(root):
            self._add_stubs(plan.file_sizes)
        absolute_paths = {k: v for k, v in self.path_mapping.items() if os.path.isabs(k)}
        self.to_workspace = PathRewriter(absolute_paths)
        self.to_launcher = PathRewriter({str(root): ""})

    @property
    def working_directory(self) -> Path:
        directory = self.launcher_directory
        return self.map_path(directory) if self.has_own_directory else directory

    def map_path(self, launcher_path: Path) -> Path:
        return self.root / os.path.normpath(launcher_path).lstrip("/")

    def is_private(self, launcher_path: Path) -> bool:
        return any(map(launcher_path.is_relative_to, self.private_paths))

    def create_parent(self, path: str) -> None:
        """Create the parent directory of `path` in the workspace.

        The launcher may have a directory that is not mirrored here.
        """
        if path.startswith(f"{self.root}/"):
            with contextlib.suppress(OSError):  # opening the file reports it
                os.makedirs(os.path.dirname(path), exist_ok=True)

    def _add_outputs(self, outputs: Iterable[str]) -> None:
        for output in outputs:
            if self.is_private(Path(output)):
                self.path_mapping[output] = str(path := self.map_path(Path(output)))
                path.parent.mkdir(parents=True, exist_ok=True)

    def _add_inputs(self, bundle: Bundle, copies: Mapping[str, str]) -> None:
        for record in bundle.inputs:
            original = _normalize_path(self.launcher_directory, record.path)
            source, target = Path(copies.get(record.path, original)), self.map_path(original)
            is_replaced = record.path in copies or self.is_private(original)
            if is_replaced:
                self.path_mapping[record.path] = str(target)
            elif self.launcher_directory not in self.private_paths:
                continue
            if not record.files:
                target.mkdir(parents=True, exist_ok=True)
            for file in record.files:
                _link_file(
                    file.resolve_path(source), file.resolve_path(target), may_hard_link=is_replaced
                )

    def _add_stubs(self, file_sizes: Mapping[bytes, int]) -> None:
        for name, size_bytes in file_sizes.items():
            path = self.map_path(Path(os.fsdecode(name)))
            if path.parent.is_dir() and not os.path.lexists(path):
                create_stub(path, size_bytes)
                self.stub_sizes[str(path)] = size_bytes

    def _link_shared_entries(self, directory: Path, copied_inputs: list[Path]) -> None:
        """Make the rest of a shared directory visible, and write through to it."""
        for entry in directory.iterdir():
            mapped = self.map_path(entry)
            if entry in self.private_paths or entry in copied_inputs:
                continue
            if any(path.is_relative_to(entry) for path in (*self.private_paths, *copied_inputs)):
                mapped.mkdir(exist_ok=True)
                self._link_shared_entries(entry, copied_inputs)
            elif not os.path.lexists(mapped):
                mapped.symlink_to(entry)


def _normalize_path(directory: Path, path: str) -> Path:
    return Path(os.path.normpath(directory / path))


def _link_file(source: Path, link: Path, may_hard_link: bool) -> None:
    """Create `link` as a hard link if possible, and otherwise as a symbolic link.

    A hard link is a plain file to `find` and `tar`, but needs one file system.
    """
    link.parent.mkdir(parents=True, exist_ok=True)
    if os.path.lexists(link):  # also part of another input
        return
    if may_hard_link:
        with contextlib.suppress(OSError):
            link.hardlink_to(source.resolve())
            return
    link.symlink_to(source)
