"""Every encoding of a line gives the same result, or an error that states the cause."""

import gzip
import sys
from dataclasses import replace

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spits import UsageError
from tests.ncrs.helpers import (
    QUICK_SEARCH,
    SMALL_SURVEY,
    TraceSet,
    compute_surfaces,
    create_job,
    read_sections,
    run_job_inline,
)

LINE = TraceSet.from_survey()
SX, GX, OFFSET, CDP = LINE["sx"], LINE["gx"], LINE["offset"], LINE["cdp"]
TRACE_INDEX = np.arange(len(SX))
IS_INVALID = TRACE_INDEX % 7 == 3
SCALAR = np.where(TRACE_INDEX % 2, 100, 10)
NO_COORDINATES = LINE.replace_fields(sx=0, gx=0)


@pytest.fixture(scope="module")
def baseline_surfaces(tmp_path_factory):
    result = compute_surfaces(LINE.write_file(tmp_path_factory.mktemp("clean") / "line.sgy"))
    assert result.any(axis=0).all()
    return result


def make_case(name, traces=LINE, file_options=None, **options):
    return pytest.param(traces, file_options or {}, options, id=name)


@pytest.mark.parametrize(
    ("traces", "file_options", "options"),
    [
        make_case("little-endian", file_options={"order": "<"}),
        make_case("SU", file_options={"su": True}),
        make_case("little-endian SU", file_options={"su": True, "order": "<"}),
        make_case("IBM floats", file_options={"format": 1}),
        make_case("little-endian IBM floats", file_options={"format": 1, "order": "<"}),
        make_case("32-bit integers", file_options={"format": 2}),
        make_case("16-bit integers", file_options={"format": 3}),
        make_case(
            "unsigned 16-bit integers", LINE.replace_fields(data=LINE.data + 2**15), {"format": 11}
        ),
        make_case("doubles", file_options={"format": 6}),
        make_case("extended text headers", file_options={"extended": 2}),
        make_case("interval only in traces", file_options={"interval": 0}),
        make_case("interval only in binary header", LINE.replace_fields(dt=0), {"interval": 4000}),
        make_case("explicit interval", LINE.replace_fields(dt=0), sample_interval=0.004),
        make_case("scalar divides", LINE.replace_fields(sx=SX * 100, gx=GX * 100, scalco=-100)),
        make_case("scalar multiplies", LINE.replace_fields(sx=SX / 10, gx=GX / 10, scalco=10)),
        make_case(
            "scalar varies", LINE.replace_fields(sx=SX * SCALAR, gx=GX * SCALAR, scalco=-SCALAR)
        ),
        make_case("map coordinates", LINE.replace_fields(sx=SX + 5e5, gx=GX + 5e5, sy=6e6, gy=6e6)),
        make_case("north-south", LINE.replace_fields(sx=7000, gx=7000, sy=SX, gy=GX)),
        make_case(
            "diagonal", LINE.replace_fields(sx=SX * 0.6, gx=GX * 0.6, sy=SX * -0.8, gy=GX * -0.8)
        ),
        make_case(
            "shuffled", LINE.select_traces(np.random.default_rng(0).permutation(TRACE_INDEX))
        ),
        make_case("no cdp header", LINE.replace_fields(cdp=0)),
        make_case("cdp header runs backwards", LINE.replace_fields(cdp=1000 - CDP)),
        make_case("cdp header is the shot", LINE.replace_fields(cdp=SX)),
        make_case("cdp header is the trace", LINE.replace_fields(cdp=TRACE_INDEX)),
        make_case("no offset header", LINE.replace_fields(offset=0)),
        make_case("offset header is the channel", LINE.replace_fields(offset=TRACE_INDEX % 10)),
        make_case("offset header is halved", LINE.replace_fields(offset=-OFFSET / 2)),
        make_case("offsets and a spacing", NO_COORDINATES, midpoint_spacing=20),
        make_case("offsets and cdp x", NO_COORDINATES.replace_fields(cdpx=(SX + GX) / 2)),
        make_case("no sources", LINE.replace_fields(sx=0)),
        make_case("no sources, offsets negative", LINE.replace_fields(sx=0, offset=-OFFSET)),
        make_case("no sources, a spacing", LINE.replace_fields(sx=0), midpoint_spacing=20),
        make_case(
            "cdp numbers from zero",
            NO_COORDINATES.replace_fields(cdp=CDP - 101),
            midpoint_spacing=20,
        ),
        make_case("microseconds corrected", LINE.replace_fields(dt=4), sample_interval=0.004),
        make_case(
            "offsets chosen",
            LINE.replace_fields(scalco=10),
            geometry="offsets",
            midpoint_spacing=20,
        ),
        make_case(
            "coordinates chosen", LINE.replace_fields(offset=OFFSET * 10), geometry="coordinates"
        ),
        make_case("stale sample count in traces", LINE.replace_fields(ns=1500)),
        make_case("invalid time scalar", LINE.replace_fields(time_scalar=1234)),
    ],
)
def test_surfaces_do_not_depend_on_encoding(
    tmp_path, baseline_surfaces, traces, file_options, options
):
    actual = compute_surfaces(traces.write_file(tmp_path / "line.dat", **file_options), **options)
    np.testing.assert_array_equal(actual, baseline_surfaces)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("samples", [256, 257, 1024, 1028])
def test_su_byte_order_is_detected_when_both_match_file_size(tmp_path, order, samples):
    traces = TraceSet.from_survey(replace(SMALL_SURVEY, midpoint_count=8, sample_count=samples))
    su = compute_surfaces(traces.write_file(tmp_path / "a.su", su=True, order=order), max_time=0.3)
    np.testing.assert_array_equal(
        su, compute_surfaces(traces.write_file(tmp_path / "a.sgy"), max_time=0.3)
    )


@pytest.mark.parametrize(
    "corrupted",
    [
        LINE.replace_fields(trid=np.where(IS_INVALID, 2, 1)),
        LINE.replace_fields(
            trid=np.where(IS_INVALID, 6, 0), sx=SX * ~IS_INVALID, gx=GX * ~IS_INVALID
        ),
        LINE.replace_fields(data=np.where(IS_INVALID[:, None], 0, LINE.data)),
        LINE.replace_fields(data=np.where(IS_INVALID[:, None], np.nan, LINE.data)),
        LINE.replace_fields(sx=SX * ~IS_INVALID, gx=GX * ~IS_INVALID),
        LINE.replace_fields(sx=SX + 5e5, gx=(GX + 5e5) * ~IS_INVALID),
    ],
    ids=["dead", "sweep", "zeros", "NaN", "no coordinates", "no receiver"],
)
def test_unusable_trace_is_equivalent_to_missing_trace(tmp_path, corrupted):
    expected = compute_surfaces(LINE.select_traces(~IS_INVALID).write_file(tmp_path / "absent.sgy"))
    np.testing.assert_array_equal(
        compute_surfaces(corrupted.write_file(tmp_path / "damaged.sgy")), expected
    )


def test_non_finite_samples_are_read_as_zero(tmp_path):
    non_finite = np.random.default_rng(0).choice(
        [0, np.nan, np.inf], LINE.data.shape, p=[0.9, 0.05, 0.05]
    )
    expected = compute_surfaces(
        LINE.replace_fields(data=LINE.data * (non_finite == 0)).write_file(tmp_path / "zeros.sgy")
    )
    actual = compute_surfaces(
        LINE.replace_fields(data=LINE.data + non_finite).write_file(tmp_path / "holes.sgy")
    )
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("level", [128, 50])
def test_unsigned_bytes_are_centred(tmp_path, level):
    signed = np.round(LINE.data / 100)
    signed -= np.round(np.median(signed, axis=1, keepdims=True))
    signed[:, :40] = 0  # a mute, which puts each trace's median at exactly zero
    expected = compute_surfaces(
        LINE.replace_fields(data=signed).write_file(tmp_path / "floats.sgy")
    )
    actual = compute_surfaces(
        LINE.replace_fields(data=signed + level).write_file(tmp_path / "bytes.sgy", format=16)
    )
    np.testing.assert_array_equal(actual, expected)


def delay_recording(delay_samples, **fields):
    """Return the line as recorded with a delay of `delay_samples`."""
    starts = np.broadcast_to(delay_samples, len(TRACE_INDEX))
    padded = np.pad(LINE.data, ((0, 0), (40, 40)))
    data = [trace[40 + start :][:160] for trace, start in zip(padded, starts, strict=True)]
    return LINE.replace_fields(data=np.array(data), **{"delrt": 4 * starts} | fields)


def rotate_line(degrees, per_metre=1):
    """Return the line rotated by `degrees`, with coordinates rounded to 1 / `per_metre` metres."""
    x, y = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    metres = {"sx": 4e5 + SX * x, "gx": 4e5 + GX * x, "sy": 5e6 + SX * y, "gy": 5e6 + GX * y}
    fields = {name: values * per_metre for name, values in metres.items()}
    return LINE.replace_fields(**fields, scalco=-per_metre, cdp=0)


LINE_IN_FEET = LINE.replace_fields(
    sx=SX / 0.003048, gx=GX / 0.003048, offset=OFFSET / 0.3048, scalco=-100
)


@pytest.mark.parametrize(
    ("traces", "file_options", "options"),
    [
        make_case("delay", delay_recording(25)),
        make_case("negative delay", delay_recording(-25)),
        make_case("delay with a scalar", delay_recording(25, delrt=1000, time_scalar=-10)),
        make_case("delay varies", delay_recording(TRACE_INDEX % 4 * 10)),
        make_case("SU has no time scalar", delay_recording(25, time_scalar=-10), {"su": True}),
        make_case("feet", LINE_IN_FEET, {"units": 2}),
        make_case("feet in SU", LINE_IN_FEET, {"su": True}, units="feet"),
        make_case(
            "cdp x jitters",
            NO_COORDINATES.replace_fields(cdpx=(SX + GX) / 2 + 3 * np.sin(TRACE_INDEX)),
        ),
        make_case("rounded diagonal", rotate_line(37)),
        make_case("nearly north-south", rotate_line(91)),
    ],
)
@pytest.mark.long
def test_the_plane_is_found_at_its_true_time_and_dip(tmp_path, traces, file_options, options):
    expected = SMALL_SURVEY.events[0].compute_solution(80, SMALL_SURVEY.velocity)
    path = traces.write_file(tmp_path / "line.sgy", **file_options)
    job = create_job(path, min_time=0.2, max_time=expected.time + 0.002, **options)
    assert run_job_inline(job)["midpoints"] == 9
    actual = read_sections(job.output)
    assert actual["velocity"][4, -1] == pytest.approx(expected.velocity, rel=0.015)
    assert actual["angle"][4, -1] == pytest.approx(expected.angle, abs=1.5)
    assert actual["stack"][4, -1] == pytest.approx(1000, rel=0.25)


@pytest.mark.parametrize(
    ("traces", "file_options", "options", "message"),
    [
        (LINE.replace_fields(dt=0), {}, {}, "no sample interval; .* --sample-interval"),
        (LINE, {"interval": 2000}, {}, "0.002 s and 0.004 s.* --sample-interval"),
        (LINE.replace_fields(dt=4), {}, {}, r"4 microseconds .* --sample-interval \(0.004 if"),
        (LINE, {"samples": 50}, {}, "wrong number of samples"),
        (LINE, {"format": 4}, {}, "sample format code is 4"),
        (LINE, {"format": 0}, {}, "sample format code is 0"),
        (LINE.replace_fields(trid=2), {}, {}, "every trace is marked dead"),
        (LINE.replace_fields(trid=12 + TRACE_INDEX % 3), {}, {}, "mixes sensor components"),
        (LINE.replace_fields(trid=130), {"su": True}, {}, "code 130 marks depths, spectra"),
        (LINE.replace_fields(counit=2), {}, {}, "longitude and latitude"),
        (LINE.replace_fields(counit=2 * (TRACE_INDEX > 0)), {}, {}, "longitude and latitude"),
        (LINE, {}, {"sample_interval": 62.5e-6}, "whole number of microseconds"),
        (
            LINE.replace_fields(sx=SX * 10, gx=GX * 10),
            {},
            {},
            "10 times those in the offset header",
        ),
        (LINE.replace_fields(offset=OFFSET / 0.3048), {}, {}, "0.305 times"),
        (
            LINE.replace_fields(sx=SX / 20, gx=GX / 20),
            {},
            {},
            "station numbers .* --geometry offsets",
        ),
        (
            LINE.replace_fields(sx=SX / 20, gx=GX / 20, offset=OFFSET + 150),
            {},
            {},
            "station numbers",
        ),
        (
            NO_COORDINATES.replace_fields(cdp=1),
            {},
            {},
            "1 in every trace. identify which traces share",
        ),
        (LINE.select_traces(SX == 0), {}, {}, "single shot"),
        (
            NO_COORDINATES.replace_fields(cdpx=(SX + GX) / 2).select_traces(SX == -40),
            {},
            {},
            "single shot",
        ),
        (LINE.replace_fields(gx=SX), {}, {}, "same offset; use --geometry offsets"),
        (LINE.select_traces(OFFSET == 80), {}, {}, "same offset .*stacked data"),
        (LINE.select_traces(SX == -40), {}, {}, "single shot"),
        (
            LINE.replace_fields(sy=TRACE_INDEX % 3 * 200, gy=TRACE_INDEX % 3 * 200),
            {},
            {},
            "3D survey",
        ),
        (NO_COORDINATES, {}, {}, "--midpoint-spacing, or use --method cmp"),
        (NO_COORDINATES, {}, {"geometry": "coordinates"}, "use --geometry offsets"),
        (NO_COORDINATES.replace_fields(cdp=0), {}, {}, "which traces share a midpoint"),
        (LINE, {}, {"window": 10}, "--window is 10; .* odd"),
        (LINE, {}, {"window": 161}, "longer than its traces"),
        (LINE, {}, {"population": 3}, "--population is 3; .* at least 4"),
        (LINE, {}, {"window": 11.0}, "--window is 11.0; .* an integer"),
        (LINE, {}, {"generations": 2.5}, "--generations is 2.5; .* an integer"),
        (LINE, {}, {"v0": float("nan")}, "--v0 is nan"),
        (LINE, {}, {"min_velocity": 1.5}, "--min-velocity is 1.5"),
        (LINE, {}, {"min_velocity": 7000}, "above --max-velocity"),
        (LINE, {}, {"method": "dmo"}, "use ncrs, crs, cmp"),
        (LINE, {}, {"max_offset": 100}, "second shortest is 160 m"),
        (rotate_line(37, per_metre=100), {}, {"max_offset": 100}, "fewer than two offsets"),
        (LINE, {}, {"min_time": 200}, "from 0 to 0.636 seconds"),
        (LINE, {}, {"min_midpoint": 161}, "from 0 to 160"),
        (
            LINE.replace_fields(delrt=TRACE_INDEX * 100, time_scalar=100),
            {},
            {},
            "the limit is 32,767",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_input_is_rejected_with_its_cause(tmp_path, traces, file_options, options, message):
    with pytest.raises(UsageError, match=message):
        create_job(traces.write_file(tmp_path / "line.sgy", **file_options), **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.long
def test_offsets_that_differ_only_by_rounding_give_no_velocity(tmp_path):
    traces = rotate_line(37, per_metre=100).select_traces((OFFSET == 80) | (CDP > 104))
    job = create_job(traces.write_file(tmp_path / "line.sgy"), midpoint_aperture=20, **QUICK_SEARCH)
    run_job_inline(job)
    measured = read_sections(job.output)["velocity"].any(axis=1)
    assert measured.tolist() == [False] * 3 + [True] * 6


@pytest.mark.long
def test_feet_read_as_metres_adds_notes(tmp_path):
    path = LINE_IN_FEET.write_file(tmp_path / "line.su", su=True)
    unit_note, bound_note = run_job_inline(create_job(path, max_velocity=6500))["notes"]
    assert "metres were assumed" in unit_note
    assert "--max-velocity" in bound_note and "--units feet" in bound_note
    assert not create_job(path, units="feet").plan.notes


@pytest.mark.parametrize("su", [False, True])
@pytest.mark.parametrize(
    "corrupt", [lambda content: content[:-100], lambda content: content[:3600], gzip.compress]
)
def test_truncated_or_compressed_file_is_rejected(tmp_path, corrupt, su):
    path = LINE.write_file(tmp_path / "line.sgy", su=su)
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(UsageError, match=r"line\.sgy: .* truncated, compressed"):
        create_job(path)


def test_missing_file_empty_file_and_directory_are_rejected(tmp_path):
    (tmp_path / "empty.sgy").touch()
    with pytest.raises(UsageError, match="it is empty"):
        create_job(tmp_path / "empty.sgy")
    with pytest.raises(UsageError, match="No such file"):
        create_job(tmp_path / "absent.sgy")
    with pytest.raises(UsageError, match="not a regular file"):
        create_job(tmp_path)


@pytest.mark.long
@settings(max_examples=150)
@given(seed=st.integers(0, 2**32), su=st.booleans())
def test_random_headers_give_finite_results_or_usage_error(tmp_path_factory, seed, su):
    rng = np.random.default_rng(seed)
    fields = ["sx", "sy", "gx", "gy", "offset", "cdp", "scalco", "delrt", "trid", "cdpx", "dt"]
    traces = LINE
    for name in rng.choice(fields, 3):
        random_values = rng.integers(
            -(2**15), 2**15, rng.choice([1, len(TRACE_INDEX)])
        ) >> rng.integers(17)
        is_corrupted = rng.random(len(TRACE_INDEX)) < rng.choice([0.02, 0.5, 1])
        traces = traces.replace_fields(
            **{name: np.where(is_corrupted, random_values, traces[name])}
        )
    path = tmp_path_factory.getbasetemp() / "garbled.sgy"
    try:
        job = create_job(traces.write_file(path, su=su, interval=0), **QUICK_SEARCH)
    except UsageError as error:
        assert str(error).startswith(f"{path}: ") and "\n" not in str(error)
    else:
        assert np.isfinite(job.work(next(iter(job.tasks())))).all()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts the bytes a process reads")
def test_task_reads_only_traces_in_its_aperture(tmp_path):
    path = tmp_path / "line.sgy"
    replace(SMALL_SURVEY, midpoint_count=200, sample_count=1000).write_segy(path)
    job = create_job(path, midpoint_aperture=40, **QUICK_SEARCH)
    job.work((0, 0, 1))
    initial_bytes = psutil.Process().io_counters().read_chars
    job.work((100, 0, 1))
    expected_bytes = 5 * 10 * 4000
    assert (
        expected_bytes
        <= psutil.Process().io_counters().read_chars - initial_bytes
        < 2 * expected_bytes
    )
