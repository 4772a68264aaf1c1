"""The registry of the runs that one deployed Lambda reconciles, stored in the state table."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from spits.decoding import decode, encode, stored_name
from spits.errors import UsageError
from spits.formats import Upgrade, upgrade_document
from spits_optimizer.config import encode_fleet_config
from spits_optimizer.provider import ConfigurationError
from spits_optimizer.providers.aws.clients import (
    AwsClient,
    paginate_items,
    suppress_aws_errors,
    translate_aws_errors,
)
from spits_optimizer.providers.aws.config import AwsFleetConfig
from spits_optimizer.providers.aws.provider import create_aws_reconciler
from spits_optimizer.providers.aws.template import LaunchOverrides
from spits_optimizer.reconcile.observe import MAX_LISTING_LAG_SECONDS
from spits_optimizer.reconcile.reconciler import Reconciler
from spits_optimizer.state import FleetState, RequestedEndState

REGISTRATION_UPGRADES: list[Upgrade] = []

_DEREGISTRATION_DELAY_SECONDS = 2 * MAX_LISTING_LAG_SECONDS


@dataclass(frozen=True)
class RunRegistration:
    fleet: AwsFleetConfig
    registered_at: float = field(metadata=stored_name("time"))
    launch_overrides: LaunchOverrides | None = field(default=None, metadata=stored_name("boot"))
    requested_end_state: RequestedEndState | None = field(
        default=None, metadata=stored_name("verdict")
    )
    format: int = len(REGISTRATION_UPGRADES) + 1

    def to_json(self) -> str:
        return json.dumps(encode(self) | {"fleet": encode_fleet_config(self.fleet)}, default=encode)

    @staticmethod
    def from_json(text: str) -> RunRegistration:
        source = "A registered run"
        try:
            document = upgrade_document(json.loads(text), REGISTRATION_UPGRADES, source)
        except UsageError as error:
            raise ConfigurationError(str(error)) from None
        return decode(RunRegistration, document, source)

    def create_reconciler(self, clock: Callable[[], float] = time.time) -> Reconciler:
        return create_aws_reconciler(
            self.fleet, clock, self.launch_overrides, self.requested_end_state
        )

    def is_finished(self, state: FleetState) -> bool:
        """Return True if the run has no instance, and a delayed listing can no longer show one."""
        if not self.fleet.head or state.instances or state.pending_launches:
            return False
        last_change_at = max(self.registered_at, state.phase_since)
        return (state.reconciled_at or 0) - last_change_at > _DEREGISTRATION_DELAY_SECONDS


class RunRegistry:
    def __init__(self, dynamodb: AwsClient, table_name: str, registry_name: str) -> None:
        self._dynamodb = dynamodb
        self._table_name = table_name
        self._partition_key = {"S": f"#{registry_name}"}  # A run's name cannot start with "#".

    def read_registrations(self) -> dict[str, str]:
        """Return the JSON of each registration, by run name."""
        with translate_aws_errors("dynamodb:Query"):
            items = paginate_items(
                self._dynamodb,
                "query",
                "Items",
                TableName=self._table_name,
                KeyConditionExpression="#run = :run",
                ExpressionAttributeNames={"#run": "run"},
                ExpressionAttributeValues={":run": self._partition_key},
                ConsistentRead=True,
            )
            return {item["item"]["S"]: item["content"]["S"] for item in items}

    def put_registration(self, registration: RunRegistration) -> None:
        item = self._build_key(registration.fleet.run) | {"content": {"S": registration.to_json()}}
        with translate_aws_errors("dynamodb:PutItem"):
            self._dynamodb.put_item(TableName=self._table_name, Item=item)

    def remove_registration(self, run_name: str, expected_json: str) -> None:
        """Remove the registration, unless it has changed from `expected_json`."""
        with (
            suppress_aws_errors("ConditionalCheckFailedException"),
            translate_aws_errors("dynamodb:DeleteItem"),
        ):
            self._dynamodb.delete_item(
                TableName=self._table_name,
                Key=self._build_key(run_name),
                ConditionExpression="content = :content",
                ExpressionAttributeValues={":content": {"S": expected_json}},
            )

    def _build_key(self, run_name: str) -> dict[str, Any]:
        return {"run": self._partition_key, "item": {"S": run_name}}
