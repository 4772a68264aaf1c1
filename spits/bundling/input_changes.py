"""Detects an input that changes during a run, before a result computed from it is journaled."""

import os
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from spits.bundling.inputs import InputFile, InputManifest
from spits.error_info import ErrorInfo

MAX_FILES_PER_CHECK = 256
"""This many files are checked after each batch. More than that are checked round-robin."""


def make_input_changed_error(path: Path, inputs: Sequence[InputManifest]) -> ErrorInfo:
    if sum(len(manifest.files) for manifest in inputs) <= MAX_FILES_PER_CHECK:
        remedy = "No result from since then was kept: put it back as it was, and resume."
        return ErrorInfo(f"The input {path} changed while the job ran. {remedy}")
    remedy = "Results from since then may have been kept, so start a new run."
    return ErrorInfo(
        f"The input {path} changed while the job ran. {remedy}", invalidates_journal=True
    )


class InputChangeDetector:
    def __init__(
        self, inputs: Sequence[InputManifest], copies: Mapping[str, str], working_directory: bytes
    ) -> None:
        self._inputs = inputs
        directory = Path(os.fsdecode(working_directory))
        files = (
            (file, file.resolve_path(directory / copies.get(manifest.path, manifest.path)))
            for manifest in inputs
            for file in manifest.files
        )
        self._files = deque((file, path, _read_file_stamp(path)) for file, path in files)

    def detect_change(self) -> ErrorInfo | None:
        """Return an error if an input changed.

        A new modification time counts, because the content may have been changed and restored.
        """
        for _ in range(min(len(self._files), MAX_FILES_PER_CHECK)):
            file, path, stamp = self._files[0]
            if (new_stamp := _read_file_stamp(path)) != stamp:
                if not (stamp and new_stamp and _has_same_content(file, path, stamp, new_stamp)):
                    return make_input_changed_error(path, self._inputs)
                self._files[0] = file, path, new_stamp
            self._files.rotate(-1)
        return None


class _FileStamp(NamedTuple):
    size: int
    mtime_ns: int
    ctime_ns: int
    link_count: int


def _read_file_stamp(path: Path) -> _FileStamp | None:
    try:
        stat = path.stat()
    except OSError:
        return None
    return _FileStamp(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_nlink)


def _has_same_content(file: InputFile, path: Path, old: _FileStamp, new: _FileStamp) -> bool:
    """Return True if a file whose stamp changed still has its content.

    A new ctime alone results from a hard link, a chmod, or an edit that restored the mtime.
    """
    is_linked_copy = new.link_count > 1 or new.link_count != old.link_count
    return old[:2] == new[:2] and (is_linked_copy or file.matches_file(path))
