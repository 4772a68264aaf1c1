"""The optimizer service's HTTP API, live report and Prometheus metrics."""

import secrets
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

import spits
from spits.errors import SpitsError, UsageError
from spits_optimizer.config import PolicyName, PolicyOptions, parse_batch_fraction
from spits_optimizer.policies import build_policy
from spits_optimizer.providers.aws.config import build_billing_terms
from spits_optimizer.reconcile.context import SECONDS_PER_DAY
from spits_optimizer.reconcile.reconciler import LockHeldError
from spits_optimizer.report.pages import render_fleet_page
from spits_optimizer.service.reconcile_loop import ReconcileLoop
from spits_optimizer.snapshot_json import MAX_SNAPSHOT_BYTES, encode_plan, parse_snapshot
from spits_optimizer.state import (
    FleetEvent,
    FleetPhase,
    HistoryEntry,
    InstanceRecord,
    InstanceTypeSample,
)

_EXAMPLE_SNAPSHOT = {
    "instances": [
        {
            "id": "i-1",
            "type": "c5.large",
            "zone": "a",
            "price": 0.03,
            "rate_mean": 9,
            "rate_stddev": 1,
        },
        {
            "id": "i-2",
            "type": "m4.large",
            "zone": "a",
            "price": 0.04,
            "rate_mean": 6,
            "rate_stddev": 1,
        },
    ],
    "prices": [{"type": "c5.large", "zone": "b", "price": 0.028}],
}
_SNAPSHOT_BODY = {"required": True, "content": {"application/json": {"example": _EXAMPLE_SNAPSHOT}}}
_DRY_RUN_NOTE = "Dry run: the last reconcile iteration shows the planned actions."


@dataclass
class FleetView:
    phase: FleetPhase
    reason: str
    paused: bool
    dry_run: bool
    permit_until: float
    instances: list[InstanceRecord]
    types: tuple[InstanceTypeSample, ...]
    held: tuple[str, ...]
    problems: tuple[str, ...]


@dataclass
class CostView:
    cost: float
    cost_today: float
    cost_per_hour: float
    max_cost: float | None
    max_cost_per_day: float | None


class LiveReportCache:
    """Reads only new history entries, and renders the report again only if there are any."""

    def __init__(self, loop: ReconcileLoop, run_name: str) -> None:
        self._loop = loop
        self._run_name = run_name
        self._entries_by_number: dict[int, HistoryEntry] = {}
        self._page: str | None = None
        self._last_rendered_entry: HistoryEntry | None = None
        self._lock = threading.Lock()

    def get_page(self) -> str:
        with self._lock:
            entries = self._read_entries()
            is_dry_run = self._loop.reconciler.fleet.dry_run
            if is_dry_run and self._loop.last_entry:
                entries.append(self._loop.last_entry)
            last_entry = entries[-1] if entries else None
            if self._page is None or self._last_rendered_entry != last_entry:
                self._page = render_fleet_page(
                    self._run_name,
                    entries,
                    note=_DRY_RUN_NOTE if is_dry_run else None,
                    refresh_seconds=max(2, round(self._loop.interval_seconds / 2)),
                )
                self._last_rendered_entry = last_entry
            return self._page

    def _read_entries(self) -> list[HistoryEntry]:
        store = self._loop.reconciler.store
        new_count = store.read_state().iteration_count - max(self._entries_by_number, default=0)
        if new_count > 0:
            # One extra entry, in case an iteration ends between the two reads.
            for entry in store.read_history(new_count + 1):
                self._entries_by_number[entry.number] = entry
        return [self._entries_by_number[number] for number in sorted(self._entries_by_number)]


class PrometheusCollector(Collector):
    """Exports the last reconcile iteration. The metric names call an iteration a pass."""

    def __init__(self, loop: ReconcileLoop) -> None:
        self._loop = loop

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily(
            "spits_failed_passes", "Reconcile iterations that failed.", self._loop.failure_count
        )
        if (entry := self._loop.last_entry) is None:
            return
        yield CounterMetricFamily("spits_passes", "Reconcile iterations recorded.", entry.number)
        for name, help_text, value in (
            ("last_pass_timestamp_seconds", "When the last reconcile iteration ran.", entry.time),
            (
                "permit_until_timestamp_seconds",
                "When the run lease expires.",
                entry.lease_expires_at,
            ),
            ("cost_dollars", "The run's total cost.", entry.cost),
            ("cost_dollars_per_hour", "The fleet's current hourly cost.", entry.cost_per_hour),
            ("problems", "Warnings of the last reconcile iteration.", len(entry.warnings)),
        ):
            yield GaugeMetricFamily(f"spits_{name}", help_text, value)
        for name, attribute, help_text in (
            ("instances", "instance_count", "Workers of this type."),
            ("rate_mean", "rate_mean", "Units per second of one worker."),
            ("units_per_dollar", "units_per_dollar", "Units per dollar."),
        ):
            family = GaugeMetricFamily(f"spits_{name}", help_text, labels=["type"])
            for sample in entry.types:
                if (sample_value := getattr(sample, attribute)) is not None:
                    family.add_metric([sample.type], sample_value)
            yield family


def create_app(loop: ReconcileLoop, run_name: str, token: str) -> FastAPI:
    reconciler = loop.reconciler
    fleet, store = reconciler.fleet, reconciler.store
    app = FastAPI(title="SPITS optimizer", version=spits.__version__)
    # Prevents DNS rebinding, which would let any web page read the responses.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])

    def require_token(
        authorization: Annotated[
            HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))
        ],
    ) -> None:
        if not (
            authorization
            and secrets.compare_digest(authorization.credentials.encode(), token.encode())
        ):
            detail = "This needs the service's token, as `Authorization: Bearer TOKEN`."
            raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})

    @app.exception_handler(SpitsError)
    def handle_error(_: Request, error: SpitsError) -> JSONResponse:
        if isinstance(error, UsageError):
            status_code = 422
        elif isinstance(error, LockHeldError):
            status_code = 409
        else:
            status_code = 502
        return JSONResponse({"detail": str(error).encode(errors="replace").decode()}, status_code)

    report_cache = LiveReportCache(loop, run_name)

    @app.get("/", name="report", response_class=HTMLResponse)
    def get_report() -> str:
        """Return the fleet's report, which refreshes automatically."""
        return report_cache.get_page()

    @app.get("/health", name="health")
    def get_health(response: Response) -> dict[str, Any]:
        """Respond with 503 if the last iteration failed, or none has run for 3 minutes."""
        response.status_code = 200 if loop.is_healthy else 503
        last_time = loop.last_entry.time if loop.last_entry else None
        return {"ok": loop.is_healthy, "last_pass": last_time, "error": loop.last_error}

    @app.get("/fleet")
    def get_fleet() -> FleetView:
        """Return the instances, the rates by type, and any deferred actions and warnings."""
        state, entry = store.read_state(), loop.last_entry
        return FleetView(
            phase=state.phase,
            reason=state.phase_reason,
            paused=state.paused,
            dry_run=fleet.dry_run,
            permit_until=state.lease_expires_at,
            instances=list(state.instances.values()),
            types=entry.types if entry else (),
            held=entry.deferred_actions if entry else (),
            problems=entry.warnings if entry else (),
        )

    @app.get("/decisions", name="decisions")
    def list_decisions(passes: Annotated[int, Query(ge=1, le=10_000)] = 60) -> list[FleetEvent]:
        """List the events of the last `passes` reconcile iterations, oldest first.

        In a dry run, list the planned events of the last iteration.
        """
        entries = (
            [loop.last_entry] if fleet.dry_run and loop.last_entry else store.read_history(passes)
        )
        return [event for entry in entries for event in entry.events]

    @app.get("/cost", name="cost")
    def get_cost() -> CostView:
        """Return the costs in USD, as of the last reconcile iteration."""
        state = store.read_state()
        last_day = (state.reconciled_at or 0) // SECONDS_PER_DAY
        is_same_day = last_day == reconciler.clock() // SECONDS_PER_DAY
        overhead_usd = build_billing_terms(fleet).hourly_overhead_usd
        return CostView(
            cost=state.cost,
            cost_today=state.cost_today if is_same_day else 0,
            cost_per_hour=sum(record.price + overhead_usd for record in state.instances.values()),
            max_cost=fleet.max_cost,
            max_cost_per_day=fleet.max_cost_per_day,
        )

    @app.post("/plan", name="plan", openapi_extra={"requestBody": _SNAPSHOT_BODY})
    async def compute_plan(
        request: Request,
        policy: PolicyName = fleet.policy,
        batch: str = str(fleet.batch),
        weight_cost: float | None = fleet.weight_cost,
        weight_speed: float | None = fleet.weight_speed,
    ) -> dict[str, Any]:
        """Return the policy's plan for a snapshot, without applying it."""
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_SNAPSHOT_BYTES:
                break
        options = PolicyOptions(
            policy=policy,
            batch=parse_batch_fraction(batch),
            weight_cost=weight_cost,
            weight_speed=weight_speed,
        )
        snapshot = await run_in_threadpool(parse_snapshot, bytes(body), "The snapshot")
        return encode_plan(build_policy(options)(snapshot, {})[0])

    def set_paused(paused: bool) -> dict[str, bool]:
        if fleet.dry_run:
            raise UsageError("This service is a dry run, and changes nothing.")
        reconciler.retry_while_locked(lambda: reconciler.set_paused(paused))
        return {"paused": paused}

    @app.post("/pause", name="pause", dependencies=[Depends(require_token)])
    def pause_fleet() -> dict[str, bool]:
        """Suspend launches and swaps. Instances keep working, and cost limits still apply."""
        return set_paused(True)

    @app.post("/resume", name="resume", dependencies=[Depends(require_token)])
    def resume_fleet() -> dict[str, bool]:
        """Resume launches and swaps after a pause."""
        return set_paused(False)

    @app.get("/metrics", name="metrics", response_class=Response)
    def get_metrics() -> Response:
        """Return the metrics in the Prometheus text format."""
        return Response(generate_latest(PrometheusCollector(loop)), media_type=CONTENT_TYPE_LATEST)

    return app
