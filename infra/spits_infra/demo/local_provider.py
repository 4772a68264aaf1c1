"""A provider whose instances are real Workers on this host, with simulated prices and speeds."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

import psutil

from spits.errors import UsageError
from spits.processes import ChildProcess
from spits.store.status import RunStatus, WorkerStatus, read_status
from spits.task_resources import SlotResources
from spits.wire.credentials import read_join_credentials
from spits.worker.supervisor import WorkerConfig
from spits_infra.publisher import build_heartbeat, build_job_progress
from spits_optimizer.model import InstanceTypeSpec, JobProgress
from spits_optimizer.provider import (
    BillingTerms,
    InstanceHeartbeat,
    LaunchRequest,
    ProviderInstance,
)
from spits_optimizer.providers.in_memory import InMemoryProvider
from spits_optimizer.state import InstanceDirectives

_ZONE_PRICE_FACTORS = {"here-a": 1.0, "here-b": 1.04}
_HEAD_TYPE = "head.small"
_HEAD_HOURLY_USD = 0.02
_THROTTLE_PERIOD_SECONDS = 0.05


@dataclass(frozen=True)
class LocalInstanceType:
    name: str
    hourly_usd: float
    cpu_share: float
    """The fraction of one CPU's time that a Worker of this type gets."""


class LocalProvider(InMemoryProvider):
    """Launches Workers for the run in `run_directory`.

    Its clock runs `time_scale` times as fast as real time.
    """

    def __init__(
        self,
        run_directory: Path,
        instance_types: Sequence[LocalInstanceType],
        time_scale: float,
        billing: BillingTerms,
    ) -> None:
        start_time, monotonic_start = time.time(), time.monotonic()
        self.clock: Callable[[], float] = lambda: (
            start_time + time_scale * (time.monotonic() - monotonic_start)
        )
        spot_prices = {
            (instance_type.name, zone): instance_type.hourly_usd * factor
            for instance_type in instance_types
            for zone, factor in _ZONE_PRICE_FACTORS.items()
        }
        super().__init__(
            self.clock,
            [InstanceTypeSpec(instance_type.name, 1) for instance_type in instance_types],
            spot_prices,
            {_HEAD_TYPE: _HEAD_HOURLY_USD},
            billing=billing,
        )
        self._run_directory = run_directory
        self._time_scale = time_scale
        self._cpu_shares = {
            instance_type.name: instance_type.cpu_share for instance_type in instance_types
        }
        self._workers: dict[str, ChildProcess] = {}
        self._throttled_ids: set[str] = set()
        self.add_head(_HEAD_TYPE, min(_ZONE_PRICE_FACTORS))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.terminate_instances(list(self._workers))

    def apply_directives(self, directives: InstanceDirectives | None) -> None:
        """Drain the Workers that `directives` lists, as their instances' agents would."""
        for instance_id, worker in self._workers.items():
            if directives and worker.poll() is None and instance_id in directives.drain_ids:
                os.kill(worker.pid, signal.SIGTERM)

    def list_instances(self) -> Sequence[ProviderInstance]:
        for instance_id, worker in list(self._workers.items()):
            if worker.poll() is not None:
                self.end_instance(instance_id)
        return super().list_instances()

    def launch_instances(self, request: LaunchRequest) -> Sequence[ProviderInstance]:
        instances = super().launch_instances(request)
        credentials = read_join_credentials(self._run_directory / "join.json")
        for instance in instances:
            if instance.state != "up" or instance.id in self._workers:
                continue
            config = WorkerConfig(
                name=instance.id,
                manager_address=credentials.manager_address,
                manager_host=credentials.host,
                client_key=credentials.client_key,
                slots=[SlotResources()],
                price=self.prices[instance.type, instance.zone],
                status_directory=str(self._get_status_directory(instance.id)),
            )
            self._workers[instance.id] = ChildProcess("spits.worker.supervisor", config)
        return instances

    def end_instance(
        self, instance_id: str, state: Literal["stopped", "ended", "interrupted"] = "ended"
    ) -> None:
        super().end_instance(instance_id, state)
        if worker := self._workers.pop(instance_id, None):
            worker.stop()

    def get_heartbeats(
        self, instance_ids: Collection[str], now: float
    ) -> dict[str, InstanceHeartbeat]:
        heartbeats = {}
        for instance_id in instance_ids:
            if instance_id not in self._workers:
                continue
            status = _read_status_if_exists(self._get_status_directory(instance_id))
            if not isinstance(status, WorkerStatus):
                continue
            if heartbeat := build_heartbeat(status, time.time()):
                heartbeats[instance_id] = replace(
                    heartbeat,
                    time=now,
                    rate_mean=self._scale_rate(heartbeat.rate_mean),
                    rate_stddev=self._scale_rate(heartbeat.rate_stddev),
                )
        return heartbeats

    def get_progress(self, head_id: str, now: float) -> JobProgress | None:
        status = _read_status_if_exists(self._run_directory)
        if not isinstance(status, RunStatus):
            return None
        progress = build_job_progress(status, is_saved=True, now=time.time())
        if progress is None:
            return None
        return replace(
            progress,
            time=now,
            seconds_left=self._scale_duration(progress.seconds_left),
            task_seconds=self._scale_duration(progress.task_seconds),
        )

    def throttle_workers(self, ready_ids: Collection[str]) -> None:
        """Limit these Workers to their type's CPU share.

        Call this frequently: a Worker runs at full speed until it is passed here.
        """
        for instance_id in (self._workers.keys() & set(ready_ids)) - self._throttled_ids:
            self._throttled_ids.add(instance_id)
            cpu_share = self._cpu_shares[self.actual_instances[instance_id].type]
            arguments = self._workers[instance_id].pid, cpu_share
            threading.Thread(target=_throttle_cpu, args=arguments, daemon=True).start()

    def _get_status_directory(self, instance_id: str) -> Path:
        return self._run_directory / "workers" / instance_id

    def _scale_rate(self, real_rate: float | None) -> float | None:
        return None if real_rate is None else real_rate / self._time_scale

    def _scale_duration(self, real_seconds: float | None) -> float | None:
        return None if real_seconds is None else real_seconds * self._time_scale


def _read_status_if_exists(directory: Path) -> RunStatus | WorkerStatus | None:
    with contextlib.suppress(UsageError):
        return read_status(directory)
    return None


def _throttle_cpu(worker_pid: int, cpu_share: float) -> None:
    """Suspend the Worker's slots for all but `cpu_share` of each period, until one exits."""
    with contextlib.suppress(psutil.Error):
        slots = psutil.Process(worker_pid).children()
        while slots:
            for slot in slots:
                slot.suspend()
            time.sleep((1 - cpu_share) * _THROTTLE_PERIOD_SECONDS)
            for slot in slots:
                slot.resume()
            time.sleep(cpu_share * _THROTTLE_PERIOD_SECONDS)
