"""A moto server on loopback, behind a proxy that adds prices, the quota and injected errors."""

import functools
import io
import json
import logging
import re
import threading
from collections import Counter, defaultdict
from urllib.parse import parse_qs, urlencode

import boto3
from moto import backends
from moto.core import DEFAULT_ACCOUNT_ID
from moto.core.model_instances import reset_model_data
from moto.ec2 import ec2_backends
from moto.ec2.models.amis import Ami, AmiBackend
from moto.ec2.models.instances import Instance
from moto.ec2.models.route_tables import RouteTable
from moto.moto_api._internal.models import moto_api_backend
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

REGION = "us-east-1"
ZONE_PRICE_FACTORS = {"us-east-1a": 1.1, "us-east-1b": 1.0, "us-east-1c": 1.17}

# The paper's fleet, at AWS's on-demand prices of November 2018, and an Arm type.
ON_DEMAND_PRICES = {
    "c4.4xlarge": 0.796,
    "c4.8xlarge": 1.591,
    "c5.4xlarge": 0.68,
    "c5.9xlarge": 1.53,
    "c5.18xlarge": 3.06,
    "d2.4xlarge": 2.76,
    "d2.8xlarge": 5.52,
    "m4.4xlarge": 0.8,
    "m4.10xlarge": 2.0,
    "m5.4xlarge": 0.768,
    "m5.12xlarge": 2.304,
    "m5.24xlarge": 4.608,
    "r4.4xlarge": 1.064,
    "r4.8xlarge": 2.128,
    "r4.16xlarge": 4.256,
    "c6g.4xlarge": 0.544,
}
PAPER_TYPES = list(ON_DEMAND_PRICES)[:15]
SPOT_PRICES = {
    (instance_type, zone): round(price / 3 * factor, 6)
    for instance_type, price in ON_DEMAND_PRICES.items()
    for zone, factor in ZONE_PRICE_FACTORS.items()
}

_HEAD_PRICES = {"c5.xlarge": 0.17, "c6g.xlarge": 0.136}
_SPOT_PAGE_SIZE = 40
_STOCK_IMAGE = "/aws/service/ami-amazon-linux-latest/al2023-ami-kernel-default-"
_IMAGES = {"x86_64": "ami-00000000000000086", "arm64": "ami-00000000000000064"}


def _parse_s3_request(request):
    """Return the IAM action that an S3 request needs, and its resource ARN."""
    bucket, _, key = request.path[1:].partition("/")
    if "delete" in request.args:
        return "DeleteObject", f"arn:aws:s3:::{bucket}/*"
    if not key:
        return "ListBucket", f"arn:aws:s3:::{bucket}"
    actions = {"GET": "GetObject", "HEAD": "GetObject", "DELETE": "AbortMultipartUpload"}
    return actions.get(request.method, "PutObject"), f"arn:aws:s3:::{bucket}/{key}"


def _delete_route_table(table, *_):
    """moto's CloudFormation does not delete route tables, and then fails to delete their VPC."""
    table.associations.clear()
    table.ec2_backend.delete_route_table(table.id)


def _terminate_once(instance, terminate=Instance.terminate):
    """EC2 allows a repeated termination, but moto fails on the deleted network interface."""
    return instance._state if instance.state == "terminated" else terminate(instance)


def _load_images(backend):
    """Load only two images: moto's default thousand take seconds in every test."""
    for arch, image_id in _IMAGES.items():
        backend.amis[image_id] = Ami(
            backend, image_id, architecture=arch, owner_alias="amazon", public=True
        )


RouteTable.delete, Instance.terminate = _delete_route_table, _terminate_once
AmiBackend._load_amis = _load_images
# Cache the module list, for which moto otherwise scans its directories on every request.
backends.list_of_moto_modules = functools.partial(iter, [*backends.list_of_moto_modules()])


class AwsMock:
    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._stubs = {
            "DescribeSpotPriceHistory": self._describe_spot_price_history,
            "GetParameter": self._get_parameter,
            "GetProducts": self._get_products,
            "GetServiceQuota": self._get_service_quota,
        }
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._server = make_server(
            "127.0.0.1", 0, Request.application(self._handle_request), threaded=True
        )
        self.url = f"http://127.0.0.1:{self._server.port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self.lock = threading.Lock()
        self.ec2, self.image = self.create_client("ec2"), _IMAGES["x86_64"]

    def close(self):
        self._server.shutdown()

    def reset(self, empty=False):
        """Reset the account. Unless `empty`, create the state table and two launch templates."""
        moto_api_backend.reset()
        reset_model_data()
        self.calls, self.requests, self.overrides, self.quota = Counter(), [], {}, 10_000
        self.spot_factor, self.used = 1, defaultdict(set)
        """By access key, the IAM action of every call, with the resource ARN for S3."""
        if empty:
            return
        for name in ("workers", "arm-workers"):
            self.ec2.create_launch_template(
                LaunchTemplateName=name, LaunchTemplateData={"ImageId": self.image}
            )
        keys = {"run": "HASH", "item": "RANGE"}
        self.create_client("dynamodb").create_table(
            TableName="spits",
            KeySchema=[
                {"AttributeName": name, "KeyType": key_type} for name, key_type in keys.items()
            ],
            AttributeDefinitions=[{"AttributeName": name, "AttributeType": "S"} for name in keys],
            BillingMode="PAY_PER_REQUEST",
        )
        self.calls.clear()

    def create_client(self, service):
        return boto3.client(service, region_name=REGION, endpoint_url=self.url)

    def get_instances(self):
        """Return moto's instance objects by id."""
        with self.lock:
            instances = ec2_backends[DEFAULT_ACCOUNT_ID][REGION].all_instances()
            return {instance.id: instance for instance in instances}

    def end_instance(self, instance_id, interrupted):
        """Terminate an instance and set its state reason atomically."""
        instance = self.get_instances()[instance_id]
        with self.lock:
            instance.terminate()
            if interrupted:
                instance.state_reason.code = "Server.SpotInstanceTermination"

    def start_instance(self, tags, instance_type="c5.4xlarge"):
        tag_list = [{"Key": key, "Value": value} for key, value in tags.items()]
        reservation = self.ec2.run_instances(
            ImageId=self.image,
            InstanceType=instance_type,
            MinCount=1,
            MaxCount=1,
            TagSpecifications=[{"ResourceType": "instance", "Tags": tag_list}],
        )
        return reservation["Instances"][0]["InstanceId"]

    def list_running_instances(self):
        """Return the descriptions of the pending and running instances by id."""
        filters = [{"Name": "instance-state-name", "Values": ["pending", "running"]}]
        reservations = self.ec2.describe_instances(Filters=filters)["Reservations"]
        return {
            instance["InstanceId"]: instance
            for reservation in reservations
            for instance in reservation["Instances"]
        }

    def inject_error(
        self, action, code, message="", status=400, times=10**9, when=lambda fields: True
    ):
        """Fail the first `times` EC2 or JSON-protocol calls of `action` that satisfy `when`."""
        remaining_failures = iter(range(times))

        def build_error_response(fields):
            if not when(fields) or next(remaining_failures, None) is None:
                return None
            if "Action" not in fields:
                return Response(json.dumps({"__type": code, "message": message}), status)
            error = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
            return Response(f"<Response><Errors>{error}</Errors></Response>", status)

        self.overrides[action] = build_error_response

    def _handle_request(self, request):
        body = request.get_data()
        credential = re.search(
            r"Credential=([^/]+)/\d+/[^/]+/([^/]+)", request.headers.get("Authorization", "")
        )
        access_key, service = credential.groups() if credential else ("", "")
        resource = None
        if service == "s3":
            (action, resource), fields = _parse_s3_request(request), {}
        elif service == "elasticfilesystem":
            action, fields = "DescribeMountTargets", {}
            if request.path.endswith("security-groups"):
                action = "DescribeMountTargetSecurityGroups"
        elif service in ("lambda", ""):
            action, fields = request.method, {}
        elif target := request.headers.get("X-Amz-Target"):
            action, fields = target.rpartition(".")[2], json.loads(body)
        elif "/operation/" in request.path:
            action, fields = request.path.rpartition("/")[2], {}
        else:
            fields = {key: values[0] for key, values in parse_qs(body.decode()).items()}
            action = fields.get("Action")
        with self.lock:
            self.calls[action] += 1
            self.used[access_key].add(
                (f"{service.replace('monitoring', 'cloudwatch')}:{action}", resource)
            )
            self.requests.append((action, fields))
            for handler in (self.overrides.get(action), self._stubs.get(action)):
                if handler and (response := handler(fields)):
                    return response
            if action == "RunInstances":  # EC2 launches MaxCount if it can, and moto MinCount.
                body = urlencode(fields | {"MinCount": fields["MaxCount"]}).encode()
            request.environ.update(
                {"wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body))}
            )
            return Response.from_app(self._moto, request.environ, buffered=True)

    def _describe_spot_price_history(self, fields):
        """Return one page of the history, with an outdated price after each current one."""
        types = {value for key, value in fields.items() if key.startswith("InstanceType.")}
        assert fields["ProductDescription.1"] == "Linux/UNIX"
        rows = [
            f"<item><instanceType>{instance_type}</instanceType><availabilityZone>{zone}</availabilityZone>"
            f"<spotPrice>{price * factor * self.spot_factor}</spotPrice>"
            f"<timestamp>{year}-01-01T00:00:00Z</timestamp></item>"
            for (instance_type, zone), price in SPOT_PRICES.items()
            for year, factor in ((2021, 1), (2020, 9))
            if instance_type in types
        ]
        offset = int(fields.get("NextToken", 0))
        token = offset + _SPOT_PAGE_SIZE if offset + _SPOT_PAGE_SIZE < len(rows) else ""
        return Response(
            f"<R><spotPriceHistorySet>{''.join(rows[offset : offset + _SPOT_PAGE_SIZE])}"
            f"</spotPriceHistorySet><nextToken>{token}</nextToken></R>"
        )

    def _get_products(self, fields):
        attributes = {term["Field"]: term["Value"] for term in fields["Filters"]}
        price = (ON_DEMAND_PRICES | _HEAD_PRICES).get(attributes["instanceType"])
        prices = [0, price] if price else []  # The zero is a Capacity Block's listing.
        offers = (
            {"priceDimensions": {"d": {"pricePerUnit": {"USD": f"{usd:.10f}"}}}} for usd in prices
        )
        items = [json.dumps({"terms": {"OnDemand": {"o": offer}}}) for offer in offers]
        return Response(json.dumps({"PriceList": items}))

    def _get_parameter(self, fields):
        image = _IMAGES[fields["Name"].removeprefix(_STOCK_IMAGE)]
        return Response(json.dumps({"Parameter": {"Value": image}}))

    def _get_service_quota(self, fields):
        return Response(json.dumps({"Quota": {"Value": float(self.quota)}}))
