"""Conversion of traces in Google's format into workloads."""

import gzip
import math
import random

import numpy as np
import pytest

from spits import UsageError
from spits_apps.datacenter.trace import tables
from spits_apps.datacenter.trace.prepare import prepare_workload
from spits_apps.datacenter.workload import load_observed_series, load_workload
from tests.datacenter.clusters import (
    EVICT,
    FAIL,
    FINISH,
    KILL,
    LOST,
    SCHEDULE,
    SUBMIT,
    UPDATE_PENDING,
    UPDATE_RUNNING,
    format_task_event,
    write_table,
    write_trace,
)

INF = math.inf
ONE_TASK_EVENTS = [
    format_task_event(700, SUBMIT),
    format_task_event(710, SCHEDULE, host=5),
    format_task_event(1100, FINISH, host=5),
]


@pytest.fixture
def trace_directory(tmp_path):
    return tmp_path / "trace [2011]"


def prepare_and_load(trace_directory):
    """Return the workload and the observed series of the trace."""
    workload_directory = trace_directory.with_name("work[load]")
    prepare_workload(trace_directory, workload_directory)
    return load_workload(workload_directory), load_observed_series(workload_directory)


def format_task_history(*steps):
    return [format_task_event(seconds, kind) for seconds, kind in steps]


@pytest.mark.parametrize(
    "steps, expected_rows",
    [
        ([(700, SUBMIT), (710, SCHEDULE), (800, FINISH)], [(700, 90, INF)]),
        ([(700, SUBMIT), (710, SCHEDULE), (800, KILL)], [(700, INF, 800)]),
        ([(700, SUBMIT), (710, SCHEDULE), (800, LOST)], [(700, INF, 800)]),
        ([(700, SUBMIT), (710, SCHEDULE), (800, FAIL)], [(700, INF, 800)]),
        ([(700, SUBMIT), (800, KILL)], [(700, INF, 800)]),
        ([(0, SUBMIT), (0, SCHEDULE), (700, UPDATE_RUNNING)], [(0, INF, INF)]),
        (
            [(700, SUBMIT), (701, SCHEDULE), (750, EVICT), (750, SUBMIT), (760, SCHEDULE),
             (770, FAIL), (770, SUBMIT), (780, SCHEDULE), (800, FINISH)],
            [(700, INF, 770), (770, 20, INF)],
        ),
        (
            [(700, SUBMIT), (701, SCHEDULE), (750, EVICT), (750, SUBMIT), (760, SCHEDULE),
             (800, FINISH)],
            [(700, 40, INF)],
        ),
        (
            [(700, SUBMIT), (705, EVICT), (705, SUBMIT), (720, UPDATE_PENDING), (800, KILL),
             (800, SUBMIT), (810, SCHEDULE), (840, FINISH)],
            [(700, INF, 800), (800, 30, INF)],
        ),
    ],
)  # fmt: skip
def test_durations_follow_thesis_rules(trace_directory, steps, expected_rows):
    write_trace(trace_directory, format_task_history(*steps))
    assert (
        prepare_and_load(trace_directory)[0].tasks.select("submit", "duration", "killed_at").rows()
        == expected_rows
    )


def test_rows_after_until_do_not_affect_workload(trace_directory):
    """The task's duration of 100 s would leak its finish at 1300."""
    steps = format_task_history(
        (700, SUBMIT), (900, UPDATE_PENDING), (1200, SCHEDULE), (1300, FINISH)
    )
    write_trace(
        trace_directory,
        steps,
        [format_task_event(1400, SUBMIT)],
        machines=["0,5,0,p,1,1", "901000000,6,0,p,1,1"],
    )
    prepare_workload(trace_directory, trace_directory / "out", until_seconds=900)
    workload = load_workload(trace_directory / "out")
    assert workload.tasks.select("submit", "duration", "killed_at").rows() == [(700, INF, INF)]
    assert (workload.end_seconds, workload.machine_count) == (900, 1)
    assert load_observed_series(trace_directory / "out")["pending"].to_list() == [0, 1]
    with pytest.raises(UsageError, match="has no events before --until"):
        prepare_workload(trace_directory, trace_directory / "out", until_seconds=650)


def test_observed_series_counts_trace_events(trace_directory):
    steps = [(0, SUBMIT), (0, SCHEDULE), (1050, EVICT), (1050, SUBMIT), (1100, SCHEDULE)]
    write_trace(trace_directory, format_task_history(*steps, (2000, FINISH)))
    assert prepare_and_load(trace_directory)[1].rows() == [
        (600, 1, 0, 0, 0, 1, 0),
        (1050, 0, 1, 0, 1, 0, 0),
        (1500, 1, 0, 0, 0, 1, 50),
        (1950, 1, 0, 0, 0, 0, 0),
        (2400, 0, 0, 1, 0, 0, 0),
    ]


def test_observed_placements_start_times_and_row_order_do_not_affect_tasks(trace_directory):
    def prepare_tasks(host, start, jobs):
        submits = [format_task_event(0, SUBMIT, job, host=host) for job in jobs]
        starts = [format_task_event(start, SCHEDULE, job, host=host) for job in jobs]
        write_trace(
            trace_directory,
            [
                *submits,
                *starts,
                format_task_event(start + 300, FINISH, 1),
                format_task_event(2000, KILL, 2),
            ],
        )
        return prepare_and_load(trace_directory)[0].tasks

    assert prepare_tasks(5, 700, [1, 2, 3]).equals(prepare_tasks(77, 1234, [3, 2, 1]))


def test_result_is_independent_of_part_and_block_boundaries(trace_directory, monkeypatch):
    rng = random.Random(0)
    rows = [
        format_task_event(600 + 5 * index, rng.choice([0, 0, 1, *range(9)]), index % 2, index % 7)
        for index in range(300)
    ]
    write_trace(trace_directory, rows)
    expected, expected_series = prepare_and_load(trace_directory)
    write_trace(trace_directory, rows[:1], rows[1:120], [], rows[120:])
    monkeypatch.setattr(tables, "_BLOCK_BYTES", 1000)
    actual, actual_series = prepare_and_load(trace_directory)
    assert expected.tasks.height > 30 and expected.tasks.equals(actual.tasks)
    assert expected_series.equals(actual_series)


def test_missing_cells_large_ids_and_orphan_events_are_handled(trace_directory):
    large_job_id = 2**62 + 1
    events = [
        format_task_event(700, SUBMIT, large_job_id, cpu="", memory="", apart=""),
        format_task_event(700, SUBMIT, large_job_id + 1, cpu="", memory="", apart=1),
        format_task_event(701, UPDATE_PENDING, large_job_id + 1, cpu="6.2e-05"),
        format_task_event(702, KILL, job=9),
        format_task_event(0, FINISH, large_job_id).replace("0", str(2**63 - 1), 1),
    ]
    machines = [
        "0,9,0,p,,",
        "0,7,0,p,0.5,1",
        "5000000,9,2,p,1,1",
        "6000000,9,1,p,,",
        "7000000,9,0,p,,",
    ]
    write_trace(trace_directory, events, machines=machines)
    summary = prepare_workload(trace_directory, trace_directory / "out")
    workload = load_workload(trace_directory / "out")
    assert (summary.without_requests, summary.without_submission, workload.end_seconds) == (
        1,
        1,
        702,
    )
    assert workload.tasks.select("job", "cpu", "apart", "duration").rows() == [
        (large_job_id, 0, False, INF),
        (large_job_id + 1, 6.2e-5, True, INF),
    ]
    assert workload.machines.rows() == [
        (0, 1, True, 0, 0),
        (0, 0, True, 0.5, 1),
        (5, 1, True, 1, 1),
        (6, 1, False, 1, 1),
        (7, 1, True, 1, 1),
    ]


def test_usage_is_time_weighted_mean_for_both_column_counts(trace_directory):
    write_trace(
        trace_directory,
        [
            format_task_event(700, SUBMIT),
            format_task_event(700, SUBMIT, index=1),
            format_task_event(2000, KILL),
        ],
    )
    write_table(
        trace_directory,
        "task_usage",
        ["700000000,800000000,1,0,5,0.4,0.1" + "," * 12],
        [
            "800000000,1100000000,1,0,5,0.8," + "," * 13,
            "3000000000,3300000000,1,0,5,9,9" + "," * 13,
        ],
    )
    measured, unmeasured = (
        prepare_and_load(trace_directory)[0].tasks.select("used_cpu", "used_memory").rows()
    )
    assert measured == pytest.approx((0.7, 0.1)) and unmeasured == (None, None)


@pytest.mark.parametrize(
    "rules, expected_machine_ids",
    [
        (["0,arch,x="], [1]),
        (["1,arch,x="], [2, 3]),
        (["0,arch,"], [3]),
        (["2,cores,10"], [1, 3]),
        (["3,cores,9"], [2]),
        (["3,cores,0", "1,arch,y="], [1]),
        (["0,unknown,1"], []),
    ],
)
def test_constraints_select_machines_by_attribute(trace_directory, rules, expected_machine_ids):
    events = [format_task_event(700, SUBMIT), format_task_event(700, SUBMIT, index=1)]
    write_trace(
        trace_directory, events, machines=[f"0,{machine_id},0,p,1,1" for machine_id in (3, 1, 2)]
    )
    attributes = ["0,1,arch,x=,0", "0,2,arch,y=,0", "0,1,cores,9,0", "0,2,cores,10,0"]
    write_table(
        trace_directory, "machine_attributes", [*attributes, "0,3,arch,x=,1", "0,8,arch,x=,0"]
    )
    write_table(trace_directory, "task_constraints", [f"700000000,1,0,{rule}" for rule in rules])
    workload = prepare_and_load(trace_directory)[0]
    assert workload.tasks["constraint"].to_list() == [0, -1]
    bits = np.unpackbits(workload.eligible_machines[0], bitorder="little")
    assert (np.flatnonzero(bits) + 1).tolist() == expected_machine_ids


def test_resubmitted_task_uses_new_constraints(trace_directory):
    write_trace(trace_directory, format_task_history((700, SUBMIT), (800, KILL), (900, SUBMIT)))
    write_table(trace_directory, "machine_attributes", ["0,5,a,1,0"])
    write_table(trace_directory, "task_constraints", ["700000000,1,0,0,a,1", "900000000,1,0,0,a,2"])
    workload = prepare_and_load(trace_directory)[0]
    assert workload.eligible_machines[workload.tasks["constraint"], 0].tolist() == [1, 0]


@pytest.mark.parametrize(
    "reencode",
    [
        lambda text: text,
        lambda text: gzip.compress(b"\xef\xbb\xbf" + text),
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: b"\n" + text.replace(b"\n", b"\n,,,\n \n"),
        lambda text: text.strip().replace(b",", b", "),
    ],
)
def test_equivalent_encodings_of_part_give_same_tasks(trace_directory, reencode):
    (path,) = write_trace(trace_directory, ONE_TASK_EVENTS)
    expected_tasks = prepare_and_load(trace_directory)[0].tasks
    path.write_bytes(reencode(gzip.decompress(path.read_bytes())))
    assert prepare_and_load(trace_directory)[0].tasks.equals(expected_tasks)


def make_second_row_replacer(row):
    """Return a function that replaces a part's content by a valid row and `row`."""
    return lambda _: f"{ONE_TASK_EVENTS[0]}\n{row}\n".encode()


@pytest.mark.parametrize(
    "corrupt_data, expected_pattern",
    [
        (lambda data: data[:-20], "is truncated"),
        (lambda data: data[:-8] + bytes(8), "is corrupt"),
        (lambda data: b"", "is empty"),
        (lambda data: gzip.compress(b""), "has no events"),
        (lambda data: b"\xff\xfe" + data, "neither UTF-8 text nor gzip"),
        (lambda data: b"<html>Not workload</html>", "line 1: the number of columns '1' is not 13"),
        (make_second_row_replacer(ONE_TASK_EVENTS[1][:20]), "line 2: the number of columns"),
        (
            make_second_row_replacer(format_task_event(710, 9)),
            "line 2: the event '9' is not a whole number from 0 to 8",
        ),
        (make_second_row_replacer(format_task_event(710, 1, job="")), "line 2: the job is missing"),
        (
            make_second_row_replacer(format_task_event(710, 1, cpu="nan")),
            "line 2: the cpu 'nan' is not a number",
        ),
        (
            make_second_row_replacer(format_task_event(710, 1, memory=-1)),
            "line 2: the memory '-1' is not a number",
        ),
        (
            make_second_row_replacer(format_task_event(10, 1)),
            "line 2: the time '10000000' is earlier",
        ),
        (make_second_row_replacer(format_task_event(1e9, 1)), "line 2: .* more than a year"),
    ],
)
def test_corrupt_part_error_names_file_and_cause(trace_directory, corrupt_data, expected_pattern):
    (path,) = write_trace(trace_directory, ONE_TASK_EVENTS)
    original = prepare_and_load(trace_directory)[0]
    path.write_bytes(corrupt_data(path.read_bytes()))
    with pytest.raises(UsageError, match=f"task_events/{path.name}.*{expected_pattern}"):
        prepare_and_load(trace_directory)
    assert load_workload(trace_directory.with_name("work[load]")).tasks.equals(original.tasks)


@pytest.mark.parametrize("name", ["usage.csv", "task_usage/part-00000-of-00500.csv.gz"])
def test_misnamed_file_of_optional_table_is_rejected(trace_directory, name):
    write_trace(trace_directory, ONE_TASK_EVENTS)
    ignored_path = trace_directory / "task_usage" / name
    ignored_path.parent.mkdir(parents=True)
    prepare_and_load(trace_directory)
    ignored_path.touch()
    with pytest.raises(UsageError, match=f"{name} would not be read"):
        prepare_and_load(trace_directory)


def test_incomplete_trace_reports_what_is_missing(trace_directory):
    first_part, second_part, _ = write_trace(trace_directory, *([row] for row in ONE_TASK_EVENTS))
    write_table(trace_directory, "task_usage", [])
    assert "task_usage has 1 part" in next(
        prepare_workload(trace_directory, trace_directory / "out").iter_warnings()
    )
    for break_trace, expected_message in [
        (
            lambda: write_table(trace_directory, "task_constraints", []),
            "machine_attributes is missing",
        ),
        (
            lambda: next(trace_directory.glob("machine_events/*")).unlink(),
            "machine_events has no part-00000",
        ),
        (second_part.unlink, "task_events: part-00001 is missing"),
        (first_part.with_suffix("").touch, "are the same part"),
        (first_part.with_suffix(".crdownload").touch, "unfinished download"),
    ]:
        break_trace()
        with pytest.raises(UsageError, match=expected_message):
            prepare_and_load(trace_directory)


@pytest.mark.parametrize("name", ["tasks.parquet", "eligible.npy", "workload.json"])
def test_damaged_workload_is_rejected(trace_directory, name):
    write_trace(trace_directory, ONE_TASK_EVENTS)
    prepare_workload(trace_directory, trace_directory / "out")
    (trace_directory / "out" / name).write_bytes(b"[]")
    with pytest.raises(UsageError, match=f"{name} is damaged"):
        load_workload(trace_directory / "out")
