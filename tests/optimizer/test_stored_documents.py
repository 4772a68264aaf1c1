"""Freezes the keys of the optimizer's documents, and tests the `stored_name` field option."""

import json
from dataclasses import dataclass, field

import pytest

from spits import UsageError
from spits.decoding import decode, encode, get_field_types, read_toml, stored_name
from spits_optimizer.model import (
    FleetSnapshot,
    InstanceSnapshot,
    InstanceTypeSpec,
    Interruption,
    JobProgress,
    LaunchAction,
    PoolKey,
    ScalingPlan,
    SpotPrice,
    SwapAction,
    TerminateAction,
)
from spits_optimizer.provider import LaunchRequest
from spits_optimizer.providers.aws.config import AwsFleetConfig
from spits_optimizer.providers.aws.registry import RunRegistration
from spits_optimizer.providers.aws.template import LaunchOverrides, MachineImage
from spits_optimizer.state import (
    Backoff,
    FleetEvent,
    FleetState,
    HistoryEntry,
    InstanceDirectives,
    InstanceRecord,
    InstanceTypeSample,
    LaunchReason,
    PendingLaunch,
)
from tests.optimizer.harness import FleetHarness

# The keys of release 0.1.0, which rejects unknown keys. Store new data in a new DynamoDB item.
RELEASED_KEYS = {
    FleetState: (
        "format passes time phase phase_since phase_reason limits paused started head "
        "head_launched cost cost_today permit_until members intents gone bars left interruptions "
        "quota refused_vcpus breaker failed_boots last_failed_boot workers_ever boot_seconds "
        "decided memory events"
    ),
    InstanceRecord: (
        "id type zone spot price launched head stage since why replaces notice listed "
        "missing_since guessed_since"
    ),
    PendingLaunch: "request price time seats",
    LaunchRequest: "token type zone spot count",
    LaunchReason: "reason replaces",
    Backoff: "until strikes",
    Interruption: "type zone time",
    FleetEvent: "kind time reason instance type zone spot price replaces head",
    InstanceDirectives: "permit_until drain head format",
    HistoryEntry: (
        "number time phase cost cost_per_hour permit_until progress types events held problems "
        "format"
    ),
    JobProgress: "state done total units seconds_left task_seconds time running",
    InstanceTypeSample: "type instances price rate_mean units_per_dollar",
    RunRegistration: "fleet time boot verdict format",
    AwsFleetConfig: (
        "policy batch weight_cost weight_speed prior_speeds instances types initial min_vcpus "
        "min_memory_gib min_gpus surge interval max_cost max_cost_per_day max_time deadline prior"
        " head disk_gb head_disk_gb expected_boot boot_timeout drain_timeout cooldown dry_run "
        "region arch subnets run launch_template arm_launch_template table"
    ),
    LaunchOverrides: "images user_data disk_gb",
    MachineImage: "id root_device",
    FleetSnapshot: (
        "instances prices specs barred vacancies mix starting free_vcpus time progress cost "
        "interruptions size room cooling boot_seconds elapsed deadline money_left head_price "
        "overhead on_demand"
    ),
    InstanceSnapshot: "id type zone price rate_mean rate_stddev spot age busy",
    SpotPrice: "type zone price",
    InstanceTypeSpec: "type vcpus memory_gib arch gpus",
    ScalingPlan: "swaps launches retirements warnings waiting",
    SwapAction: "replace type zone reason gain spot",
    LaunchAction: "type zone reason spot",
    TerminateAction: "retire reason",
}
INSTANCE_KEYS = set(RELEASED_KEYS[InstanceRecord].split())
TYPE_SAMPLE_KEYS = set(RELEASED_KEYS[InstanceTypeSample].split())


@dataclass
class RetrySettings:
    attempt_count: int = field(metadata=stored_name("tries"))
    backoff: Backoff | None = field(default=None, metadata=stored_name("pause"))


@pytest.mark.parametrize("document_type", RELEASED_KEYS, ids=lambda cls: cls.__name__)
def test_document_type_has_exactly_released_keys(document_type):
    assert list(get_field_types(document_type)) == RELEASED_KEYS[document_type].split()


def test_encoded_documents_have_exactly_released_keys():
    harness = FleetHarness()
    entry = harness.run_minutes(2)
    fleet = AwsFleetConfig(
        instances=1, types=("c5.*",), max_cost=1, region="us-east-1", run="r", launch_template="t"
    )
    texts = {
        FleetState: json.dumps(harness.store.read_state(), default=encode),
        InstanceDirectives: json.dumps(harness.store.read_directives(), default=encode),
        HistoryEntry: json.dumps(entry, default=encode),
        RunRegistration: RunRegistration(fleet, harness.now).to_json(),
    }
    for document_type, text in texts.items():
        assert list(json.loads(text)) == RELEASED_KEYS[document_type].split()


def test_pool_key_has_released_string_form():
    assert PoolKey("c5.large", "us-east-1a").name == "c5.large@us-east-1a"
    assert PoolKey("c5.large", "a", preemptible=False).name == "c5.large@a/on-demand"


def test_stored_name_round_trips():
    document = {"tries": 3, "pause": {"until": 1.0, "strikes": 2}}
    settings = decode(RetrySettings, document)
    assert settings == RetrySettings(attempt_count=3, backoff=Backoff(until=1.0, failure_count=2))
    assert json.loads(json.dumps(settings, default=encode)) == document


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", 'the key "tries" is missing'),
        ("attempt_count = 3", 'line 1: unknown key "attempt_count"'),
        ("trys = 3", 'Did you mean "tries"'),
        ("tries = 3\n[pause]\nstrikes = 0.5", r"line 3: pause\.strikes must be a whole number"),
        ("tries = 3\n[pause]\ntries = 3", "Put tries at the top of the file"),
    ],
)
def test_decoding_errors_use_stored_name(tmp_path, text, message):
    path = tmp_path / "settings.toml"
    path.write_text(text)
    with pytest.raises(UsageError, match=message):
        read_toml(RetrySettings, path)
