"""The loss function that selected the default model."""

import dataclasses

import pytest

from spits_apps.datacenter.calibration import CalibrationObjective
from tests.datacenter.clusters import (
    EVICT,
    FINISH,
    KILL,
    SCHEDULE,
    SIMPLE_MODEL,
    SUBMIT,
    format_task_event,
    write_trace,
)

CALIBRATION_END_SECONDS = 33_000


def create_objective(trace_directory, later_events=()):
    """One machine fits one of two jobs, which a task of a higher class later evicts."""
    events = [
        format_task_event(700, SUBMIT, job=1, memory=1),
        format_task_event(701, SUBMIT, job=2, memory=1),
        format_task_event(702, SCHEDULE, job=1),
        format_task_event(25_000, SUBMIT, job=3, memory=1, priority=9),
        format_task_event(25_000, EVICT, job=1),
        format_task_event(25_000, SUBMIT, job=1),
        format_task_event(25_000, SCHEDULE, job=3),
        format_task_event(25_010, FINISH, job=3),
        format_task_event(25_010, SCHEDULE, job=2),
        format_task_event(CALIBRATION_END_SECONDS, KILL, job=9),
    ]
    write_trace(trace_directory, [*events, *later_events])
    return CalibrationObjective(trace_directory)


@pytest.mark.long
def test_model_without_evictions_has_high_loss(tmp_path):
    assert create_objective(tmp_path).compute_loss(SIMPLE_MODEL) == 0
    model_without_evictions = dataclasses.replace(SIMPLE_MODEL, usable_memory=10, usable_cpu=10)
    assert create_objective(tmp_path).compute_loss(model_without_evictions) > 1000


def test_loss_ignores_events_after_ninth_hour(tmp_path):
    later_events = [
        format_task_event(CALIBRATION_END_SECONDS + 1, SCHEDULE, job=1),
        format_task_event(CALIBRATION_END_SECONDS + 2, FINISH, job=1),
    ]
    assert create_objective(tmp_path, later_events).compute_loss(SIMPLE_MODEL) == 0
