"""Creates boto3 clients, and translates their exceptions to one-sentence ProviderErrors."""

import contextlib
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import boto3
from botocore import exceptions
from botocore.config import Config

from spits_optimizer.provider import ConfigurationError, ProviderError

AwsClient = Any

_session_lock = (
    threading.Lock()
)  # Clients are thread-safe, but the session that creates them is not.
_ACCESS_DENIED_CODES = ("AccessDenied", "AccessDeniedException", "UnauthorizedOperation")
_INVALID_CREDENTIALS_CODES = (
    "AuthFailure",
    "ExpiredToken",
    "ExpiredTokenException",
    "InvalidAccessKeyId",
    "InvalidClientTokenId",
    "InvalidSignatureException",
    "InvalidToken",
    "RequestExpired",
    "SignatureDoesNotMatch",
    "UnrecognizedClientException",
)
_TRANSPORT_ERRORS = (
    exceptions.ConnectionError,
    exceptions.FlexibleChecksumError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
)


class AwsError(ProviderError):
    """An error response from AWS, with its error `code` and its message as `text`."""

    def __init__(self, action: str, code: str, text: str) -> None:
        super().__init__(f"{action} failed with {code}: {_format_as_clause(text)}.")
        self.code = code
        self.text = text


def create_client(service: str, region: str | None, attempts: int = 5) -> AwsClient:
    """Create a client that retries only briefly, since the next iteration is a retry too."""
    retries = {"mode": "standard", "total_max_attempts": attempts}
    # The connect timeout also limits each socket write, and S3 uploads may share a slow link.
    timeouts = {} if service == "s3" else {"connect_timeout": 3, "read_timeout": 15}
    with translate_aws_errors(service), _session_lock:
        config = Config(retries=retries, max_pool_connections=64, **timeouts)
        return boto3.client(service, region_name=region, config=config)


def get_default_region() -> str | None:
    with translate_aws_errors("The AWS profile"):
        return boto3.Session().region_name  # type: ignore[no-any-return]


@contextlib.contextmanager
def translate_aws_errors(action: str) -> Iterator[None]:
    """Convert botocore's exceptions to ProviderErrors that name `action`, as `ec2:RunInstances`."""
    try:
        yield
    except exceptions.ClientError as error:
        details = error.response.get("Error", {})
        code = details.get("Code") or "an error"
        text = (details.get("Message") or "")[:2000]
        if code in _ACCESS_DENIED_CODES:
            # One call can need several permissions, and AWS names the one that is missing.
            match = re.search(r"perform: ([\w-]+:\w+)", text)
            permission = match[1] if match else action
            raise ConfigurationError(
                f"The AWS credentials lack the permission {permission}."
            ) from None
        if code in _INVALID_CREDENTIALS_CODES:
            raise ConfigurationError(
                f"The AWS credentials are wrong or have expired ({code})."
            ) from None
        raise AwsError(action, code, text) from None
    except exceptions.NoCredentialsError:
        raise ConfigurationError(
            "No AWS credentials were found; run `aws configure`, or set AWS_PROFILE."
        ) from None
    except _TRANSPORT_ERRORS as error:
        raise ProviderError(f"{action} got no answer: {str(error).rstrip('.')}.") from None
    except exceptions.BotoCoreError as error:
        raise ConfigurationError(f"{action}: {_format_as_clause(str(error))}.") from None


@contextlib.contextmanager
def suppress_aws_errors(*codes: str) -> Iterator[None]:
    """Suppress an AwsError with one of `codes`. Enter this before `translate_aws_errors`."""
    try:
        yield
    except AwsError as error:
        if error.code not in codes:
            raise


def paginate_items(client: AwsClient, method: str, key: str, **arguments: Any) -> Iterator[Any]:
    """Yield the items under `key` from every page of `client.method(**arguments)`."""
    for page in client.get_paginator(method).paginate(**arguments):
        yield from page.get(key, ())


def build_filters(values_by_name: Mapping[str, Iterable[str]]) -> list[dict[str, Any]]:
    """Build the `Filters` argument of an EC2 call."""
    return [{"Name": name, "Values": list(values)} for name, values in values_by_name.items()]


def _format_as_clause(text: str) -> str:
    """Put `text` on one line, without a final period."""
    return " ".join(text.split()).rstrip(".")
