import json
import os

import pytest

from spits_infra.aws.account import AwsAccount
from spits_infra.aws.deployment import deploy_stacks
from spits_optimizer.providers.aws.config import read_cloud_fleet_config
from tests.cloud import policies
from tests.cloud.fake_region import POLL_SECONDS, FakeRegion
from tests.optimizer.aws_mock import REGION

_DEFAULT_SETTINGS = {"region": REGION, "instances": 1, "types": ["c5.4xlarge"], "max_cost": 20}


class CloudClient:
    """Runs the user's commands, with an access key that identifies their calls to the mock."""

    def __init__(self, region):
        self.region, self.sandbox, self.aws = region, region.sandbox, region.aws

    def write_config(self, **overrides):
        """Write fleet.toml. A value of None omits its key."""
        settings = _DEFAULT_SETTINGS | overrides
        env = settings.pop("env", {})
        lines = [
            f"{key} = {json.dumps(value)}" for key, value in settings.items() if value is not None
        ]
        lines += [f"env.{name} = {json.dumps(value)}" for name, value in env.items()]
        self.sandbox.write_file("fleet.toml", "\n".join(lines))

    def deploy_stacks(self, **overrides):
        self.write_config(**overrides)
        fleet = read_cloud_fleet_config(self.sandbox.root / "home/fleet.toml")
        deploy_stacks(AwsAccount(REGION), fleet)

    @property
    def environment(self):
        return os.environ | {"AWS_ACCESS_KEY_ID": "user", "SPITS_POLL_SECONDS": str(POLL_SECONDS)}

    def start_command(self, *arguments, **options):
        """Start `spits cloud ARGUMENTS`."""
        env = self.environment
        if arguments[0] in ("deploy", "destroy"):
            env["AWS_ACCESS_KEY_ID"] = "administrator"
        return self.sandbox.start_spits("cloud", *arguments, env=env, **options)

    def start_job(self, *job_arguments, options=()):
        self.region.skip_unless_bootable()
        return self.start_command("run", "--config", "fleet.toml", *options, "--", *job_arguments)

    def get_fleet_parameters(self):
        stack = AwsAccount(REGION).stacks.find_stack("spits-fleet")
        return stack.parameters if stack else {}


@pytest.fixture
def client(aws, sandbox):
    """A client of an empty account. The test fails if a role makes a call that IAM would deny."""
    aws.reset(empty=True)
    region = FakeRegion(aws, sandbox)
    cloud_client = CloudClient(region)
    try:
        yield cloud_client
    finally:
        region.close()
        for instance in region.instances.values():
            print(f"--- {instance.role} {instance.id}, ended by {instance.ended_by}")
            print(instance.log)
    parameters = cloud_client.get_fleet_parameters()
    for role in ("user", "head", "worker", "optimizer"):
        assert not policies.find_denied_calls(role, aws.used[role], parameters), role
