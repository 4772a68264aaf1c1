"""One region of the user's AWS account, and the resources that SPITS has deployed in it."""

import functools
import os
from pathlib import Path

from spits.decoding import load_toml
from spits.errors import UsageError
from spits_infra.aws.s3 import S3ObjectStore
from spits_infra.aws.stacks import StackClient, StackDescription
from spits_optimizer.providers.aws.clients import create_client, get_default_region
from spits_optimizer.providers.aws.config import DEFAULT_TABLE_NAME, validate_region
from spits_optimizer.providers.aws.registry import RunRegistry

STORAGE_STACK = "spits-storage"
NETWORK_STACK = "spits-network"
FLEET_STACK = "spits-fleet"
OPTIMIZER_STACK = "spits-optimizer"
LAUNCH_TEMPLATE_NAME = "spits"


class AwsAccount:
    def __init__(self, region: str) -> None:
        self.region = region
        self.get_client = functools.cache(functools.partial(create_client, region=region))
        self.stacks = StackClient(self.get_client("cloudformation"))

    def get_deployed_stack(self, name: str) -> StackDescription:
        """Return the stack `name`. Raise UsageError if it is not deployed."""
        if (stack := self.stacks.find_stack(name)) is None:
            raise UsageError(
                f"SPITS is not deployed in {self.region}. Run `spits cloud deploy --config "
                "fleet.toml` once, or specify another region."
            )
        return stack

    @functools.cached_property
    def bucket(self) -> S3ObjectStore:
        return S3ObjectStore(self.get_client("s3"), self._storage_stack.outputs["Bucket"])

    def get_registry(self, optimizer_name: str = OPTIMIZER_STACK) -> RunRegistry:
        return RunRegistry(self.get_client("dynamodb"), DEFAULT_TABLE_NAME, optimizer_name)

    def build_arn(self, service: str, resource: str) -> str:
        _, partition, _, region, account_id, _ = self._storage_stack.id.split(":", 5)
        if service in ("s3", "iam"):
            region = ""
        if service == "s3":
            account_id = ""
        return f"arn:{partition}:{service}:{region}:{account_id}:{resource}"

    @functools.cached_property
    def _storage_stack(self) -> StackDescription:
        return self.get_deployed_stack(STORAGE_STACK)


def find_account(region: str | None, config_path: Path | None) -> AwsAccount:
    """Take the region from `region`, `config_path`, ./fleet.toml or the AWS profile, in order."""
    if config_path is None and Path("fleet.toml").is_file():
        config_path = Path("fleet.toml")
    if region is None and config_path:
        region = str(load_toml(config_path).get("region", ""))
    if region is None:
        region = os.environ.get("AWS_REGION") or get_default_region()
    if region is None:
        raise UsageError("No region is configured. Pass --region, or --config fleet.toml.")
    validate_region(region)
    return AwsAccount(region)
