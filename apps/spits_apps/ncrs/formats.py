"""Detection of a SEG-Y or SU file's layout and byte order from its content.

segyio 1.9 is not used for reading. It returns wrong values for IBM floats that are not normalised,
cannot open SU traces of over 32,767 samples, and ignores most of SEG-Y revision 2.
"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from spits import UsageError

HEADER_BYTES = 240
IBM_FLOAT, IEEE_FLOAT = 1, 5

_TEXT_HEADER_BYTES, _FILE_HEADER_BYTES = 3200, 3600
_MAX_TEXT_HEADER_COUNT = 2**15
_SAMPLE_DTYPES = {
    IBM_FLOAT: "u4",
    2: "i4",
    3: "i2",
    IEEE_FLOAT: "f4",
    6: "f8",
    8: "i1",
    9: "i8",
    10: "u4",
    11: "u2",
    12: "u8",
    16: "u1",
}
_THREE_BYTE_CODES = (7, 15)
# Some little-endian writers swap the major and the minor number, as if they were one field.
_REVISIONS = {b"\1\0": 1, b"\0\1": 1, b"\2\0": 2, b"\0\2": 2, b"\2\1": 2, b"\1\2": 2}

# Each field's first byte (1-based, as in the standard) and its NumPy type code.
_TRACE_HEADER_FIELDS = {
    "sequence": (1, "i4"),
    "cdp": (21, "i4"),
    "identification_code": (29, "i2"),
    "offset": (37, "i4"),
    "scalar": (71, "i2"),
    "source_x": (73, "i4"),
    "source_y": (77, "i4"),
    "receiver_x": (81, "i4"),
    "receiver_y": (85, "i4"),
    "coordinate_units": (89, "i2"),
    "delay": (109, "i2"),
    "samples": (115, "u2"),
    "interval": (117, "u2"),
    "weighting": (169, "i2"),
    "cdp_x": (181, "i4"),
    "cdp_y": (185, "i4"),
    "time_scalar": (215, "i2"),
}
_FILE_HEADER_FIELDS = {
    "interval": (3217, "u2"),
    "samples": (3221, "u2"),
    "sample_format_code": (3225, "u2"),
    "units": (3255, "i2"),
    "fixed_length": (3503, "i2"),
    "text_headers": (3505, "i2"),
}
_REVISION_2_FIELDS = {
    "extended_samples": (3269, "u4"),
    "extended_interval": (3273, "f8"),
    "header_extensions": (3507, "u2"),
    "more_header_extensions": (3509, "u2"),
    "traces": (3513, "u8"),
    "start": (3521, "u8"),
    "trailers": (3529, "i4"),
}


@dataclass(frozen=True)
class FileFormat:
    """The layout of a seismic file. The defaults describe SU, which has no file header."""

    byte_order: str
    """`>` or `<`."""
    sample_count: int
    data_bytes: int
    """The total size of the traces, including their headers."""
    data_offset: int = 0
    sample_format_code: int = IEEE_FLOAT
    revision: int | None = None
    interval_us: float = 0
    """This and the following fields are zero if the file does not specify them."""
    measurement_system: int = 0
    declared_trace_count: int = 0
    has_fixed_length: bool = False

    @property
    def is_su(self) -> bool:
        return self.revision is None

    @property
    def header_dtype(self) -> np.dtype[np.void]:
        return _build_record_dtype(_TRACE_HEADER_FIELDS, self.byte_order, HEADER_BYTES)

    @property
    def sample_dtype(self) -> np.dtype[np.generic]:
        opaque_type = "V3" if self.sample_format_code in _THREE_BYTE_CODES else "V4"
        return np.dtype(self.byte_order + _SAMPLE_DTYPES.get(self.sample_format_code, opaque_type))

    @property
    def trace_bytes(self) -> int:
        return HEADER_BYTES + self.sample_count * self.sample_dtype.itemsize

    @property
    def trace_count(self) -> int:
        return self.data_bytes // self.trace_bytes


def detect_format(path: Path) -> FileFormat:
    """Return the format of the file at `path`, or raise UsageError if it is not supported."""
    try:
        file_bytes = path.stat().st_size
        if not path.is_file():
            raise UsageError("it is not a regular file; specify one SEG-Y or SU file.")
        with path.open("rb") as file:
            for iter_candidates in (_iter_segy_candidates, _iter_su_candidates):
                candidates = [
                    *iter_candidates(file, file_bytes, ">"),
                    *iter_candidates(file, file_bytes, "<"),
                ]
                matches = [candidate for candidate in candidates if _matches_file(file, candidate)]
                if matches:
                    # Both byte orders match some SU files, such as one with 1028 samples.
                    best_match = min(matches, key=lambda match: _count_header_bits(file, match))
                    _validate_sample_format(best_match)
                    return best_match
    except OSError as error:
        raise UsageError(f"it cannot be read ({error.strerror}).") from error
    if not file_bytes:
        raise UsageError("it is empty.")
    raise UsageError(
        f"its {file_bytes:,} bytes are not a whole number of equal SEG-Y or SU traces in either "
        "byte order; it is truncated, compressed or of another format, its traces differ in "
        "length, or its header gives the wrong number of samples."
    )


def _iter_su_candidates(file: BinaryIO, file_bytes: int, byte_order: str) -> Iterator[FileFormat]:
    yield FileFormat(byte_order, _read_trace_header(file, 0, byte_order)["samples"], file_bytes)


def _iter_segy_candidates(file: BinaryIO, file_bytes: int, byte_order: str) -> Iterator[FileFormat]:
    file_header = os.pread(file.fileno(), _FILE_HEADER_BYTES, 0).ljust(_FILE_HEADER_BYTES, b"\0")
    revision_bytes = file_header[3500:3502]
    revision = _REVISIONS.get(revision_bytes, 0)
    fields = _parse_fields(file_header, _FILE_HEADER_FIELDS, byte_order)
    # Before revision 2 these fields were unassigned, so they may contain anything.
    fields |= _parse_fields(
        file_header if revision == 2 else bytes(len(file_header)), _REVISION_2_FIELDS, byte_order
    )
    if fields["sample_format_code"] > 0xFF:
        return
    # Revision 2.0 counts extensions in four bytes; 2.1 reassigned the last two to the survey type.
    is_minor_revision_zero = 0 in revision_bytes
    has_extensions = fields["header_extensions"] or (
        is_minor_revision_zero and fields["more_header_extensions"]
    )
    if has_extensions and fields["sample_format_code"] in _SAMPLE_DTYPES:
        raise UsageError(
            "its traces have the header extensions of SEG-Y revision 2, which cannot be read; "
            "save it without them."
        )
    declared_offset = fields["start"] or _find_text_headers_end(file, fields["text_headers"])
    # Before revision 1 the text header count was unassigned, though some writers used it.
    data_offsets = [declared_offset] if revision else [declared_offset, _FILE_HEADER_BYTES]
    for data_offset in data_offsets:
        if data_offset is None or data_offset >= file_bytes:
            continue
        sample_count = fields["extended_samples"] or fields["samples"]
        yield FileFormat(
            byte_order,
            sample_count or _read_trace_header(file, data_offset, byte_order)["samples"],
            data_bytes=file_bytes - data_offset - _TEXT_HEADER_BYTES * max(fields["trailers"], 0),
            data_offset=data_offset,
            sample_format_code=fields["sample_format_code"],
            revision=revision,
            interval_us=fields["extended_interval"] or fields["interval"],
            measurement_system=fields["units"],
            declared_trace_count=fields["traces"],
            has_fixed_length=revision > 0 and fields["fixed_length"] == 1,
        )


def _find_text_headers_end(file: BinaryIO, header_count: int) -> int | None:
    """Return the byte offset after the extended text headers, or None if it cannot be found.

    A `header_count` of -1 means that the headers continue up to the stanza ((SEG: EndText)).
    """
    if header_count != -1:
        return _FILE_HEADER_BYTES + _TEXT_HEADER_BYTES * header_count if header_count >= 0 else None
    file.seek(_FILE_HEADER_BYTES)
    for _ in range(_MAX_TEXT_HEADER_COUNT):
        text = file.read(_TEXT_HEADER_BYTES)
        if any("endtext))" in text.decode(encoding).lower() for encoding in ("latin-1", "cp037")):
            return file.tell()
    return None


def _matches_file(file: BinaryIO, candidate: FileFormat) -> bool:
    if (
        not candidate.sample_count
        or candidate.data_bytes <= 0
        or candidate.data_bytes % candidate.trace_bytes
    ):
        return False
    first_count, last_count = (
        header["samples"] for header in _read_first_and_last_headers(file, candidate)
    )
    if candidate.is_su or candidate.sample_format_code not in _SAMPLE_DTYPES:
        return first_count == last_count == candidate.sample_count
    # A cropped SEG-Y file may keep a stale sample count in every trace header. If the count also
    # varies, the file size matches by coincidence, and the supposed last header is sample data.
    return first_count in (last_count, candidate.sample_count)


def _count_header_bits(file: BinaryIO, candidate: FileFormat) -> int:
    """Sum the bit lengths of header values, which are larger if read in the wrong byte order."""
    headers = _read_first_and_last_headers(file, candidate)
    return sum(value.bit_length() for header in headers for value in header.values())


def _validate_sample_format(file_format: FileFormat) -> None:
    if file_format.sample_format_code not in _SAMPLE_DTYPES:
        raise UsageError(
            f"its sample format code is {file_format.sample_format_code}, which cannot be read; "
            "save it with IBM (1) or IEEE (5) floats."
        )


def _read_first_and_last_headers(file: BinaryIO, candidate: FileFormat) -> list[dict[str, int]]:
    last_offset = candidate.data_offset + candidate.data_bytes - candidate.trace_bytes
    return [
        _read_trace_header(file, byte_offset, candidate.byte_order)
        for byte_offset in (candidate.data_offset, last_offset)
    ]


def _read_trace_header(file: BinaryIO, byte_offset: int, byte_order: str) -> dict[str, int]:
    header = os.pread(file.fileno(), HEADER_BYTES, byte_offset).ljust(HEADER_BYTES, b"\0")
    return _parse_fields(header, _TRACE_HEADER_FIELDS, byte_order)


def _parse_fields(
    header: bytes, field_layout: Mapping[str, tuple[int, str]], byte_order: str
) -> dict[str, int]:
    values = np.frombuffer(
        header, _build_record_dtype(field_layout, byte_order, len(header))
    ).item()
    return dict(zip(field_layout, values, strict=True))


def _build_record_dtype(
    field_layout: Mapping[str, tuple[int, str]], byte_order: str, record_bytes: int
) -> np.dtype[np.void]:
    formats = [byte_order + type_code for _, type_code in field_layout.values()]
    offsets = [first_byte - 1 for first_byte, _ in field_layout.values()]
    return np.dtype(
        {
            "names": list(field_layout),
            "formats": formats,
            "offsets": offsets,
            "itemsize": record_bytes,
        }
    )
