"""The output directory and its five SEG-Y sections, which are renamed only when complete."""

import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from spits import UsageError
from spits.file_lock import acquire_exclusive_lock
from spits_apps.ncrs.line import SeismicLine
from spits_apps.ncrs.segy import BinField
from spits_apps.ncrs.types import Float32Array, Float64Array
from spits_apps.ncrs.writer import build_stacked_header, create_segy_file

SECTION_DESCRIPTIONS = {
    "stack": "Stack, in the input's amplitude",
    "coherence": "Coherence: semblance, from 0 to 1",
    "velocity": "Stacking velocity in m/s",
    "angle": "Emergence angle in degrees",
    "curvature": "Curvature of the normal wave in 1/m",
}
PLOT_FILE_NAME = "sections.png"

# stack.sgy is published last, so that its presence implies that all files are complete.
_FILE_NAMES = [PLOT_FILE_NAME, *(f"{name}.sgy" for name in reversed(SECTION_DESCRIPTIONS))]
_TEXT_HEADER_FOOTER = {39: "SEG Y REV1", 40: "END TEXTUAL HEADER"}
_STACKED_BINARY_HEADER = {BinField.SortingCode: 4, BinField.EnsembleFold: 1}

# Long enough for a lock holder that has just been killed, or is only validating the directory.
_LOCK_TIMEOUT_SECONDS = 0.3


class DirectoryLock:
    """An exclusive lock on an output directory, so that only one run writes to it.

    It is held until it is released or garbage-collected, or its process exits. The lock is on the
    directory itself, so no lock file remains.
    """

    def __init__(self, directory: Path) -> None:
        descriptor = os.open(directory, os.O_RDONLY)
        self.release = weakref.finalize(self, os.close, descriptor)
        try:
            is_acquired = acquire_exclusive_lock(descriptor, _LOCK_TIMEOUT_SECONDS)
        except OSError:  # a file system without locks must still accept one run's output
            return
        if not is_acquired:
            self.release()
            raise UsageError(
                f"{directory}: another run is writing to it; "
                "wait for that run, or choose another -o."
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def validate_output_directory(directory: Path, input_path: Path) -> None:
    """Raise UsageError if `directory` is unwritable or locked, or would overwrite `input_path`."""
    nearest_existing = next(
        path for path in (directory, *directory.parents) if os.path.lexists(path)
    )
    if not nearest_existing.is_dir() or not os.access(
        nearest_existing, os.R_OK | os.W_OK | os.X_OK
    ):
        raise UsageError(f"{nearest_existing}: it is not a writable directory; choose another -o.")
    if nearest_existing == directory:
        DirectoryLock(directory).release()
    output_paths = []
    for name in _FILE_NAMES:
        output_paths += [directory / name, _get_partial_path(directory / name)]
    for path in output_paths:
        if path.is_dir():
            raise UsageError(f"{path}: this output file's path is a directory; choose another -o.")
        if path.exists() and path.samefile(input_path):
            raise UsageError(f"{path}: the output would replace the input; choose another -o.")


def _get_partial_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")


class SectionWriter:
    """Recreates the section files, and fills them in any order, one trace in memory at a time.

    The directory is locked until `publish_files` is called or this object is garbage-collected.
    """

    def __init__(
        self,
        directory: Path,
        line: SeismicLine,
        midpoints: range,
        samples: range,
        settings: list[str],
    ) -> None:
        self.directory = directory
        self.plot_path = _get_partial_path(directory / PLOT_FILE_NAME)
        directory.mkdir(parents=True, exist_ok=True)
        self._lock = DirectoryLock(directory)
        for name in reversed(_FILE_NAMES):
            (directory / name).unlink(missing_ok=True)
            _get_partial_path(directory / name).unlink(missing_ok=True)
        self._files: dict[str, Any] = {}
        for name, description in SECTION_DESCRIPTIONS.items():
            file = self._files[name] = create_segy_file(
                _get_partial_path(directory / f"{name}.sgy"),
                trace_count=len(midpoints),
                sample_count=len(samples),
                interval_us=line.interval_us,
                fold=1,
                is_in_feet=line.is_in_feet,
                text_lines=dict(enumerate([description, *settings], 1)) | _TEXT_HEADER_FOOTER,
            )
            file.bin = _STACKED_BINARY_HEADER
        zero_trace = np.zeros(len(samples), np.float32)
        for row, midpoint in enumerate(midpoints):
            header = build_stacked_header(line, midpoint, samples, row)
            for file in self._files.values():
                file.header[row], file.trace[row] = header, zero_trace

    def write_samples(
        self, row: int, start_sample: int, values: Mapping[str, Float64Array]
    ) -> None:
        for name, file in self._files.items():
            trace = file.trace[row]
            trace[start_sample : start_sample + len(values[name])] = values[name]
            file.trace[row] = trace

    def read_decimated(self, rows: range, sample_step: int) -> dict[str, Float32Array]:
        """Return every `sample_step`-th sample of the traces `rows` of each section."""
        return {
            name: np.array([file.trace[row][::sample_step].copy() for row in rows])
            for name, file in self._files.items()
        }

    def publish_files(self) -> None:
        """Close and fsync the files, rename them to their final names, and release the lock."""
        for file in self._files.values():
            file.close()
        for name in _FILE_NAMES:
            with _get_partial_path(self.directory / name).open("rb") as partial_file:
                os.fsync(partial_file.fileno())
        for name in _FILE_NAMES:
            _get_partial_path(self.directory / name).replace(self.directory / name)
        self._lock.release()
