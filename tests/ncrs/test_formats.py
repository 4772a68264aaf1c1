"""Tests of the reader on SU and the three SEG-Y revisions, with files written byte by byte."""

import struct

import numpy as np
import pytest
import segyio

from spits import UsageError
from spits_apps.ncrs.reader import read_headers, read_traces
from tests.ncrs.helpers import QUICK_SEARCH, SAMPLE_TYPES, TraceSet, create_job, run_job_inline

LINE = TraceSet.from_survey()
TRACE_INDEX = np.arange(len(LINE.data))
REVISION_1, REVISION_2, REVISION_2_1 = b"\1\0", b"\2\0", b"\2\1"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "line.sgy"


def patch_bytes(path, first_byte, value):
    """Overwrite the file from `first_byte`, which is 1-based as in the standard."""
    with path.open("r+b") as file:
        file.seek(first_byte - 1)
        file.write(value)


def read_amplitudes(path):
    headers = read_headers(path)
    return read_traces(path, headers.file_format, headers.trace_index, headers.is_weighted)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("code", [1, 2, 3, 5, 6, 8, 9])
def test_signed_samples_match_segyio(path, order, code):
    data = np.round(LINE.data / 50)
    LINE.replace_fields(data=data).write_file(path, format=code, order=order)
    with segyio.open(
        path, ignore_geometry=True, endian="big" if order == ">" else "little"
    ) as file:
        assert np.array_equal(file.trace.raw[:], data)
    assert np.array_equal(read_amplitudes(path), data)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("code", [10, 11, 12, 16])
def test_unsigned_samples_are_centred_with_a_note(path, order, code):
    step = 2.0 ** (8 * int(SAMPLE_TYPES[code][1]) - 8)
    data = np.round(LINE.data / 50) * step
    LINE.replace_fields(data=data + 128 * step).write_file(path, format=code, order=order)
    assert np.array_equal(read_amplitudes(path), data)
    assert "unsigned" in read_headers(path).notes[0]


@pytest.mark.parametrize(
    ("encoded", "value"),
    [(0xC276A000, -118.625), (0x42001000, 0.0625), (0x40000000, 0), (0x7FFFFFFF, 0)],
    ids=["normalised", "not normalised", "zero with an exponent", "too large"],
)
def test_an_ibm_float_has_its_exact_value(path, encoded, value):
    patch_bytes(LINE.write_file(path, format=1), 3841, struct.pack(">I", encoded))
    assert read_amplitudes(path)[0, 0] == value


def test_integers_are_scaled_by_their_weighting_factor_and_floats_are_not(path):
    stored = LINE.replace_fields(
        data=LINE.data * 2.0 ** (TRACE_INDEX % 5)[:, None], weighting=TRACE_INDEX % 5
    )
    assert np.array_equal(read_amplitudes(stored.write_file(path, format=2)), LINE.data)
    assert np.array_equal(read_amplitudes(stored.write_file(path, format=1)), stored.data)
    assert np.array_equal(
        read_amplitudes(LINE.replace_fields(weighting=9999).write_file(path, format=2)), LINE.data
    )
    assert "weighting factors of up to 9999" in create_job(path).plan.notes[0]


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(("su", "samples"), [(True, 40_000), (False, 65_535), (False, 70_000)])
def test_sample_count_may_exceed_int16(path, order, su, samples):
    data = np.arange(3.0 * samples).reshape(3, -1)
    uint16_count = samples if samples < 2**16 else 0
    LINE.select_traces(TRACE_INDEX[:3]).replace_fields(data=data, ns=uint16_count).write_file(
        path, su=su, order=order, samples=uint16_count
    )
    if not uint16_count:
        patch_bytes(path, 3269, struct.pack(order + "I", samples))
        patch_bytes(path, 3501, REVISION_2)
    assert np.array_equal(read_amplitudes(path), data)


def test_sample_count_may_be_only_in_trace_headers(path):
    assert np.array_equal(read_amplitudes(LINE.write_file(path, samples=0)), LINE.data)


@pytest.mark.parametrize("encoding", ["ascii", "cp037"])
def test_uncounted_text_headers_end_at_end_text_stanza(path, encoding):
    patch_bytes(LINE.write_file(path, extended=3), 3501, REVISION_1 + b"\0\1\xff\xff")
    patch_bytes(path, 3601 + 2 * 3200, "((SEG: EndText))".encode(encoding))
    assert np.array_equal(read_amplitudes(path), LINE.data)


@pytest.mark.parametrize("filler", [b"\x40", b"\xff", b"\x80"])
def test_unassigned_fields_of_revision_0_are_ignored(path, filler):
    patch_bytes(LINE.write_file(path), 3261, filler * 340)
    assert np.array_equal(read_amplitudes(path), LINE.data)
    assert read_headers(path).intervals_us == [4000]


@pytest.mark.parametrize("order", "<>")
def test_revision_2_data_offset_and_extended_interval_are_used(path, order):
    original = LINE.replace_fields(dt=0).write_file(path, order=order, interval=1).read_bytes()
    path.write_bytes(original[:3600] + bytes(496) + original[3600:] + bytes(2 * 3200))
    patch_bytes(path, 3273, struct.pack(order + "d", 4000))
    patch_bytes(path, 3501, REVISION_2_1)
    patch_bytes(path, 3509, struct.pack(order + "HHQQi", 1, 0, len(TRACE_INDEX), 4096, 2))
    assert np.array_equal(read_amplitudes(path), LINE.data)
    assert (read_headers(path).intervals_us, read_headers(path).notes) == ([4000], [])


def test_fewer_traces_than_declared_adds_a_note(path):
    patch_bytes(LINE.write_file(path), 3501, REVISION_2)
    patch_bytes(path, 3513, struct.pack(">Q", 120))
    assert "holds 90 of the 120 traces" in create_job(path).plan.notes[0]


def test_non_seismic_sensors_of_revision_2_are_dropped(path):
    LINE.replace_fields(trid=np.where(TRACE_INDEX % 9, 1, 27)).write_file(path)
    assert len(read_headers(path).trace_index) == 90
    patch_bytes(path, 3501, REVISION_2)
    assert len(read_headers(path).trace_index) == 80


@pytest.mark.parametrize(
    ("traces", "byte", "value", "message"),
    [
        (LINE, 3507, struct.pack(">I", 1), "header extensions"),
        (LINE, 3507, struct.pack(">H", 1), "header extensions"),
        (
            LINE.replace_fields(dt=62),
            3273,
            struct.pack(">d", 62.5),
            "interval is 62.5 microseconds",
        ),
        (LINE.replace_fields(dt=40_000), 1, b"", "interval is 40000 microseconds"),
        (LINE.replace_fields(trid=25), 1, b"", "code 25 marks depths"),
    ],
    ids=["extensions in 2.0", "extensions in 2.1", "fraction", "long interval", "depth"],
)
def test_unsupported_revision_2_feature_is_rejected(path, traces, byte, value, message):
    patch_bytes(traces.write_file(path), 3501, REVISION_2)
    patch_bytes(path, byte, value)
    with pytest.raises(UsageError, match=message):
        create_job(path)


def test_three_byte_samples_are_rejected_with_their_format_code(path):
    LINE.replace_fields(data=LINE.data[:, :120], ns=160).write_file(path, samples=160)
    patch_bytes(path, 3225, struct.pack(">H", 7))
    with pytest.raises(UsageError, match="sample format code is 7"):
        create_job(path)


def test_unequal_trace_lengths_are_rejected_even_if_file_size_matches(path):
    lengths = [160, 150, 170, 160]
    parts = (
        LINE.select_traces([0]).replace_fields(data=np.full((1, length), 1.1)) for length in lengths
    )
    path.write_bytes(b"".join([part.write_file(path, su=True).read_bytes() for part in parts]))
    with pytest.raises(UsageError, match="trace 1 has 160 samples and trace 2 has 150"):
        create_job(path)


def test_file_truncated_during_run_raises_usage_error(path):
    job = create_job(LINE.write_file(path), **QUICK_SEARCH)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(UsageError, match="has become shorter"):
        job.work((8, 0, 1))


def test_sections_have_required_revision_1_fields(path):
    run_job_inline(job := create_job(LINE.write_file(path), **QUICK_SEARCH))
    written = (job.output / "stack.sgy").read_bytes()
    assert written[38 * 80 : 3200].decode("cp037").split() == (
        ["C39", "SEG", "Y", "REV1", "C40", "END", "TEXTUAL", "HEADER"]
    )
    assert struct.unpack(">9h", written[3212:3230]) == (1, 0, 4000, 4000, 160, 160, 5, 1, 4)
    assert written[3500:3506] == REVISION_1 + b"\0\1\0\0"
    assert len(written) == 3600 + 9 * (240 + 4 * 160)
