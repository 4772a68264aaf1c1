"""The demo's fleet: the real optimizer, managing Workers on this host."""

import base64
import logging
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from spits.job import Job
from spits.launch.attempt import RunAttempt
from spits.launch.run_spec import prepare_new_run
from spits.settings import RunSettings
from spits_infra.demo.local_provider import LocalInstanceType, LocalProvider
from spits_optimizer.config import FleetConfig
from spits_optimizer.providers.aws.config import build_billing_terms
from spits_optimizer.providers.in_memory import InMemoryStateStore
from spits_optimizer.reconcile.reconciler import Reconciler
from spits_optimizer.report.charts import Chart
from spits_optimizer.report.history import get_type_measurements
from spits_optimizer.report.pages import render_fleet_page
from spits_optimizer.state import HistoryEntry

_INSTANCE_TYPES = {
    "slow.large": (0.17, 0.35),
    "middling.large": (0.19, 0.55),
    "fast.large": (0.21, 1.0),
}
"""Each type's hourly price in USD, and its speed relative to the fastest."""

_INSTANCE_COUNT = 3
_MAX_CPU_SHARE = 0.6
_TIME_SCALE = 60
_POLLS_PER_ITERATION = 100
_TARGET_SECONDS = 16
"""The job's duration on a fleet of the fastest type, unless this host is too slow."""

_SIMULATION_NOTE = (
    "The prices and instance types are simulated, and a second counts as a minute. The Workers, "
    "their measured rates and the optimizer, with the policy `batch`, are real."
)


class DemoFleetResult(NamedTuple):
    picture_path: str
    units_per_dollar: dict[str, float]
    """As measured, by instance type."""
    report_html: str


def run_on_local_fleet(job: Job) -> DemoFleetResult:
    cpu_share = min(_MAX_CPU_SHARE, _estimate_cpu_seconds(job) / _TARGET_SECONDS / _INSTANCE_COUNT)
    instance_types = [
        LocalInstanceType(name, price, relative_speed * cpu_share)
        for name, (price, relative_speed) in _INSTANCE_TYPES.items()
    ]
    fleet = FleetConfig(
        instances=_INSTANCE_COUNT,
        types=tuple(_INSTANCE_TYPES),
        initial=tuple(_INSTANCE_TYPES),
        policy="batch",
        batch=1.0,
        surge=2,
        max_cost=100,
        boot_timeout=_TIME_SCALE * 60,
    )
    print(f"\n{_SIMULATION_NOTE}\n", file=sys.stderr)
    logging.getLogger("spits").setLevel(logging.ERROR)
    billing = build_billing_terms(fleet)
    with tempfile.TemporaryDirectory() as temp_directory:
        run_directory = Path(temp_directory, "run")
        with (
            RunAttempt(prepare_new_run(job, RunSettings(workers=0), run_directory)) as attempt,
            LocalProvider(run_directory, instance_types, _TIME_SCALE, billing) as provider,
        ):
            reconciler = Reconciler(fleet, provider, provider, InMemoryStateStore(), provider.clock)
            history = _manage_fleet(attempt, provider, reconciler)
    if error := attempt.get_error():
        raise error
    picture_path = attempt.get_result()["picture"]
    picture_base64 = base64.b64encode(Path(picture_path).read_bytes()).decode()
    result_chart = Chart(
        "The result", "The job's output sections.", f"data:image/png;base64,{picture_base64}"
    )
    report_html = render_fleet_page(
        "The SPITS demo", history, note=_SIMULATION_NOTE, leading_charts=[result_chart]
    )
    units_per_dollar = {
        measurement.type: measurement.units_per_dollar
        for measurement in get_type_measurements(history)
    }
    return DemoFleetResult(picture_path, units_per_dollar, report_html)


def _estimate_cpu_seconds(job: Job) -> float:
    """Extrapolate from one task. This also compiles the kernel, once for all Workers."""
    tasks = list(job.tasks())
    job.setup_worker()
    start_time = time.thread_time()
    job.work(tasks[len(tasks) // 2])
    return (time.thread_time() - start_time) * len(tasks)


def _manage_fleet(
    attempt: RunAttempt, provider: LocalProvider, reconciler: Reconciler
) -> list[HistoryEntry]:
    """Reconcile once per simulated minute until the job ends, and return the fleet's history.

    When half of the tasks are computed, one instance is interrupted.
    """
    start_time, has_interrupted, has_ended = provider.clock(), False, False
    while not has_ended:
        has_ended, status = attempt.wait(0), attempt.get_status()
        if not has_interrupted and 2 * status.computed >= (status.total or 1):
            records = reconciler.store.read_state().instances.values()
            working_ids = [
                record.id for record in records if record.stage == "working" and not record.is_head
            ]
            if working_ids:
                provider.end_instance(working_ids[-1], "interrupted")
                has_interrupted = True
        for event in reconciler.reconcile_once().events:
            if event.kind in ("launched", "draining", "interrupted"):
                minutes = (event.time - start_time) / 60
                description = f"{event.kind:12}{event.instance} {event.type}: {event.reason}"
                print(f"{minutes:3.0f}m {description}", file=sys.stderr)
        provider.apply_directives(reconciler.store.read_directives())
        for _ in range(_POLLS_PER_ITERATION):
            attempt.wait(60 / _TIME_SCALE / _POLLS_PER_ITERATION)
            provider.throttle_workers(attempt.list_ready_workers())
    return reconciler.store.read_history()
