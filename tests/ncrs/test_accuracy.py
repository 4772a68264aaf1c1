"""Accuracy of the sections, compared with the analytic solutions of ray geometry."""

import numpy as np
import pytest

from spits.job import set_unit_counter
from spits_apps.ncrs.synthetic import Diffractor, Plane, Survey
from tests.ncrs.helpers import QUICK_SEARCH, TraceSet, create_job, read_sections, run_job_inline


def stack_noisy_event(tmp_path, event, midpoint, velocity=2000, **options):
    """Return the sections' values on `event` at `midpoint`, and the analytic solution."""
    survey = Survey((event,), 41, offsets=range(100, 2100, 50), velocity=velocity, noise=1.0)
    survey.write_segy(tmp_path / "line.sgy")
    expected = event.compute_solution(midpoint, velocity)
    job = create_job(
        tmp_path / "line.sgy",
        v0=velocity,
        min_midpoint=midpoint,
        max_midpoint=midpoint,
        min_time=expected.time - 0.1,
        max_time=expected.time + survey.interval_seconds / 2,
        **options,
    )
    run_job_inline(job)
    return {name: values[0, -1] for name, values in read_sections(job.output).items()}, expected


@pytest.mark.parametrize(
    ("event", "velocity"),
    [
        (Diffractor(500, 800), 2000),
        (Diffractor(100, 700), 2000),
        (Diffractor(1200, 900), 3000),
        (Plane(600, 20), 2000),
        (Plane(1100, -35), 1500),
    ],
    ids=str,
)
def test_velocity_is_within_one_percent_and_angle_within_one_degree(tmp_path, event, velocity):
    actual, expected = stack_noisy_event(tmp_path, event, 500, velocity)
    assert actual["velocity"] == pytest.approx(expected.velocity, rel=0.01)
    assert actual["angle"] == pytest.approx(expected.angle, abs=1)
    assert actual["curvature"] == pytest.approx(expected.curvature, abs=1.5e-4)
    assert actual["stack"] == pytest.approx(1, abs=0.25)


def test_crs_is_accurate_on_a_plane(tmp_path):
    actual, expected = stack_noisy_event(tmp_path, Plane(600, 20), 500, method="crs")
    assert actual["velocity"] == pytest.approx(expected.velocity, rel=0.01)
    assert actual["angle"] == pytest.approx(expected.angle, abs=1)


@pytest.mark.long
def test_ncrs_has_higher_coherence_than_crs_on_a_diffraction(tmp_path):
    ncrs, crs = (
        stack_noisy_event(tmp_path, Diffractor(200, 500), 500, method=method)[0]
        for method in ("ncrs", "crs")
    )
    assert ncrs["coherence"] > 1.5 * crs["coherence"]


def test_cmp_measures_velocity_and_leaves_angle_and_curvature_zero(tmp_path):
    actual, expected = stack_noisy_event(tmp_path, Plane(600, 20), 500, method="cmp")
    assert actual["velocity"] == pytest.approx(expected.velocity, rel=0.01)
    assert actual["angle"] == actual["curvature"] == 0


def test_single_gather_falls_back_to_cmp_with_a_note(tmp_path):
    traces = TraceSet.from_survey()
    job = create_job(
        traces.select_traces(traces["cdp"] == 103).write_file(tmp_path / "cmp.sgy"), **QUICK_SEARCH
    )
    result = run_job_inline(job)
    assert result["method"] == "cmp"
    assert "the method was cmp" in result["notes"][0]
    assert not read_sections(job.output)["angle"].any()


@pytest.mark.long
@pytest.mark.parametrize(
    ("options", "expected_flag"),
    [
        ({"max_velocity": 1950}, "--max-velocity"),
        ({"min_velocity": 2100}, "--min-velocity"),
        ({"max_angle": 6}, "--max-angle"),
    ],
)
def test_bound_that_excludes_the_solution_is_reported(tmp_path, options, expected_flag):
    path = TraceSet.from_survey().write_file(tmp_path / "line.sgy")
    assert expected_flag in " ".join(run_job_inline(create_job(path, **options))["notes"])


def test_all_zero_line_gives_zero_sections_with_a_note(tmp_path):
    traces = TraceSet.from_survey()
    job = create_job(traces.replace_fields(data=0 * traces.data).write_file(tmp_path / "line.sgy"))
    assert "empty" in run_job_inline(job)["notes"][0]
    assert not np.any(list(read_sections(job.output).values()))


def test_unit_count_is_window_times_traces_per_candidate(tmp_path):
    path = TraceSet.from_survey().write_file(tmp_path / "line.sgy")
    job = create_job(path, window=7, midpoint_aperture=40, max_offset=400, **QUICK_SEARCH)
    counts = []
    set_unit_counter(counts.append)
    try:
        job.work((4, 10, 30))
    finally:
        set_unit_counter(None)
    assert counts == [7 * (5 * 5) * (8 * 4) * 20]
