"""Displays a run's progress: a bar on a terminal, and periodic lines elsewhere."""

import sys
import time
from typing import TYPE_CHECKING

from spits.store.status import RunStatus
from spits.units import format_count, format_duration, format_quantity

if TYPE_CHECKING:
    from spits.launch.run_handle import RunHandle

_REFRESH_SECONDS = 0.2


def format_progress(status: RunStatus) -> str:
    """Return one line with the task counts, throughput, remaining time and Workers."""
    if status.total is None:
        parts = [format_count(status.computed, "task")]
    else:
        parts = [f"{status.computed:,}/{format_count(status.total, 'task')}"]
    if status.failed:
        parts.append(f"{status.failed:,} failed")
    if status.units_per_second:
        parts.append(f"{format_quantity(status.units_per_second)} {status.unit}/s")
    if status.state != "running":
        return ", ".join([*parts, format_duration(status.seconds)])
    if status.waiting_for:
        parts.append(f"waiting for {status.waiting_for}")
    elif status.seconds_left is not None:
        parts.append(f"{format_duration(round(status.seconds_left))} left")
    if status.workers:
        slots = format_count(sum(worker.slots for worker in status.workers), "slot")
        parts.append(f"{format_count(len(status.workers), 'Worker')} ({slots})")
    return ", ".join(parts)


def wait_for_run(handle: RunHandle, shows_progress: bool = True) -> None:
    """Block until the run ends, and meanwhile display its progress on standard error."""
    if not shows_progress:
        handle.wait()
    elif sys.stderr.isatty():
        _show_progress_bar(handle)
    else:
        _print_progress_lines(handle)


def _print_progress_lines(handle: RunHandle) -> None:
    interval_seconds = handle.initial_progress_interval_seconds
    while not handle.wait(interval_seconds):
        line = f"{time.strftime('%H:%M:%S')} {handle.get_status().job}: {handle.format_progress()}"
        print(line, file=sys.stderr, flush=True)
        interval_seconds = min(2 * interval_seconds, handle.max_progress_interval_seconds)


def _show_progress_bar(handle: RunHandle) -> None:
    if handle.wait(_REFRESH_SECONDS):
        return  # A short run does not pay for importing rich.
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = BarColumn(bar_width=None), TextColumn("{task.description}", markup=False)
    with Progress(
        *columns, console=Console(stderr=True), auto_refresh=False, transient=True, expand=True
    ) as progress:
        bar = progress.add_task("", total=None)
        while not handle.wait(_REFRESH_SECONDS):
            status = handle.get_status()
            progress.update(
                bar,
                description=handle.format_progress(),
                completed=status.computed + status.failed,
                total=status.total,
                refresh=True,
            )
