"""A submitted run, which any client can find by its id, inspect and tear down."""

import contextlib
import dataclasses
import time
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from spits.decoding import format_suggestion
from spits.errors import UsageError
from spits.store.status import RunStatus
from spits_infra.aws.account import AwsAccount
from spits_infra.log_filter import RepeatedMessageFilter, create_filtered_logger
from spits_infra.run_spec import (
    POLL_SECONDS,
    CloudRunSpec,
    HeadStatus,
    ObjectKeys,
    decode_cloud_document,
)
from spits_optimizer.provider import ProviderInstance
from spits_optimizer.providers.aws.config import DEFAULT_TABLE_NAME
from spits_optimizer.providers.aws.instances import Ec2InstanceClient
from spits_optimizer.providers.aws.registry import RunRegistration
from spits_optimizer.providers.aws.store import DynamoStateStore
from spits_optimizer.reconcile.observe import MAX_LISTING_LAG_SECONDS
from spits_optimizer.reconcile.reconciler import LockHeldError
from spits_optimizer.state import FleetPhase, FleetState, RequestedEndState

_INTERRUPTING_PHASES = ("stopped", "no_boot", "budget", "time")
_LOG_TAIL_LINE_COUNT = 12


@dataclass(frozen=True)
class RunSnapshot:
    status: RunStatus
    """The head's status, corrected for a head that is lost or a fleet that was stopped."""
    head_status: HeadStatus | None
    fleet_state: FleetState
    running_instances: list[ProviderInstance]
    phase: FleetPhase
    """The fleet's phase; `waiting` until the optimizer has seen this attempt's head."""

    @property
    def is_finished(self) -> bool:
        return self.status.state != "running"

    @property
    def is_torn_down(self) -> bool:
        return self.is_finished and not (self.running_instances or self.fleet_state.instances)


class CloudRun:
    def __init__(self, account: AwsAccount, run_spec: CloudRunSpec) -> None:
        self.account = account
        self.spec = run_spec
        self.id = run_spec.run_id
        self.head_token_prefix = f"{run_spec.run_id}-{run_spec.attempt}"
        """The prefix of the idempotency token with which this attempt's head is launched."""
        self.state_store = DynamoStateStore(
            account.get_client("dynamodb"), DEFAULT_TABLE_NAME, run_spec.run_id
        )
        self.registration = RunRegistration.from_json(run_spec.registration_json)

    @staticmethod
    def find_by_id(account: AwsAccount, run_id: str) -> CloudRun:
        """Return the latest attempt of the run. Raise UsageError if there is no such run."""
        spec_objects = list(account.bucket.list_objects(f"start/{run_id}/order-"))
        if not spec_objects:
            suggestion = format_suggestion(run_id, _list_latest_spec_keys(account))
            hint = suggestion or " `spits cloud list` shows the runs."
            raise UsageError(f"{account.region} has no run {run_id!r}.{hint}")
        return _read_run(account, spec_objects[-1].key)

    @staticmethod
    def list_recent(account: AwsAccount, count: int) -> list[CloudRun]:
        """Return the last `count` runs and all that are still registered, oldest first."""
        spec_keys = _list_latest_spec_keys(account)
        selected_ids = {*list(spec_keys)[-count:], *account.get_registry().read_registrations()}
        return [
            _read_run(account, key) for run_id, key in spec_keys.items() if run_id in selected_ids
        ]

    def format_command(self, subcommand: str) -> str:
        return f"spits cloud {subcommand} {self.id} --region {self.account.region}"

    def get_snapshot(self) -> RunSnapshot:
        # Instances are listed first: a head that has ended by then has uploaded its final status.
        instances = Ec2InstanceClient(self.account.get_client("ec2"), self.id).list_instances()
        content = self.account.bucket.read_if_exists(self.spec.keys.head_status)
        fleet_state = self.state_store.read_state()
        head_status = decode_cloud_document(HeadStatus, content) if content else None
        heads = [
            instance
            for instance in instances
            if (instance.token or "").startswith(f"{self.head_token_prefix}-")
        ]
        first_launch_time = min((head.launched_at for head in heads), default=0)
        optimizer_has_seen_head = (fleet_state.head_launched_at or 0) >= first_launch_time
        phase = fleet_state.phase if optimizer_has_seen_head else "waiting"

        if head_status:
            status = head_status.run_status
        else:
            status = RunStatus(job=self.spec.job_name, waiting_for="the head to boot")
        if not (self._is_head_alive(heads) or (head_status and head_status.is_saved)):
            error = self._describe_head_loss(head_status)
            status = replace(status, state="interrupted", error=error, workers=[])
        if status.state == "interrupted" and phase in _INTERRUPTING_PHASES:
            status = replace(status, error=fleet_state.phase_reason)
        elif status.state == "interrupted" and not status.error:
            error = "The run lease expired: the optimizer did not renew it. See the Lambda's log."
            status = replace(status, error=error)
        if status.state != "running":
            status = replace(status, waiting_for=None, seconds_left=None)
        running_instances = [instance for instance in instances if instance.state == "up"]
        return RunSnapshot(status, head_status, fleet_state, running_instances, phase)

    def build_summary(self, snapshot: RunSnapshot) -> dict[str, Any]:
        """Return the run's document for --json: the fleet's fields and the job's status."""
        return {
            "run": self.id,
            "region": self.account.region,
            "phase": snapshot.phase,
            "cost": snapshot.fleet_state.cost,
            "max_cost": self.registration.fleet.max_cost,
            "instances": len(snapshot.running_instances),
            **msgspec.to_builtins(snapshot.status),
        }

    def read_logs(self, role: str = "") -> dict[str, str]:
        """Return the instance logs of all attempts by key; with `role`, only that role's."""
        bucket, logs = self.account.bucket, {}
        for attempt in range(1, self.spec.attempt + 1):
            for info in bucket.list_objects(ObjectKeys(self.id, attempt).get_log_key(role)):
                logs[info.key] = bucket.read_object(info.key).decode(errors="replace")
        return logs

    def read_log_tail(self, role: str) -> str:
        """Return the last lines of one of this attempt's logs, to append to a message, or ""."""
        bucket = self.account.bucket
        info = next(bucket.list_objects(self.spec.keys.get_log_key(role)), None)
        if info is None:
            return ""
        lines = bucket.read_object(info.key).decode(errors="replace").splitlines()
        return "\n  ".join([f"\nThe end of a {role}'s log:", *lines[-_LOG_TAIL_LINE_COUNT:]])

    def request_end_state(self, end_state: RequestedEndState | None) -> RunRegistration | None:
        """Register `end_state` for the optimizer to act on, and return the new registration.

        Returns None, and changes nothing, if a later attempt has superseded this one.
        """
        if CloudRun.find_by_id(self.account, self.id).spec.attempt != self.spec.attempt:
            return None
        registration = dataclasses.replace(self.registration, requested_end_state=end_state)
        self.account.get_registry().put_registration(registration)
        return registration

    def tear_down(self, snapshot: RunSnapshot | None = None) -> RunSnapshot:
        """Stop the run if it is running. Return when its results are saved and no instance is left.

        This process runs the reconciler itself, so it works even if the Lambda does not.
        """
        snapshot, reconciler = snapshot or self.get_snapshot(), None
        log = create_filtered_logger(RepeatedMessageFilter(history_size=None))
        while not snapshot.is_torn_down:
            end_state = _choose_end_state(snapshot)
            if reconciler is None or reconciler.requested_end_state != end_state:
                if (registration := self.request_end_state(end_state)) is None:
                    break
                reconciler = registration.create_reconciler()
            # A Lambda that crashed holds the state lock until that expires.
            with contextlib.suppress(LockHeldError):
                entry = reconciler.reconcile_once()
                # In `waiting`, the warnings only concern a head that EC2 does not list yet.
                if entry.phase != "waiting":
                    for warning in sorted(entry.warnings):
                        log.warning("%s", warning)
            snapshot = self.get_snapshot()
            if _choose_end_state(snapshot) == end_state and not snapshot.is_torn_down:
                time.sleep(POLL_SECONDS)
                snapshot = self.get_snapshot()
        return snapshot

    def _is_head_alive(self, heads: list[ProviderInstance]) -> bool:
        if heads:
            return any(head.state == "up" for head in heads)
        # EC2's listing is eventually consistent.
        return time.time() - self.registration.registered_at < MAX_LISTING_LAG_SECONDS

    def _describe_head_loss(self, head_status: HeadStatus | None) -> str:
        if head_status is None:
            return f"The head ended before it had booted.{self.read_log_tail('head')}"
        return "The head was lost. The results up to its last half minute are in the bucket."


def _choose_end_state(snapshot: RunSnapshot) -> RequestedEndState | None:
    """Return the state to request from the optimizer.

    `done` and `failed` terminate the head at once. None lets the optimizer detect a lost head.
    """
    if not snapshot.is_finished:
        # A head that has never uploaded a status has nothing to save.
        has_nothing_to_save = snapshot.head_status is None and snapshot.phase == "stopped"
        return "failed" if has_nothing_to_save else "stopped"
    if snapshot.head_status and snapshot.head_status.is_saved:
        return "done" if snapshot.status.state == "done" else "failed"
    return None


def _read_run(account: AwsAccount, spec_key: str) -> CloudRun:
    content = account.bucket.read_object(spec_key)
    return CloudRun(account, decode_cloud_document(CloudRunSpec, content))


def _list_latest_spec_keys(account: AwsAccount) -> dict[str, str]:
    """Map each run id to the key of its latest attempt's spec, oldest attempt first."""
    latest_specs = {
        info.key.split("/")[1]: info
        for info in account.bucket.list_objects("start/")
        if "/order-" in info.key
    }
    run_ids = sorted(latest_specs, key=lambda run_id: latest_specs[run_id].modified_at)
    return {run_id: latest_specs[run_id].key for run_id in run_ids}
