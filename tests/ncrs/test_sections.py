"""The files that the Committer writes to the output directory."""

import os
import pickle
from dataclasses import replace

import numpy as np
import pytest
import segyio
from segyio import BinField, TraceField

from spits import UsageError
from spits.paths import set_path_mapping
from spits_apps.ncrs.sections import SECTION_DESCRIPTIONS
from tests.ncrs.helpers import (
    QUICK_SEARCH,
    SMALL_SURVEY,
    TraceSet,
    create_job,
    read_directory,
    run_job_inline,
)

LINE = TraceSet.from_survey()
OUTPUT_FILE_NAMES = {"sections.png", *(f"{name}.sgy" for name in SECTION_DESCRIPTIONS)}


def test_sections_have_one_trace_per_midpoint_with_coordinates_and_times(tmp_path):
    x, y = 0.6, 0.8
    mapped_line = LINE.replace_fields(
        sx=5e6 + LINE["sx"] * 10 * x,
        gx=5e6 + LINE["gx"] * 10 * x,
        sy=6e7 + LINE["sx"] * 10 * y,
        gy=6e7 + LINE["gx"] * 10 * y,
        scalco=-10,
        delrt=100,
    )
    ranges = {"min_midpoint": 40, "max_midpoint": 100, "min_time": 0.2, "max_time": 0.4}
    job = create_job(
        mapped_line.write_file(tmp_path / "line.su", su=True, order="<"), **ranges, **QUICK_SEARCH
    )
    run_job_inline(job)
    assert set(read_directory(job.output)) == OUTPUT_FILE_NAMES
    assert read_directory(job.output)["sections.png"].startswith(b"\x89PNG")
    positions = np.array([40, 60, 80, 100])
    for name in SECTION_DESCRIPTIONS:
        with segyio.open(job.output / f"{name}.sgy", ignore_geometry=True) as file:
            assert file.samples.tolist() == list(range(200, 401, 4))
            assert file.bin[BinField.Interval] == 4000
            assert file.attributes(TraceField.CDP)[:].tolist() == [103, 104, 105, 106]
            assert set(file.attributes(TraceField.SourceGroupScalar)[:]) == {-100}
            assert file.attributes(TraceField.CDP_X)[:] / 100 == pytest.approx(
                5e5 + positions * x, 1e-9
            )
            assert file.attributes(TraceField.CDP_Y)[:] / 100 == pytest.approx(
                6e6 + positions * y, 1e-9
            )
            assert SECTION_DESCRIPTIONS[name].encode() in file.text[0]


@pytest.mark.long
def test_fractional_millisecond_start_is_stored_exactly(tmp_path):
    job = create_job(
        LINE.replace_fields(dt=250).write_file(tmp_path / "line.sgy"),
        min_time=0.01025,
        **QUICK_SEARCH,
    )
    run_job_inline(job)
    with segyio.open(job.output / "stack.sgy", ignore_geometry=True) as file:
        assert file.samples[:2] == pytest.approx([10.25, 10.5])


@pytest.mark.long
def test_output_does_not_depend_on_commit_order_or_abandoned_attempt(tmp_path):
    job = create_job(LINE.write_file(tmp_path / "line.sgy"), **QUICK_SEARCH)
    run_job_inline(job)
    expected_files = read_directory(job.output)

    job.begin()
    job.commit((2, 0, 160), np.ones((160, 5), np.float32) / 8)
    assert not OUTPUT_FILE_NAMES & set(read_directory(job.output)), (
        "an unfinished stack must not look finished"
    )

    half_tasks = [
        (midpoint, *sample_range)
        for midpoint in reversed(range(9))
        for sample_range in [(70, 160), (0, 70)]
    ]
    results = {midpoint: job.work((midpoint, 0, 160)) for midpoint in range(9)}
    job.begin()
    for midpoint, start, stop in half_tasks:
        job.commit((midpoint, start, stop), results[midpoint][start:stop])
    job.finish()
    assert read_directory(job.output) == expected_files


@pytest.mark.long
def test_second_run_into_directory_is_rejected_until_first_finishes(tmp_path):
    path = LINE.write_file(tmp_path / "line.sgy")
    first, second = create_job(path, **QUICK_SEARCH), create_job(path, max_time=0.1, **QUICK_SEARCH)
    first.begin()
    before = read_directory(first.output)
    for start_second_run in (second.begin, lambda: create_job(path)):
        with pytest.raises(UsageError, match="another run is writing to it"):
            start_second_run()
    assert read_directory(first.output) == before
    first.finish()
    run_job_inline(second)
    assert set(read_directory(second.output)) == OUTPUT_FILE_NAMES


def test_tasks_cover_every_point_once(tmp_path):
    job = create_job(LINE.write_file(tmp_path / "line.sgy"), generations=2000, min_time=0.02)
    tasks = list(job.tasks())
    assert len(tasks) == len(job.tasks()) > 9
    points = [
        (midpoint, sample) for midpoint, start, stop in tasks for sample in range(start, stop)
    ]
    assert points == [(midpoint, sample) for midpoint in range(9) for sample in range(5, 160)]


def test_a_range_of_midpoints_is_a_slice_of_the_whole_line(tmp_path):
    path = LINE.write_file(tmp_path / "line.sgy")
    whole, part = (
        create_job(path, **QUICK_SEARCH),
        create_job(path, min_midpoint=80, max_midpoint=80, **QUICK_SEARCH),
    )
    (task,) = part.tasks()
    np.testing.assert_array_equal(part.work(task), whole.work(list(whole.tasks())[4]))


def test_job_reads_mapped_input_path_on_another_host(tmp_path, monkeypatch):
    monkeypatch.setattr("spits.paths._path_mapping", {})
    job = create_job(LINE.write_file(tmp_path / "line.sgy"), **QUICK_SEARCH)
    expected, pickled_job = job.work((4, 0, 160)), pickle.dumps(job)
    set_path_mapping({str(job.input): str(job.input.rename(tmp_path / "copy"))})
    np.testing.assert_array_equal(pickle.loads(pickled_job).work((4, 0, 160)), expected)


@pytest.mark.parametrize("name", ["stack.sgy", "angle.sgy.partial", "sections.png"])
def test_the_input_is_never_replaced(tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "line.sgy").symlink_to(LINE.write_file(tmp_path / "out" / name))
    with pytest.raises(UsageError, match="would replace the input"):
        create_job(tmp_path / "line.sgy")


def test_output_path_that_is_a_file_is_rejected_by_constructor(tmp_path):
    (tmp_path / "out").write_text("existing file")
    with pytest.raises(UsageError, match="not a writable directory"):
        create_job(LINE.write_file(tmp_path / "line.sgy"))


def test_aperture_over_memory_limit_is_rejected_by_constructor(tmp_path):
    """The traces are holes in a sparse file: only their headers are ever read."""
    sample_count, path = 30_000, tmp_path / "line.su"
    headers = TraceSet.from_survey(
        replace(SMALL_SURVEY, midpoint_count=1000, sample_count=1)
    ).replace_fields(ns=sample_count)
    records = headers.write_file(path, su=True).read_bytes()
    with path.open("wb") as file:
        for start in range(0, len(records), 244):
            file.write(records[start : start + 240])
            file.seek(4 * sample_count, os.SEEK_CUR)
        file.truncate()
    with pytest.raises(UsageError, match=r"10,000 traces, 1\.1 GiB .* --midpoint-aperture"):
        create_job(path, midpoint_aperture=1e6)
    path.unlink()
