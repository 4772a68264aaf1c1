"""Downloads a run's outputs, result and reports to the client."""

import contextlib
import logging
import os
import socket
import stat
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import msgspec

from spits.bundling.inputs import compute_file_digest
from spits.errors import SpitsError, UsageError
from spits.serialization import decode_batch
from spits.units import format_count
from spits_infra.client.runs import CloudRun, RunSnapshot
from spits_infra.object_store import run_in_threads
from spits_infra.path_mapping import map_encoded_paths_to_client
from spits_infra.run_spec import (
    DEFAULT_FILE_MODE,
    CloudRunSpec,
    HeadStatus,
    ObjectKeys,
    OutputFile,
    decode_cloud_document,
)

ConflictPolicy = Literal["fail", "back up", "overwrite"]
"""How to handle an existing file at an output's path, which may contain the user's data."""

_log = logging.getLogger("spits")


def download_outputs(
    run: CloudRun,
    snapshot: RunSnapshot,
    output_directory: Path | None,
    conflict_policy: ConflictPolicy,
) -> list[Path]:
    """Download the job's output files, and return their paths.

    Without `output_directory`, they go to their original paths on the host that submitted the run,
    and into the working directory on any other.
    """
    head_status, run_spec = snapshot.head_status, run.spec
    if head_status is None:
        return []
    is_submitting_host = run_spec.client_host == socket.gethostname()
    if output_directory is None and not (is_submitting_host and os.path.isdir(run_spec.cwd)):
        output_directory = Path()
    paths_by_name = _choose_output_paths(head_status, run_spec, output_directory)
    outputs = {paths_by_name[file.name]: file for file in head_status.outputs}
    missing_outputs = {
        path.resolve(): file
        for path, file in outputs.items()
        if not (file.matches_file(path) or path.is_char_device())
    }
    missing_links = {
        paths_by_name[name]: Path(os.fsdecode(target))
        for name, target in head_status.links
        if not _is_link_to(paths_by_name[name], target)
    }

    checker = _OverwriteChecker(run, head_status, uses_original_paths=output_directory is None)
    for path in (*missing_outputs, *missing_links):
        if not os.path.lexists(path):
            continue
        output = missing_outputs.get(path)
        if output and (conflict_policy == "overwrite" or checker.can_overwrite(path, output)):
            continue
        if conflict_policy == "fail":
            raise UsageError(
                f"{path} exists, and is not from this run. The outputs remain in the bucket: "
                f"{run.format_command('fetch')}, with -o DIR or --overwrite."
            )
        backup_path = back_up_file(path, run.id)
        _log.warning("The job also wrote %s. Your file was renamed to %s.", path, backup_path)

    corrupt_keys = _download_files(run, missing_outputs)
    for path, file in outputs.items():
        if file.mode != DEFAULT_FILE_MODE and path.is_file():
            _apply_file_mode(path, file.mode)
    for name in head_status.empty_directories:
        with contextlib.suppress(FileExistsError):  # an empty directory never replaces a file
            paths_by_name[name].mkdir(parents=True)
    for path, target in missing_links.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(target)
    if corrupt_keys:
        raise SpitsError(
            f"{format_count(len(corrupt_keys), 'output')} changed during or after the upload, such "
            f"as {run.account.bucket.get_url(min(corrupt_keys))}. The others were fetched."
        )
    return list(outputs)


def download_reports(run: CloudRun, snapshot: RunSnapshot, report_directory: Path) -> Path:
    """Write the summary, the failed tasks, the value of finish() and the fleet's report.

    Returns the path of the fleet's report.
    """
    from spits_optimizer.report.pages import render_fleet_page

    bucket, keys = run.account.bucket, run.spec.keys
    report_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    summary_json = msgspec.json.encode(run.build_summary(snapshot))
    (report_directory / "summary.json").write_bytes(summary_json + b"\n")
    if failures := bucket.read_if_exists(keys.get_artifact_key("failed.jsonl")):
        (report_directory / "failed.jsonl").write_bytes(failures)
    else:
        (report_directory / "failed.jsonl").unlink(missing_ok=True)
    result_key = keys.get_artifact_key("result.pickle")
    if snapshot.status.result is not None and (content := bucket.read_if_exists(result_key)):
        assert snapshot.head_status
        files_root = snapshot.head_status.files_root
        encoded = map_encoded_paths_to_client(decode_batch([content])[0], files_root)
        pickled = encoded if isinstance(encoded, bytes) else encoded[0]
        (report_directory / "finish.pickle").write_bytes(pickled)
    report_path = report_directory / "report.html"
    report_html = render_fleet_page(run.id, run.state_store.read_history())
    report_path.write_text(report_html, encoding="utf-8")
    return report_path


def stream_stdout(run: CloudRun, write: Callable[[bytes], object]) -> None:
    """Pass what the job printed on the head to `write`, in chunks."""
    for info in run.account.bucket.list_objects(run.spec.keys.get_artifact_key("stdout")):
        for chunk in run.account.bucket.iter_chunks(info.key):
            write(chunk)


def read_encoded_result(run: CloudRun) -> bytes:
    return run.account.bucket.read_object(run.spec.keys.get_artifact_key("result.pickle"))


def back_up_file(path: Path, run_id: str) -> Path:
    """Rename `path` to an unused backup name, and return that."""
    base_name = f"{path.name}.before-{run_id}"
    backup_path, copy_number = path.with_name(base_name), 1
    while os.path.lexists(backup_path):
        copy_number += 1
        backup_path = path.with_name(f"{base_name}-{copy_number}")
    return path.rename(backup_path)


class _OverwriteChecker:
    """Decides whether an output may replace an existing file without a backup."""

    def __init__(self, run: CloudRun, head_status: HeadStatus, uses_original_paths: bool) -> None:
        self._run = run
        self._appended_files = head_status.appended_files
        self._uses_original_paths = uses_original_paths
        self._previous_outputs = _list_previous_attempt_outputs(run)

    def can_overwrite(self, path: Path, output: OutputFile) -> bool:
        """Raises UsageError if `output` holds only what the job appended to the file at `path`."""
        if any(previous.matches_file(path) for previous in self._previous_outputs[output.name]):
            return True
        original_path = output.resolve_path(Path("/"))
        if self._uses_original_paths and self._is_unchanged_input(original_path):
            return True
        if output.name in self._appended_files and path.stat().st_size:
            raise UsageError(
                f"The job appended to {path}, but the head did not have the content of that "
                "file, so its version holds only the new part. Nothing was overwritten. To get "
                f"the outputs in another directory: {self._run.format_command('fetch')} -o DIR"
            )
        return self._uses_original_paths and self._is_stale_output(original_path)

    def _is_unchanged_input(self, path: Path) -> bool:
        """Return True for an input file that is identical to the copy that the head received."""
        run_spec = self._run.spec
        return any(
            file.resolve_path(Path(run_spec.cwd, manifest.path)) == path and file.matches_file(path)
            for manifest in run_spec.inputs
            for file in manifest.files
        )

    def _is_stale_output(self, path: Path) -> bool:
        """Return True for a file in a declared output that is older than the run."""
        run_spec = self._run.spec
        is_declared = any(
            path.is_relative_to(os.path.normpath(output)) for output in run_spec.outputs
        )
        return is_declared and path.stat().st_mtime < run_spec.created_at


def _list_previous_attempt_outputs(run: CloudRun) -> defaultdict[bytes, list[OutputFile]]:
    """Return, by name, the outputs of the attempts that finished with allowed failures."""
    outputs = defaultdict(list)
    for attempt in range(1, run.spec.attempt):
        if content := run.account.bucket.read_if_exists(ObjectKeys(run.id, attempt).head_status):
            for file in decode_cloud_document(HeadStatus, content).outputs:
                outputs[file.name].append(file)
    return outputs


def _download_files(run: CloudRun, outputs: dict[Path, OutputFile]) -> list[str]:
    """Download `outputs`. Delete those with a wrong digest, and return their keys."""
    corrupt_keys = []

    def download_output(path: Path) -> None:
        file = outputs[path]
        key = run.spec.keys.get_output_key(file)
        run.account.bucket.download_file(key, path, file.mtime_ns)
        if compute_file_digest(path) != file.digest:
            path.unlink()
            corrupt_keys.append(key)

    run_in_threads(download_output, outputs)
    return corrupt_keys


def _apply_file_mode(path: Path, mode: int) -> None:
    """Apply `mode` to a new file, without granting access that the user's umask has denied."""
    current_mode = stat.S_IMODE(path.stat().st_mode)
    execute_bits = (current_mode & 0o444) >> 2  # for whoever may read
    with contextlib.suppress(OSError):  # some file systems have no modes
        path.chmod(mode & (current_mode | execute_bits))


def _is_link_to(path: Path, target: bytes) -> bool:
    return path.is_symlink() and os.fsencode(path.readlink()) == target


def _choose_output_paths(
    head_status: HeadStatus, run_spec: CloudRunSpec, output_directory: Path | None
) -> dict[bytes, Path]:
    """Map the name of each output file, empty directory and link to its destination.

    Without `output_directory` that is its original path. Otherwise it is a short relative path, or
    the full path if short ones would collide.
    """
    names = [file.name for file in head_status.outputs] + head_status.empty_directories
    names += [name for name, _ in head_status.links]
    original_paths = {name: Path("/", os.fsdecode(name)) for name in names}
    if output_directory is None:
        return original_paths
    short_paths = {
        name: output_directory / _shorten_path(path, run_spec)
        for name, path in original_paths.items()
    }
    if len(set(short_paths.values())) == len(short_paths):
        return short_paths
    return {name: output_directory / path.relative_to("/") for name, path in original_paths.items()}


def _shorten_path(path: Path, run_spec: CloudRunSpec) -> Path:
    """Make `path` relative to the run's working directory, or to a declared output's parent."""
    output_parents = (Path(os.path.normpath(output)).parent for output in run_spec.outputs)
    for base in (Path(run_spec.cwd), *output_parents):
        if path.is_relative_to(base):
            return path.relative_to(base)
    return path.relative_to("/")
