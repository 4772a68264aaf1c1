"""The Lambda's entry point, which runs one reconcile iteration per event and run."""

import functools
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from spits.decoding import encode
from spits.errors import SpitsError
from spits_optimizer.providers.aws.clients import create_client
from spits_optimizer.providers.aws.config import (
    DEFAULT_TABLE_NAME,
    AwsFleetConfig,
    parse_fleet_environment,
)
from spits_optimizer.providers.aws.provider import create_aws_reconciler
from spits_optimizer.providers.aws.registry import RunRegistration, RunRegistry
from spits_optimizer.reconcile.reconciler import LockHeldError, Reconciler
from spits_optimizer.state import PreemptionNotice

_MAX_CONCURRENT_RUNS = 16
_NOTICES_BY_DETAIL_TYPE: dict[str, PreemptionNotice] = {
    "EC2 Spot Instance Interruption Warning": "interruption",
    "EC2 Instance Rebalance Recommendation": "rebalance",
}


def handler(event: Any, context: Any = None) -> dict[str, Any]:
    """Reconcile the runs in SPITS_REGISTRY, or else the one run that the environment defines."""
    request_id = getattr(context, "aws_request_id", None)
    event = event if isinstance(event, dict) else {}
    try:
        if registry_name := os.environ.get("SPITS_REGISTRY"):
            return _reconcile_registered_runs(registry_name, event, request_id)
        reconciler = _get_reconciler(parse_fleet_environment(os.environ))
        return _reconcile_run(reconciler, event, request_id)
    except SpitsError as error:
        _write_log("ERROR", str(error), request=request_id)
        raise


def _reconcile_registered_runs(
    registry_name: str, event: dict[str, Any], request_id: str | None
) -> dict[str, Any]:
    """Reconcile concurrently, so that a slow or failing run cannot let another's lease expire."""
    registry = _get_registry(registry_name, os.environ.get("AWS_REGION"))

    def reconcile_registered_run(run_name: str, registration_json: str) -> dict[str, Any]:
        registration, reconciler = _load_registration(registration_json)
        response = _reconcile_run(reconciler, event, request_id)
        has_ended = response.get("phase", "running") != "running"
        if has_ended and registration.is_finished(reconciler.store.read_state()):
            registry.remove_registration(run_name, registration_json)
        return response

    with ThreadPoolExecutor(_MAX_CONCURRENT_RUNS) as executor:
        futures = [
            executor.submit(reconcile_registered_run, run_name, registration_json)
            for run_name, registration_json in registry.read_registrations().items()
        ]
    return {"status": "ok", "runs": [future.result() for future in futures]}


def _reconcile_run(
    reconciler: Reconciler, event: dict[str, Any], request_id: str | None
) -> dict[str, Any]:
    fleet = reconciler.fleet
    assert isinstance(fleet, AwsFleetConfig)
    run_fields = {"run": fleet.run, "dry_run": fleet.dry_run}
    write_log = functools.partial(_write_log, **run_fields, request=request_id)
    notice = _NOTICES_BY_DETAIL_TYPE.get(str(event.get("detail-type")))
    detail = event.get("detail")
    instance_id = detail.get("instance-id") if isinstance(detail, dict) else None
    # EC2 sends events for every instance in the account, and they contain no tags.
    if instance_id and not reconciler.has_instance(str(instance_id)):
        write_log("INFO", f"{instance_id} does not belong to this run.")
        return {"status": "ignored", **run_fields}
    if notice and instance_id:
        # A notice must not be dropped, so wait for the lock. If that fails, Lambda redelivers it.
        notices = [(str(instance_id), notice)]
        entry = reconciler.retry_while_locked(lambda: reconciler.reconcile_once(notices))
    else:
        try:
            entry = reconciler.reconcile_once()
        except LockHeldError as error:
            write_log("INFO", str(error))
            return {"status": "busy", **run_fields}
    document = json.loads(json.dumps(entry, default=encode))
    for fleet_event in document["events"]:
        fields = {key: value for key, value in fleet_event.items() if key not in ("reason", "time")}
        write_log("INFO", fleet_event["reason"], **fields)
    for warning in entry.warnings:
        write_log("WARNING", warning)
    summary = {key: document[key] for key in ("phase", "cost", "cost_per_hour", "held")}
    write_log("INFO", "The reconcile iteration is complete.", **summary)
    return {"status": "ok", **run_fields, **document}


@functools.lru_cache(maxsize=1)
def _get_reconciler(fleet: AwsFleetConfig) -> Reconciler:
    """Return a reconciler that a warm Lambda reuses, with its clients and their caches."""
    return create_aws_reconciler(fleet, lambda: time.time())


@functools.lru_cache(maxsize=_MAX_CONCURRENT_RUNS)
def _load_registration(registration_json: str) -> tuple[RunRegistration, Reconciler]:
    registration = RunRegistration.from_json(registration_json)
    return registration, registration.create_reconciler(lambda: time.time())


@functools.lru_cache(maxsize=1)
def _get_registry(registry_name: str, region: str | None) -> RunRegistry:
    return RunRegistry(create_client("dynamodb", region), DEFAULT_TABLE_NAME, registry_name)


def _write_log(level: str, message: str, /, **fields: Any) -> None:
    line = json.dumps({"level": level, "message": message, **fields})
    print(f"{line}\n", end="", flush=True)  # A single write, so that threads do not interleave.
