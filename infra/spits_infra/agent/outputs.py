"""Finds the job's outputs on the head: all that it created under `files_root`, declared or not."""

import mmap
import os
import stat
from pathlib import Path

from msgspec.structs import asdict

from spits.bundling.inputs import describe_file
from spits.committer.commit_log import read_appended_paths
from spits.store.segments import SegmentLog
from spits.task_files.receiver import BLOB_DIRECTORY_NAME
from spits_infra.agent.paths import InstancePaths
from spits_infra.run_spec import CloudRunSpec, OutputFile


def collect_output_files(run_spec: CloudRunSpec, paths: InstancePaths) -> list[OutputFile]:
    """Describe every file but the unchanged inputs, after restoring the client's paths in it."""
    unchanged_inputs = set()
    for manifest in run_spec.inputs:
        input_path = paths.map_client_path(run_spec.cwd, manifest.path)
        for file in manifest.files:
            path = file.resolve_path(input_path)
            if file.matches_file(path):
                unchanged_inputs.add(path.resolve())
    output_paths = [
        path
        for path in sorted(paths.files_root.rglob("*"))
        if path.is_file() and (path.is_symlink() or path.resolve() not in unchanged_inputs)
    ]
    for path in output_paths:
        if not path.is_symlink():
            restore_client_paths(path, paths.files_root)
    return [
        OutputFile(
            **asdict(describe_file(path, paths.files_root)), mode=stat.S_IMODE(path.stat().st_mode)
        )
        for path in output_paths
    ]


def restore_client_paths(path: Path, files_root: Path) -> None:
    """Remove `files_root` from the paths in a text file.

    A binary file is left unchanged, because its offsets would shift.
    """
    prefix = os.fsencode(files_root)
    if not path.stat().st_size:
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if content.find(b"\0") >= 0 or content.find(prefix) < 0:
            return
    temp_path = path.with_name(f".spits-{os.urandom(8).hex()}")
    try:
        with path.open("rb") as source, temp_path.open("wb") as target:
            for line in source:
                line.decode()  # raises if the file is not UTF-8
                target.write(line.replace(prefix, b""))
        temp_path.chmod(stat.S_IMODE(path.stat().st_mode))
        temp_path.replace(path)
    except UnicodeDecodeError:
        temp_path.unlink()


def list_appended_files(paths: InstancePaths) -> list[bytes]:
    """Return the names of the files that the job appended to without having truncated them."""
    if paths.clears_outputs_marker.exists():
        return []
    appended_paths = set(read_appended_paths(paths.run_directory))
    if (paths.run_directory / BLOB_DIRECTORY_NAME).exists():
        first_change_kinds: dict[bytes, str] = {}
        for record in SegmentLog(paths.run_directory / "journal").iter_records():
            for change in record.files or ():
                first_change_kinds.setdefault(change.path, change.kind)
        appended_paths |= {path for path, kind in first_change_kinds.items() if kind == "append"}
        appended_paths -= {path for path, kind in first_change_kinds.items() if kind != "append"}
    prefix = os.fsencode(paths.files_root) + b"/"
    return sorted(path.removeprefix(prefix) for path in appended_paths)


def list_links(paths: InstancePaths) -> list[tuple[bytes, bytes]]:
    """Return the name and the client's target of each symbolic link that resolves to no file."""
    prefix = os.fsencode(paths.files_root)
    return [
        (_get_output_name(path, paths), os.fsencode(path.readlink()).removeprefix(prefix))
        for path in sorted(paths.files_root.rglob("*"))
        if path.is_symlink() and not path.is_file()
    ]


def list_empty_directories(run_spec: CloudRunSpec, paths: InstancePaths) -> list[bytes]:
    """Return the names of the empty directories, other than those that the agent created."""
    agent_paths = [
        paths.map_client_path(run_spec.cwd),
        *(paths.map_client_path(run_spec.cwd, manifest.path) for manifest in run_spec.inputs),
        *(paths.map_client_path(os.fsdecode(directory)) for directory in run_spec.directories),
    ]
    excluded_paths = {path.resolve() for path in agent_paths}
    return [
        _get_output_name(path, paths)
        for path in sorted(paths.files_root.rglob("*"))
        if path.is_dir(follow_symlinks=False)
        and not any(path.iterdir())
        and path.resolve() not in excluded_paths
    ]


def _get_output_name(path: Path, paths: InstancePaths) -> bytes:
    return os.fsencode(path.relative_to(paths.files_root))
