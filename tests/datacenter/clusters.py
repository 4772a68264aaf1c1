"""Builders of small workloads and traces, and a harness that steps the engine."""

import dataclasses
import gzip
import math

import numpy as np
import polars as pl

from spits_apps.datacenter.engine import loop, state
from spits_apps.datacenter.model import THESIS_MODEL
from spits_apps.datacenter.workload import (
    MACHINE_SCHEMA,
    TASK_SCHEMA,
    UNCONSTRAINED,
    DatacenterWorkload,
    pack_bitmap,
)

SIMPLE_MODEL = dataclasses.replace(
    THESIS_MODEL,
    usable_memory=1,
    cpu_usage=1,
    memory_usage=1,
    lower_share=1,
    machine_pass_gap=0,
    low_priority_chance=1,
)
"""Usage equals the request, and freed capacity is reallocated immediately."""

ONE_TASK_LOAD = """
until = "450s"
load.machines = { count = 1 }
load.initial = { tasks = 1, cpu = 0.1, memory = 0.1, duration = "1000s" }
"""

SUBMIT, SCHEDULE, EVICT, FAIL, FINISH, KILL, LOST, UPDATE_PENDING, UPDATE_RUNNING = range(9)

_STATUS_LETTERS = {
    state.UNSUBMITTED: "-",
    state.STARTING: "R",
    state.RUNNING: "R",
    state.FINISHED: "F",
    state.KILLED: "K",
}


def make_task(submit, duration=math.inf, **columns):
    """Return a task row. By default it requests the whole memory of a default machine."""
    defaults = {
        "priority": 0,
        "cpu": 0,
        "memory": 1,
        "killed_at": math.inf,
        "apart": False,
        "constraint": UNCONSTRAINED,
    }
    return {"submit": submit, "duration": duration, **defaults, **columns}


def make_machine(index=0, time=0, up=True, cpu=1, memory=1):
    return {"time": time, "machine": index, "up": up, "cpu": cpu, "memory": memory}


def build_workload(tasks, machines=None, eligible_machines=None):
    """Build a workload from rows. A task without a `job` is the only task of its job."""
    task_rows = [{"job": 1000 + index, **task} for index, task in enumerate(tasks)]
    machine_table = pl.DataFrame(machines or [make_machine()], MACHINE_SCHEMA)
    flags = np.array(eligible_machines or [[True] * (machine_table["machine"].max() + 1)])
    task_table = pl.DataFrame(task_rows, TASK_SCHEMA)
    return DatacenterWorkload(task_table, machine_table, pack_bitmap(flags), end_seconds=0)


class ClusterHarness:
    def __init__(self, tasks, machines=None, eligible_machines=None, seed=0, **model_overrides):
        workload = build_workload(tasks, machines, eligible_machines)
        model = dataclasses.replace(SIMPLE_MODEL, **model_overrides)
        self.state = state.build_initial_state(workload, model)
        loop.seed_rng(seed)

    def run_until(self, time):
        """Return a letter per task: - unsubmitted, w waiting, R running, F finished, K killed."""
        loop.run_until(self.state, float(time))
        statuses = self.state.tasks["status"][:-1]
        return "".join(_STATUS_LETTERS.get(status, "w") for status in statuses)

    def has_transition(self, time, before, after):
        """Return True if the statuses change from `before` to `after` exactly at `time`."""
        return self.run_until(time - 0.001) == before and self.run_until(time) == after

    @property
    def machine_indices(self):
        """The machine that each task was last dispatched to."""
        return self.state.tasks["machine_index"][:-1].tolist()

    @property
    def eviction_count(self):
        return self.state.counters["eviction_count"]


def format_task_event(
    seconds, kind, job=1, index=0, host="", priority=0, cpu=0.1, memory=0.2, apart=0
):
    """Return a CSV row of Google's task_events table."""
    timestamp = round(seconds * 10**6)
    return (
        f"{timestamp},,{job},{index},{host},{kind},user=,0,{priority},{cpu},{memory},0.01,{apart}"
    )


def write_table(trace_directory, name, *parts):
    """Write each list of CSV rows in `parts` as a part file, and return the paths."""
    table_directory = trace_directory / name
    table_directory.mkdir(parents=True, exist_ok=True)
    paths = [table_directory / f"part-{index:05}-of-00500.csv.gz" for index in range(len(parts))]
    for path, rows in zip(paths, parts, strict=True):
        path.write_bytes(gzip.compress("".join(f"{row}\n" for row in rows).encode()))
    return paths


def write_trace(trace_directory, *task_event_parts, machines=("0,5,0,platform=,1,1",)):
    """Write the two required tables, and return the part files of task_events."""
    write_table(trace_directory, "machine_events", machines)
    return write_table(trace_directory, "task_events", *task_event_parts)
