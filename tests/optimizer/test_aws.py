"""Behavior specific to AWS: request parameters, error codes, throttling and pagination."""

import json
import os
import random
import time
import zlib
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from botocore.awsrequest import AWSResponse
from botocore.stub import Stubber
from werkzeug.wrappers import Response

from spits_optimizer.config import MAX_INSTANCES
from spits_optimizer.provider import (
    ConfigurationError,
    InstanceHeartbeat,
    LaunchRejectedError,
    LaunchRequest,
    ProviderError,
)
from spits_optimizer.providers.aws import catalog
from spits_optimizer.providers.aws.config import AwsFleetConfig
from spits_optimizer.providers.aws.metrics import CloudWatchMetrics
from spits_optimizer.providers.aws.provider import create_aws_reconciler
from tests.optimizer.aws_mock import PAPER_TYPES, REGION

FLEET = AwsFleetConfig(
    instances=2,
    types=("c5.4xlarge", "m5.4xlarge"),
    max_cost_per_day=1000,
    region=REGION,
    run="ours",
    launch_template="workers",
    policy="batch",
)
REQUEST = LaunchRequest("token", "c5.4xlarge", "us-east-1a", spot=True, count=2)


def create_reconciler(**settings):
    return create_aws_reconciler(replace(FLEET, **settings))


def list_launch_requests(aws):
    return [fields for action, fields in aws.requests if action == "RunInstances"]


def test_launch_request_has_tags_token_and_safety_settings(aws):
    create_reconciler(instances=1).reconcile_once()
    [request] = list_launch_requests(aws)
    assert request["InstanceInitiatedShutdownBehavior"] == "terminate"
    assert request["InstanceMarketOptions.SpotOptions.SpotInstanceType"] == "one-time"
    assert not any("MaxPrice" in key for key in request)
    for resource in "12":
        prefixes = [f"TagSpecification.{resource}.Tag.{index}" for index in "123"]
        tags = {request[f"{prefix}.Key"]: request[f"{prefix}.Value"] for prefix in prefixes}
        assert tags == {
            "spits:run": "ours",
            "spits:role": "worker",
            "spits:launch": request["ClientToken"],
        }


def test_architecture_selects_launch_template_and_filters_types(aws):
    types = ("c5.4xlarge", "c6g.4xlarge")
    with pytest.raises(ConfigurationError, match=r"c6g.4xlarge.*`arch`"):
        create_reconciler(types=types).validate_config()
    create_reconciler(types=types, arm_launch_template="arm-workers").reconcile_once()
    templates = {
        request["InstanceType"]: request["LaunchTemplate.LaunchTemplateName"]
        for request in list_launch_requests(aws)
    }
    assert templates == {"c5.4xlarge": "workers", "c6g.4xlarge": "arm-workers"}


def test_subnet_is_set_on_template_network_interface(aws):
    zone = [{"Name": "availability-zone", "Values": ["us-east-1c"]}]
    subnet = aws.ec2.describe_subnets(Filters=zone)["Subnets"][0]["SubnetId"]
    data = {
        "ImageId": aws.image,
        "NetworkInterfaces": [{"DeviceIndex": 0, "AssociatePublicIpAddress": True}],
    }
    aws.ec2.create_launch_template(LaunchTemplateName="public", LaunchTemplateData=data)
    create_reconciler(instances=1, launch_template="public", subnets=(subnet,)).reconcile_once()
    [request] = list_launch_requests(aws)
    assert request["NetworkInterface.1.SubnetId"] == subnet
    assert "SubnetId" not in request
    assert request["NetworkInterface.1.AssociatePublicIpAddress"] == "true"


def test_capacity_error_is_not_retried_and_next_zone_uses_new_token(aws):
    aws.inject_error("RunInstances", "InsufficientInstanceCapacity", status=500, times=1)
    create_reconciler(instances=1).reconcile_once()
    first, second = list_launch_requests(aws)
    assert first["ClientToken"] != second["ClientToken"]
    assert first["SubnetId"] != second["SubnetId"]
    assert [
        instance["Placement"]["AvailabilityZone"]
        for instance in aws.list_running_instances().values()
    ] == ["us-east-1a"]


def test_throttled_and_ambiguous_launches_repeat_same_request(aws):
    aws.inject_error("RunInstances", "RequestLimitExceeded", status=503, times=1)
    create_reconciler(instances=1).reconcile_once()
    aws.inject_error("RunInstances", "SomethingNew", times=1)
    assert "SomethingNew" in create_reconciler().reconcile_once().warnings[0]
    create_reconciler().reconcile_once()
    throttled, retried, ambiguous, repeated = list_launch_requests(aws)
    assert (throttled, ambiguous) == (retried, repeated)
    assert len(aws.list_running_instances()) == 2


def test_rejected_launches_are_limited_per_iteration(aws):
    aws.inject_error("RunInstances", "InvalidAMIID.NotFound", "The image id 'ami-1' does not exist")
    [warning] = create_reconciler(instances=15, types=tuple(PAPER_TYPES)).reconcile_once().warnings
    assert "ami-1" in warning
    assert len(list_launch_requests(aws)) == 3


def test_termination_error_does_not_block_other_instances(aws):
    provider = create_reconciler().provider
    protected_id, other_id = (instance.id for instance in provider.launch_instances(REQUEST))
    text = f"The instance '{protected_id}' may not be terminated."
    aws.inject_error(
        "TerminateInstances",
        "OperationNotPermitted",
        text,
        when=lambda fields: protected_id in fields.values(),
    )
    with pytest.raises(ProviderError, match=protected_id):
        provider.terminate_instances([protected_id, other_id])
    assert list(aws.list_running_instances()) == [protected_id]


def test_access_denied_for_unknown_id_does_not_block_other_terminations(aws):
    provider, unknown_id = create_reconciler().provider, "i-0123456789abcdef0"
    first_id, second_id = (instance.id for instance in provider.launch_instances(REQUEST))
    aws.inject_error(
        "TerminateInstances",
        "UnauthorizedOperation",
        when=lambda fields: unknown_id in fields.values(),
    )
    assert provider.terminate_instances([unknown_id, first_id]) == [first_id]
    assert list(aws.list_running_instances()) == [second_id]
    aws.inject_error("TerminateInstances", "UnauthorizedOperation")
    with pytest.raises(ConfigurationError, match="ec2:TerminateInstances"):
        provider.terminate_instances([unknown_id, second_id])


@pytest.mark.parametrize("code", ["InsufficientVolumeCapacity", "OptInRequired"])
def test_rejection_is_not_treated_as_unknown_outcome(aws, code):
    aws.inject_error("RunInstances", code)
    with pytest.raises(LaunchRejectedError, match=code):
        create_reconciler().provider.launch_instances(replace(REQUEST, count=1500))
    assert [request["MaxCount"] for request in list_launch_requests(aws)] == ["1000"]


def test_instance_type_filters_are_batched(aws):
    aws.inject_error(
        "DescribeInstanceTypes", "FilterLimitExceeded", when=lambda fields: len(fields) > 204
    )
    patterns = ["c5.4xlarge", *(f"z{number}.large" for number in range(250)), "c5.4x*", "m5.large"]
    assert [spec.type for spec in catalog.describe_instance_types(aws.ec2, patterns)] == [
        "c5.4xlarge",
        "m5.large",
    ]


def test_partial_cloudwatch_failure_raises_instead_of_omitting_heartbeat(aws):
    metrics = CloudWatchMetrics(cloudwatch := aws.create_client("cloudwatch"), "ours")
    failed = {"MetricDataResults": [{"Id": "q0", "StatusCode": "InternalError"}]}
    with Stubber(cloudwatch) as stubber:
        stubber.add_response("get_metric_data", failed)
        with pytest.raises(ProviderError, match="InternalError"):
            metrics.get_heartbeats(["i-1"], 6000)
        stubber.add_response("get_metric_data", failed | {"NextToken": "again"})
        timestamp = datetime.fromtimestamp(6000, UTC)
        result = {"Id": "q0", "StatusCode": "Complete", "Timestamps": [timestamp], "Values": [1]}
        stubber.add_response("get_metric_data", {"MetricDataResults": [result]})
        assert metrics.get_heartbeats(["i-1"], 6000) == {"i-1": InstanceHeartbeat(6000)}


def test_only_instances_tagged_for_run_are_terminated(aws):
    unmanaged_ids = {aws.start_instance(tags) for tags in ({"a": "b"}, {"spits:run": "ours2"})}
    unmanaged_ids.add(aws.start_instance({"spits:run": "ours", "aws:autoscaling:groupName": "web"}))
    aws.start_instance({"spits:run": "ours"})
    assert "Auto Scaling group web" in create_reconciler(instances=0).reconcile_once().warnings[0]
    assert set(aws.list_running_instances()) == unmanaged_ids


def test_interruption_is_parsed_from_state_reason(aws):
    item = """<instanceId>i-1</instanceId><instanceType>c5.large</instanceType>
        <instanceState><name>terminated</name></instanceState><launchTime>2020-01-01T00:00:00Z</launchTime>
        <placement><availabilityZone>z</availabilityZone></placement>
        <reason>Service initiated (2020-01-01 00:10:00 GMT)</reason>
        <stateReason><code>Server.SpotInstanceTermination</code></stateReason>"""
    group = f"<item><instancesSet><item>{item}</item></instancesSet></item>"
    listing = f"<R><reservationSet>{group}</reservationSet></R>"
    aws.overrides["DescribeInstances"] = lambda _: Response(listing)
    [instance] = create_reconciler().provider.list_instances()
    assert (instance.state, instance.ended_at - instance.launched_at) == ("interrupted", 600)


def test_non_finite_metric_values_are_omitted(aws):
    metrics, now = CloudWatchMetrics(aws.create_client("cloudwatch"), "ours"), time.time()
    metrics.publish_heartbeat(
        "i-1", InstanceHeartbeat(now, False, float("nan"), float("inf")), None
    )
    assert metrics.get_heartbeats(["i-1"], now) == {"i-1": InstanceHeartbeat(now // 60 * 60)}


@pytest.mark.parametrize(
    ("settings", "injected_error", "phrase"),
    [
        ({"table": "nope"}, None, "no DynamoDB table nope"),
        ({"launch_template": "nope"}, None, "launch_template: there is no nope"),
        ({"subnets": ("subnet-1",)}, None, "subnets: there is no subnet-1"),
        ({"types": ("c5.5xlarge",)}, None, 'types: "c5.5xlarge" matches no'),
        ({}, ("DescribeInstances", "UnauthorizedOperation"), "permission ec2:DescribeInstances"),
        ({}, ("DescribeInstances", "AuthFailure"), "credentials are wrong or have expired"),
        ({}, ("UpdateItem", "AccessDeniedException"), "permission dynamodb:UpdateItem"),
        ({}, ("GetServiceQuota", "AccessDeniedException"), "servicequotas:GetServiceQuota"),
        (
            {},
            ("RunInstances", "UnauthorizedOperation", "not authorized to perform: iam:PassRole on"),
            "permission iam:PassRole",
        ),
    ],
)
def test_configuration_and_permission_errors_are_one_sentence(
    aws, settings, injected_error, phrase
):
    if injected_error:
        aws.inject_error(*injected_error)
    try:
        [message] = create_reconciler(**settings).reconcile_once().warnings
    except ConfigurationError as error:
        message = str(error)
    assert phrase in message
    assert ". " not in message
    assert "\n" not in message


def test_offers_need_one_catalog_call_and_one_price_call_per_iteration(aws):
    aws.start_instance({"spits:run": "ours", "spits:role": "head"}, instance_type="c5.xlarge")
    reconciler = create_reconciler(head=True)
    for _ in range(3):
        assert reconciler.reconcile_once().warnings == ()
    actions = "DescribeInstanceTypes", "DescribeSpotPriceHistory", "GetProducts", "GetServiceQuota"
    assert [aws.calls[action] for action in actions] == [1, 3, 1, 1]


@pytest.mark.parametrize(
    ("denied_action", "head_price"),
    [("DescribeInstanceTypes", 0.68), ("DescribeSpotPriceHistory", 0.68), ("GetProducts", 1.92)],
)
def test_head_is_priced_or_estimated_when_one_lookup_fails(aws, denied_action, head_price):
    head_id = aws.start_instance({"spits:run": "ours", "spits:role": "head"})
    aws.inject_error(denied_action, "AccessDeniedException")
    reconciler = create_reconciler(head=True)
    assert denied_action in reconciler.reconcile_once().warnings[0]
    assert reconciler.store.read_state().instances[head_id].price == pytest.approx(head_price)


def test_newer_state_format_is_rejected(aws):
    content = {"B": zlib.compress(json.dumps({"format": 2}).encode())}
    item = {"run": {"S": "ours"}, "item": {"S": "state"}, "content": content}
    aws.create_client("dynamodb").put_item(TableName="spits", Item=item)
    with pytest.raises(ConfigurationError, match="format 2"):
        create_reconciler().reconcile_once()
    assert not aws.list_running_instances()


@pytest.mark.long
def test_api_calls_grow_only_by_pagination_and_largest_state_fits_one_item(aws):
    """moto is too slow for fleets of this size, so the calls are stubbed inside botocore."""

    def count_calls_of_swapping_iteration(size):
        reconciler = create_reconciler(
            instances=size, surge=size, batch=1.0, max_cost_per_day=1e6, run=f"r{size}"
        )
        calls = stub_large_fleet(reconciler, size)
        aws.quota = 10**6
        aws.calls.clear()
        entry = reconciler.reconcile_once()
        assert sum(event.kind == "launched" for event in entry.events) == size // 2
        return calls + aws.calls

    small, large, largest = map(count_calls_of_swapping_iteration, (10, 1000, MAX_INSTANCES))
    assert large - small == {"GetMetricData": 7}
    assert largest - small == {"GetMetricData": 15, "DescribeInstances": 1}
    assert small["RunInstances"] == 1
    for item in aws.create_client("dynamodb").scan(TableName="spits")["Items"]:
        assert len(item["content"]["B"]) < 200_000


def stub_large_fleet(reconciler, size):
    """Stub EC2 and CloudWatch for `size` workers, and return the counter of stubbed calls."""
    calls, now = Counter(), datetime.now(UTC)

    def build_instance(instance_type):
        return {
            "InstanceId": f"i-{os.urandom(9).hex()[:17]}",
            "InstanceType": instance_type,
            "InstanceLifecycle": "spot",
            "LaunchTime": now,
            "State": {"Name": "running"},
            "Placement": {"AvailabilityZone": "us-east-1a"},
        }

    fleet = [build_instance(FLEET.types[number % 2]) for number in range(size)]
    speeds = {
        instance["InstanceId"]: (9 if instance["InstanceType"] == FLEET.types[0] else 1)
        + random.random()
        for instance in fleet
    }

    def describe_instances(Filters, MaxResults, NextToken="0"):
        stop = int(NextToken) + MaxResults
        next_page = {"NextToken": str(stop)} if stop < size else {}
        return {"Reservations": [{"Instances": fleet[int(NextToken) : stop]}]} | next_page

    def get_metric_data(MetricDataQueries, **_):
        assert len(MetricDataQueries) <= 500
        results = []
        for query in MetricDataQueries:
            metric = query["MetricStat"]["Metric"]
            speed = speeds[metric["Dimensions"][1]["Value"]]
            value = speed / 100 if metric["MetricName"] == "RateStddev" else speed
            results.append({"Id": query["Id"], "Timestamps": [now], "Values": [value]})
        return {"MetricDataResults": results}

    def run_instances(MaxCount, InstanceType, **_):
        return {"Instances": [build_instance(InstanceType) for _ in range(MaxCount)]}

    stubs = {
        "DescribeInstances": describe_instances,
        "GetMetricData": get_metric_data,
        "RunInstances": run_instances,
    }

    def store_parameters(params, context, **_):
        context["parameters"] = dict(params)

    def call_stub(model, context, **_):
        if model.name in stubs:
            calls[model.name] += 1
            return AWSResponse("", 200, {}, None), stubs[model.name](**context["parameters"])
        return None

    for client in (reconciler.provider._ec2, reconciler.metrics._cloudwatch):
        client.meta.events.register("before-parameter-build", store_parameters)
        client.meta.events.register("before-call", call_stub)
    return calls
