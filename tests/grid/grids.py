"""Small grids, jobs and logs for the tests."""

import textwrap

import numpy as np

from spits_apps.grid.engine import (
    CLUSTER_DTYPE,
    JOB_DTYPE,
    GridEngineConfig,
    create_state,
    run_event_loop,
)
from spits_apps.grid.grid_loader import load_grid
from spits_apps.grid.outages import NODE_EVENT_DTYPE
from spits_apps.grid.strategy_names import STRATEGY_NAMES

TWO_CLUSTERS = """\
[load]
jobs = 400
runtime = { kind = "exponential", mean = "1h" }

[defaults]
mtbf = "100h"
mttr = "2h"

[[cluster]]
name = "big"
nodes = 16

[[cluster]]
name = "small"
nodes = 4
speed = 2.0

[[link]]
between = ["big", "small"]
mbps = 80
"""


def load_grid_text(directory, text, log_path=None):
    grid_path = directory / "grid.toml"
    grid_path.write_text(textwrap.dedent(text), encoding="utf-8")
    return load_grid(str(grid_path), log_path)


def format_swf_line(
    submit_time=0, runtime=10, width=1, site=-1, wait=-1, requested_width=-1, status=1
):
    fields = [1, submit_time, wait, runtime, width, -1, -1, requested_width, -1, -1, status]
    return " ".join(map(str, [*fields, -1, -1, -1, -1, site, -1, -1])) + "\n"


def build_records(dtype, rows, **defaults):
    records = np.zeros(len(rows), dtype)
    for record, row in zip(records, rows, strict=True):
        for name, value in (defaults | row).items():
            record[name] = value
    return records


def simulate_jobs(
    jobs,
    clusters,
    weights,
    node_events=(),
    seconds_per_mb=None,
    max_attempts=100,
    requeue_anywhere=False,
):
    """Run the engine and return its final state. A node event is (time, node_slot, node_delta)."""
    state = create_state(
        build_records(JOB_DTYPE, jobs, width=1),
        build_records(CLUSTER_DTYPE, clusters, node_power=1, mtbf=np.inf),
    )
    if seconds_per_mb is None:
        seconds_per_mb = np.zeros((len(clusters), len(clusters)))
    run_event_loop(
        state,
        GridEngineConfig(max_attempts, requeue_anywhere, 0.0, np.inf),
        np.array(seconds_per_mb, float),
        np.array([weights.get(name, 0) for name in STRATEGY_NAMES], float),
        np.array(list(node_events), NODE_EVENT_DTYPE),
        0,
    )
    return state
