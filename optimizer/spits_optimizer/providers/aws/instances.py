"""Lists, launches and terminates the EC2 instances of one run."""

import re
from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any, Literal

from spits_optimizer.provider import (
    BillingTerms,
    ConfigurationError,
    InsufficientCapacityError,
    LaunchRejectedError,
    LaunchRequest,
    ProviderInstance,
    QuotaExceededError,
)
from spits_optimizer.providers.aws.clients import (
    AwsClient,
    AwsError,
    build_filters,
    paginate_items,
    translate_aws_errors,
)

RUN_TAG, ROLE_TAG, LAUNCH_TAG = "spits:run", "spits:role", "spits:launch"

_CAPACITY_ERROR_CODES = (
    "InsufficientCapacity",
    "InsufficientFreeAddressesInSubnet",
    "InsufficientInstanceCapacity",
    "InsufficientVolumeCapacity",
    "SpotMaxPriceTooLow",
    "UnfulfillableCapacity",
    "Unsupported",
)
_QUOTA_ERROR_CODES = ("InstanceLimitExceeded", "MaxSpotInstanceCountExceeded", "VcpuLimitExceeded")
_REJECTION_CODE_PREFIXES = (
    "AuthFailure.",
    "Blocked",
    "Invalid",
    "MissingParameter",
    "OptInRequired",
    "PendingVerification",
    "Unsupported",
    "VolumeLimitExceeded",
)
"""The other error codes that guarantee that nothing was launched."""
_INTERRUPTION_REASON_CODE = "Server.SpotInstanceTermination"
_MAX_INSTANCES_PER_CALL = 1000
"""The size of EC2's throttling token buckets for launched and for terminated instances."""
_STATES_BY_EC2_NAME: dict[str, Literal["up", "stopped"]] = {
    "pending": "up",
    "running": "up",
    "stopping": "stopped",
    "stopped": "stopped",
}


class Ec2InstanceClient:
    def __init__(self, ec2: AwsClient, run_name: str, billing: BillingTerms | None = None) -> None:
        self._ec2 = ec2
        self._run_name = run_name
        self._billing = billing
        ec2.meta.events.register_first(
            "needs-retry.ec2.RunInstances", _skip_retry_on_capacity_error, unique_id=__name__
        )

    def list_instances(self) -> list[ProviderInstance]:
        with translate_aws_errors("ec2:DescribeInstances"):
            reservations = paginate_items(
                self._ec2,
                "describe_instances",
                "Reservations",
                Filters=build_filters({f"tag:{RUN_TAG}": [self._run_name]}),
                MaxResults=1000,
            )
            return [
                self._parse_instance(description)
                for reservation in reservations
                for description in reservation["Instances"]
            ]

    def launch_instances(
        self, request: LaunchRequest, launch_arguments: dict[str, Any], role: str = "worker"
    ) -> list[ProviderInstance]:
        """Launch `request`, with the template, subnet and image in `launch_arguments`."""
        tag_values = {RUN_TAG: self._run_name, ROLE_TAG: role, LAUNCH_TAG: request.token}
        tags = [{"Key": key, "Value": value} for key, value in tag_values.items()]
        arguments = dict(launch_arguments)
        if request.spot:
            options = {"SpotInstanceType": "one-time", "InstanceInterruptionBehavior": "terminate"}
            arguments["InstanceMarketOptions"] = {"MarketType": "spot", "SpotOptions": options}
        if re.match(r"t[2-9]", request.type):
            # Burstable types default to unlimited credits, at a surcharge that no price includes.
            arguments["CreditSpecification"] = {"CpuCredits": "standard"}
        try:
            with translate_aws_errors("ec2:RunInstances"):
                reservation = self._ec2.run_instances(
                    **arguments,
                    InstanceType=request.type,
                    MinCount=1,
                    MaxCount=min(request.count, _MAX_INSTANCES_PER_CALL),
                    ClientToken=request.token,
                    InstanceInitiatedShutdownBehavior="terminate",
                    TagSpecifications=[
                        {"ResourceType": resource_type, "Tags": tags}
                        for resource_type in ("instance", "volume")
                    ],
                )
        except AwsError as error:
            if error.code in _CAPACITY_ERROR_CODES:
                raise InsufficientCapacityError(
                    f"There is no capacity for {request.type} in {request.zone} ({error.code})."
                ) from None
            if error.code in _QUOTA_ERROR_CODES:
                raise QuotaExceededError(str(error)) from None
            if error.code.startswith(_REJECTION_CODE_PREFIXES):
                raise LaunchRejectedError(str(error)) from None
            raise
        return [
            ProviderInstance(
                id=description["InstanceId"],
                type=request.type,
                zone=request.zone,
                spot=request.spot,
                launched_at=description["LaunchTime"].timestamp(),
                token=request.token,
                billing=self._billing,
            )
            for description in reservation["Instances"]
        ]

    def terminate_instances(self, instance_ids: Collection[str]) -> list[str]:
        try:
            return self._terminate_in_batches(instance_ids)
        except ConfigurationError:
            # The IAM permission is conditional on the run's tag. EC2 therefore denies the whole
            # call if it includes an id that EC2 does not know yet, or no longer knows.
            tagged_ids = {instance.id for instance in self.list_instances()}
            if tagged_ids.issuperset(instance_ids):
                raise
            return self._terminate_in_batches(
                [instance_id for instance_id in instance_ids if instance_id in tagged_ids]
            )

    def _terminate_in_batches(self, instance_ids: Collection[str]) -> list[str]:
        """One rejected id fails its whole call, so repeat the call without that id."""
        remaining_ids, terminated_ids, last_error = list(instance_ids), [], None
        while batch := remaining_ids[:_MAX_INSTANCES_PER_CALL]:
            try:
                with translate_aws_errors("ec2:TerminateInstances"):
                    self._ec2.terminate_instances(InstanceIds=batch)
                terminated_ids += batch
                handled_ids = set(batch)
            except AwsError as error:
                handled_ids = set(re.findall(r"i-[0-9a-f]+", error.text)) & set(batch)
                if not handled_ids:
                    raise
                if error.code != "InvalidInstanceID.NotFound":
                    last_error = error
            remaining_ids = [
                instance_id for instance_id in remaining_ids if instance_id not in handled_ids
            ]
        if last_error:
            raise last_error
        return terminated_ids

    def _parse_instance(self, description: dict[str, Any]) -> ProviderInstance:
        tags = {tag["Key"]: tag["Value"] for tag in description.get("Tags", ())}
        state: Literal["up", "stopped", "ended", "interrupted"]
        state = _STATES_BY_EC2_NAME.get(description["State"]["Name"]) or "ended"
        reason_code = description.get("StateReason", {}).get("Code")
        if state == "ended" and reason_code == _INTERRUPTION_REASON_CODE:
            state = "interrupted"
        return ProviderInstance(
            id=description["InstanceId"],
            type=description["InstanceType"],
            zone=description["Placement"]["AvailabilityZone"],
            spot=description.get("InstanceLifecycle") == "spot",
            launched_at=description["LaunchTime"].timestamp(),
            state=state,
            ended_at=None if state == "up" else _parse_transition_time(description),
            is_head=tags.get(ROLE_TAG) == "head",
            token=tags.get(LAUNCH_TAG),
            scaling_group=tags.get("aws:autoscaling:groupName"),
            billing=self._billing,
        )


def _parse_transition_time(description: dict[str, Any]) -> float | None:
    reason = description.get("StateTransitionReason", "")
    if match := re.search(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", reason):
        return datetime.fromisoformat(match[0]).replace(tzinfo=UTC).timestamp()
    return None


def _skip_retry_on_capacity_error(response: Any, **_: Any) -> bool | None:
    """Stop botocore from retrying a capacity error.

    A capacity error is an HTTP 500, which botocore would retry while other pools could serve.
    """
    if response and response[1].get("Error", {}).get("Code") in _CAPACITY_ERROR_CODES:
        return False
    return None
