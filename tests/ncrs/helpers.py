"""Seismic files written byte by byte, independently of the reader, and helpers to stack them."""

from dataclasses import dataclass, replace

import numpy as np
import segyio

from spits_apps.ncrs.job import Ncrs
from spits_apps.ncrs.sections import SECTION_DESCRIPTIONS
from spits_apps.ncrs.synthetic import Plane, Survey

TRACE_HEADER_FIELDS = {
    "cdp": (21, "i4"),
    "trid": (29, "i2"),
    "offset": (37, "i4"),
    "scalco": (71, "i2"),
    "sx": (73, "i4"),
    "sy": (77, "i4"),
    "gx": (81, "i4"),
    "gy": (85, "i4"),
    "counit": (89, "i2"),
    "delrt": (109, "i2"),
    "ns": (115, "u2"),
    "dt": (117, "u2"),
    "weighting": (169, "i2"),
    "cdpx": (181, "i4"),
    "cdpy": (185, "i4"),
    "time_scalar": (215, "i2"),
}
BINARY_HEADER_FIELDS = {
    "interval": 3217,
    "samples": 3221,
    "format": 3225,
    "units": 3255,
    "extended": 3505,
}
SAMPLE_TYPES = {1: "u4", 2: "i4", 3: "i2", 5: "f4", 6: "f8", 8: "i1", 9: "i8"}
SAMPLE_TYPES |= {10: "u4", 11: "u2", 12: "u8", 16: "u1"}

SMALL_SURVEY = Survey(
    (Plane(250, 10),), midpoint_count=9, spacing=20, offsets=range(80, 880, 80), sample_count=160
)
QUICK_SEARCH = {"population": 8, "generations": 4}


@dataclass(frozen=True)
class TraceSet:
    """Samples, and trace header fields as scalars or per-trace arrays."""

    data: np.ndarray
    fields: dict

    @classmethod
    def from_survey(cls, survey=SMALL_SURVEY):
        """Generate `survey` with integer amplitudes, which every sample format stores exactly."""
        source, receiver, data = map(np.concatenate, zip(*survey.iter_gathers(), strict=True))
        cdp = 101 + np.arange(len(data)) // len(survey.offsets)
        fields = {"sx": source, "gx": receiver, "offset": receiver - source, "cdp": cdp}
        return cls(np.round(data * 1000), fields | {"dt": survey.interval_seconds * 1e6, "trid": 1})

    def __getitem__(self, name):
        return np.broadcast_to(self.fields.get(name, 0), len(self.data)).copy()

    def replace_fields(self, data=None, **fields):
        return TraceSet(self.data if data is None else data, self.fields | fields)

    def select_traces(self, rows):
        return replace(
            self, data=self.data[rows], fields={name: self[name][rows] for name in self.fields}
        )

    def write_file(self, path, *, su=False, order=">", **binary_header):
        trace_count, sample_count = self.data.shape
        binary_header = {
            "interval": int(self["dt"][0]),
            "samples": sample_count,
            "format": 5,
        } | binary_header
        binary_header.setdefault("units", 1)
        sample_dtype = np.dtype(order + SAMPLE_TYPES.get(binary_header["format"], "f4"))
        layout = {
            name: (order + type_code, byte - 1)
            for name, (byte, type_code) in TRACE_HEADER_FIELDS.items()
        }
        records = np.zeros(
            trace_count, np.dtype(layout | {"data": ((sample_dtype, sample_count), 240)})
        )
        for name, value in ({"ns": sample_count} | self.fields).items():
            records[name] = np.round(value)
        records["data"] = (
            encode_ibm_floats(self.data) if binary_header["format"] == 1 else self.data
        )
        file_header = bytearray(
            b"\x40" * 3200 + bytes(400) + b"\x40" * 3200 * binary_header.get("extended", 0)
        )
        for name, value in binary_header.items():
            byte_offset = BINARY_HEADER_FIELDS[name] - 1
            file_header[byte_offset : byte_offset + 2] = np.array(value, order + "u2").tobytes()
        path.write_bytes((b"" if su else file_header) + records.tobytes())
        return path


def encode_ibm_floats(values):
    """Encode `values` as a sign bit, a power of 16 in excess 64, and a 24-bit fraction."""
    power = np.ceil(np.frexp(values)[1] / 4).astype(int)
    fraction = (np.abs(values) / 16.0**power * 2**24).astype(int)
    return np.where(values == 0, 0, (values < 0) * 2**31 + (power + 64) * 2**24 + fraction)


def create_job(path, **options):
    return Ncrs(path, output=path.parent / "out", **options)


def compute_surfaces(path, **options):
    """Return the results of all tasks of a short search, to compare one file with another."""
    job = create_job(path, **QUICK_SEARCH | options)
    return np.concatenate([job.work(task) for task in job.tasks()])


def run_job_inline(job, tasks=None):
    """Run all stages of `job` in this process, and return its result."""
    job.begin()
    for task in job.tasks() if tasks is None else tasks:
        job.commit(task, job.work(task))
    return job.finish()


def read_sections(directory):
    sections = {}
    for name in SECTION_DESCRIPTIONS:
        with segyio.open(directory / f"{name}.sgy", ignore_geometry=True) as file:
            sections[name] = file.trace.raw[:]
    return sections


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}
