"""Only traces with invalid headers are dropped; unusual but valid lines keep all traces."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spits import UsageError
from spits_apps.ncrs.line import build_line
from spits_apps.ncrs.options import StackOptions
from spits_apps.ncrs.reader import read_headers
from tests.ncrs.helpers import TraceSet

ORIGIN = 512_000 + 6_700_000j


def generate_line(
    shots=range(12), channels=range(1, 17), degrees=30, origin=ORIGIN, bend=0, jitter=0
):
    """Return a line of stations 50 m apart, with coordinates in centimetres and nominal offsets."""
    source = np.repeat(shots, len(channels))
    receiver = source + np.tile(channels, len(shots))

    def get_map_point(station):
        local = 50 * station + jitter * np.sin(station * 649.5) + 1j * bend * np.sin(station / 4)
        return 100 * (origin + local * np.exp(1j * np.radians(degrees)))

    source_point, receiver_point = get_map_point(source), get_map_point(receiver)
    fields = {
        "sx": source_point.real,
        "sy": source_point.imag,
        "gx": receiver_point.real,
        "gy": receiver_point.imag,
        "scalco": -100,
        "dt": 4000,
    }
    fields |= {"offset": 50 * (receiver - source), "cdp": 100 + source + receiver}
    return TraceSet(np.ones((len(source), 1)), fields)


def clear_stations(traces):
    return traces.replace_fields(sx=0, sy=0, gx=0, gy=0)


def convert_to_cdp_points(traces):
    x, y = (traces["sx"] + traces["gx"]) / 2, (traces["sy"] + traces["gy"]) / 2
    return clear_stations(traces).replace_fields(cdpx=x, cdpy=y)


@pytest.fixture(scope="module")
def load_line(tmp_path_factory):
    path = tmp_path_factory.mktemp("geometry") / "line.sgy"
    return lambda traces, **options: build_line(
        read_headers(traces.write_file(path)), StackOptions(**options)
    )


LINE, ALONG_X = generate_line(), generate_line(degrees=0, origin=5000)
COORDINATES_ONLY, CDP_NUMBERS_ONLY = LINE.replace_fields(cdp=0, offset=0), clear_stations(LINE)
TRACE_INDEX = np.arange(192)
ONE_TRACE, FEW_TRACES, ONE_SHOT = TRACE_INDEX == 100, TRACE_INDEX % 20 == 5, TRACE_INDEX // 16 == 6


def make_corruption_case(name, traces, is_invalid, spacing=None, **fields):
    """Corrupt `fields` where `is_invalid`: a number replaces the value, and [number] is added."""
    values = {
        field: traces[field] + value[0] if isinstance(value, list) else value
        for field, value in fields.items()
    }
    corrupted = traces.replace_fields(
        **{field: np.where(is_invalid, value, traces[field]) for field, value in values.items()}
    )
    return pytest.param(corrupted, is_invalid, spacing, id=name)


@pytest.mark.parametrize(
    ("corrupted", "is_invalid", "spacing"),
    [
        make_corruption_case("receiver y zero", LINE, ONE_TRACE, gy=0),
        make_corruption_case("receiver y zero, no other fields", COORDINATES_ONLY, ONE_TRACE, gy=0),
        make_corruption_case("wrong digit", LINE, ONE_TRACE, gy=[1e7]),
        make_corruption_case(
            "wrong digit at both ends", COORDINATES_ONLY, ONE_TRACE, sy=[1e7], gy=[1e7]
        ),
        make_corruption_case("scalar lost", LINE, ONE_TRACE, scalco=0),
        make_corruption_case(
            "scalar lost, no other fields",
            ALONG_X.replace_fields(cdp=0, offset=0),
            ONE_TRACE,
            scalco=0,
        ),
        make_corruption_case("receiver moved along", ALONG_X, ONE_TRACE, gx=[3e5]),
        make_corruption_case(
            "receiver moved along, no offset header",
            ALONG_X.replace_fields(offset=0),
            ONE_TRACE,
            gx=[3e5],
        ),
        make_corruption_case("receiver moved aside", ALONG_X, ONE_TRACE, gy=[2e5]),
        make_corruption_case("receiver at the origin", ALONG_X, ONE_TRACE, gx=0),
        make_corruption_case("moved within the line", ALONG_X, ONE_TRACE, sx=[3e4], gx=[3e4]),
        make_corruption_case(
            "moved beyond the line", ALONG_X.replace_fields(cdp=0), ONE_TRACE, sx=[1e6], gx=[1e6]
        ),
        make_corruption_case("shot moved", ALONG_X, ONE_SHOT, sx=[3e4]),
        make_corruption_case("shot's y zero", COORDINATES_ONLY, ONE_SHOT, sy=0),
        make_corruption_case(
            "cdp point zero", convert_to_cdp_points(LINE), FEW_TRACES, cdpx=0, cdpy=0
        ),
        make_corruption_case("cdp y zero", convert_to_cdp_points(LINE), ONE_TRACE, cdpy=0),
        make_corruption_case("cdp zero", CDP_NUMBERS_ONLY, FEW_TRACES, 25, cdp=0),
        make_corruption_case(
            "cdp zero beside cdp 1",
            CDP_NUMBERS_ONLY.replace_fields(cdp=LINE["cdp"] - 100),
            ONE_TRACE,
            25,
            cdp=0,
        ),
        make_corruption_case("cdp outlier", CDP_NUMBERS_ONLY, ONE_TRACE, 25, cdp=70_000),
    ],
)
def test_mislocated_trace_is_dropped_with_a_note(load_line, corrupted, is_invalid, spacing):
    actual = load_line(corrupted, midpoint_spacing=spacing)
    expected = load_line(corrupted.select_traces(~is_invalid), midpoint_spacing=spacing)
    (note,) = actual.notes
    assert note.startswith(f"Dropped {is_invalid.sum()} of 192 traces")
    assert note.endswith(f"the first is trace {is_invalid.argmax() + 1}.")
    renumbered = replace(
        expected,
        trace_index=TRACE_INDEX[~is_invalid][expected.trace_index],
        file_format=actual.file_format,
    )
    np.testing.assert_equal(vars(replace(actual, notes=[])), vars(renumbered))


@pytest.mark.parametrize(
    ("corrupted", "is_invalid", "spacing"),
    [
        make_corruption_case("against the offset header", LINE, TRACE_INDEX % 3 == 1, gy=0),
        make_corruption_case("no other fields", COORDINATES_ONLY, TRACE_INDEX % 3 == 1, gy=0),
        make_corruption_case("both ends", LINE, TRACE_INDEX % 3 == 1, sy=0, gy=0),
        make_corruption_case("cdp zero", CDP_NUMBERS_ONLY, TRACE_INDEX % 3 == 1, 25, cdp=0),
    ],
)
def test_many_mislocated_traces_are_rejected(load_line, corrupted, is_invalid, spacing):
    with pytest.raises(UsageError, match=rf"{is_invalid.sum()} of 192 traces .*first is trace 2\)"):
        load_line(corrupted, midpoint_spacing=spacing)


@pytest.mark.long
@settings(max_examples=300)
@given(
    gap=st.sampled_from([0, 30, 3000]),
    shots_after_gap=st.sampled_from([1, 3, 30]),
    step=st.integers(1, 4),
    channels=st.sampled_from([range(1, 17), range(-12, 13), range(10, 58)]),
    degrees=st.integers(0, 359),
    bend=st.sampled_from([0, 20, 50]),
    jitter=st.sampled_from([0, 3, 12]),
    encode_geometry=st.sampled_from(
        [TraceSet.replace_fields, convert_to_cdp_points, clear_stations]
    ),
)
def test_gaps_bends_and_jitter_drop_no_trace(
    load_line, gap, shots_after_gap, step, channels, degrees, bend, jitter, encode_geometry
):
    shots = np.r_[0:30, 30 + gap : 30 + gap + shots_after_gap] * step
    traces = encode_geometry(generate_line(shots, channels, degrees, ORIGIN, bend, jitter))
    assert len(load_line(traces).trace_index) == len(traces.data)


@pytest.mark.parametrize(
    "encode_geometry", [convert_to_cdp_points, lambda traces: traces.replace_fields(sx=0, sy=0)]
)
def test_scattered_partial_coordinates_are_binned_by_cdp_header(load_line, encode_geometry):
    line = load_line(encode_geometry(generate_line(jitter=5)))
    assert line.cdp.tolist() == list(range(101, 139))
    assert line.position == pytest.approx(25 * np.arange(38), abs=10)


@pytest.mark.parametrize(
    "traces",
    [LINE, convert_to_cdp_points(LINE), LINE.replace_fields(gy=LINE["gy"] * (TRACE_INDEX != 100))],
)
def test_sections_located_by_cdp_number_keep_map_coordinates(load_line, traces):
    line = load_line(
        traces.replace_fields(cdp=500 - LINE["cdp"]), geometry="offsets", midpoint_spacing=25
    )
    assert np.abs(line.map_point - load_line(LINE).map_point[::-1]).max() < 0.02
    assert set(np.diff(line.position)) == {25}


def test_unusable_map_coordinates_add_a_note(load_line):
    line = load_line(LINE.replace_fields(counit=2), geometry="offsets", midpoint_spacing=25)
    assert "x is the cdp number times the spacing" in line.notes[0]


def test_remedy_for_crooked_line_works(load_line):
    crooked = generate_line(bend=200)
    crooked = crooked.replace_fields(
        offset=np.hypot(*(crooked[f"g{axis}"] - crooked[f"s{axis}"] for axis in "xy")) / 100
    )
    with pytest.raises(UsageError, match=r"crooked one use --geometry offsets .*-midpoint-spacing"):
        load_line(crooked)
    assert load_line(crooked, geometry="offsets", midpoint_spacing=25).has_positions
    with pytest.raises(UsageError, match="crooked one fill in the cdp header and use"):
        load_line(crooked.replace_fields(cdp=0))
