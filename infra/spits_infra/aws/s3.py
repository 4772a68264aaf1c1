"""Amazon S3, as a run's `ObjectStore` and as the URL store of `spits exec`."""

import hashlib
import math
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from boto3.exceptions import RetriesExceededError
from boto3.s3.transfer import TransferConfig

from spits.errors import UsageError
from spits_infra.object_store import ObjectInfo, ObjectStore
from spits_optimizer.provider import ProviderError
from spits_optimizer.providers.aws.clients import (
    AwsClient,
    AwsError,
    create_client,
    paginate_items,
    suppress_aws_errors,
    translate_aws_errors,
)

_MAX_KEYS_PER_DELETE = 1000
_TRANSFER_CONFIG = TransferConfig(max_concurrency=8)
_PART_BYTES = 8 * 2**20
_MAX_PART_COUNT = 10_000
_MAX_OWNER_LABEL_LENGTH = 1500  # S3 allows 2 KB of metadata
_PUBLISH_ATTEMPTS = 5
_CONFLICT_CODES = ("PreconditionFailed", "ConditionalRequestConflict")
_PUBLISH_CONFLICT_CODES = (*_CONFLICT_CODES, "NoSuchKey")


class S3ObjectStore(ObjectStore):
    def __init__(self, s3: AwsClient, name: str) -> None:
        self.name = name
        self._s3 = s3

    def get_url(self, key: str) -> str:
        return f"s3://{self.name}/{key}"

    def list_objects(self, prefix: str) -> Iterator[ObjectInfo]:
        with translate_aws_errors("s3:ListBucket"):
            for item in paginate_items(
                self._s3, "list_objects_v2", "Contents", Bucket=self.name, Prefix=prefix
            ):
                yield ObjectInfo(item["Key"], item["Size"], item["LastModified"].timestamp())

    def list_relative(self, path: str) -> dict[str, ObjectInfo]:
        if path:
            first_object = next(self.list_objects(path), None)
            if first_object and first_object.key == path:
                return {"": first_object}
        prefix = f"{path}/" if path else ""
        objects = {
            info.key.removeprefix(prefix): info
            for info in self.list_objects(prefix)
            if not info.key.endswith("/")
        }
        for name, info in objects.items():
            if name.startswith("/") or ".." in name.split("/"):
                raise ProviderError(f"{self.get_url(info.key)} cannot be the name of a file.")
        return objects

    def read_if_exists(self, key: str) -> bytes | None:
        with suppress_aws_errors("NoSuchKey"), translate_aws_errors("s3:GetObject"):
            return bytes(self._s3.get_object(Bucket=self.name, Key=key)["Body"].read())
        return None

    def read_object(self, key: str) -> bytes:
        if (content := self.read_if_exists(key)) is None:
            raise ProviderError(f"{self.get_url(key)} does not exist.")
        return content

    def iter_chunks(self, key: str) -> Iterator[bytes]:
        with translate_aws_errors("s3:GetObject"):
            yield from self._s3.get_object(Bucket=self.name, Key=key)["Body"].iter_chunks(2**20)

    def put_object(self, key: str, content: bytes) -> None:
        with translate_aws_errors("s3:PutObject"):
            self._s3.put_object(Bucket=self.name, Key=key, Body=content)

    def put_if_absent(self, key: str, content: bytes) -> bool:
        with suppress_aws_errors(*_CONFLICT_CODES), translate_aws_errors("s3:PutObject"):
            self._s3.put_object(Bucket=self.name, Key=key, Body=content, IfNoneMatch="*")
            return True
        # botocore retries a request whose response was lost, so the object may be this call's.
        return self.read_if_exists(key) == content

    def delete_objects(self, keys: Iterable[str]) -> None:
        objects = [{"Key": key} for key in keys]
        for batch in batched(objects, _MAX_KEYS_PER_DELETE, strict=False):
            with translate_aws_errors("s3:DeleteObject"):
                response = self._s3.delete_objects(
                    Bucket=self.name, Delete={"Objects": batch, "Quiet": True}
                )
            if errors := response.get("Errors"):
                raise AwsError("s3:DeleteObject", errors[0]["Code"], errors[0]["Message"])

    def upload_file(self, path: Path, key: str) -> None:
        with translate_aws_errors("s3:PutObject"), path.open("rb") as file:
            self._s3.upload_fileobj(file, self.name, key, Config=_TRANSFER_CONFIG)

    def download_file(self, key: str, path: Path, mtime_ns: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with translate_aws_errors("s3:GetObject"):
                self._s3.download_file(self.name, key, str(path), Config=_TRANSFER_CONFIG)
        except RetriesExceededError as error:
            raise ProviderError(f"{self.get_url(key)}: {error.last_exception}.") from None
        os.utime(path, ns=(mtime_ns, mtime_ns))


def split_s3_url(url: str) -> tuple[str, str]:
    """Return the bucket name, and the key without trailing slashes."""
    bucket_name, _, key = url.removeprefix("s3://").partition("/")
    return bucket_name, key.rstrip("/")


class S3Files:
    """Lists, reads and writes `s3://` URLs in any bucket, for `spits exec`."""

    def __init__(self) -> None:
        self._s3 = create_client("s3", None)
        self._preconditions: dict[tuple[str, str], dict[str, str]] = {}
        # boto3's managed upload does not accept IfMatch or IfNoneMatch.
        for operation in ("PutObject", "CompleteMultipartUpload"):
            event = f"before-parameter-build.s3.{operation}"
            self._s3.meta.events.register(event, self._add_precondition)

    def list_urls(self, url: str) -> Sequence[str]:
        """Return the URLs in the directory `url`; if there is none, those with that prefix."""
        bucket, key = self._resolve_url(url)
        objects = list(bucket.list_relative(key).values())
        if not objects:
            prefix = url.split("/", 3)[-1] if key else ""
            objects = list(bucket.list_objects(prefix))
        urls = [bucket.get_url(info.key) for info in objects if not info.key.endswith("/")]
        if not urls:
            raise UsageError(f"There is nothing at {url}.")
        return urls

    def download_file(self, url: str, path: Path) -> None:
        bucket, key = self._resolve_url(url)
        bucket.download_file(key, path, time.time_ns())

    def publish_file(self, path: Path, url: str, run_id: str, owner: str) -> str:
        """Upload `path`, unless another owner in this run wrote `url`. Return the actual owner.

        The object's metadata names its run and owner. The write is conditional on the object
        being the one whose metadata was read.
        """
        bucket_name, key = split_s3_url(url)
        metadata = {
            "spits-run": run_id,
            "spits-owner": quote(owner, safe="'/()")[:_MAX_OWNER_LABEL_LENGTH],
            "spits-owner-sha256": hashlib.sha256(owner.encode()).hexdigest(),
        }
        for _ in range(_PUBLISH_ATTEMPTS):
            etag, existing_metadata = self._get_etag_and_metadata(bucket_name, key)
            is_from_this_run = existing_metadata.get("spits-run") == run_id
            existing_digest = existing_metadata.get("spits-owner-sha256")
            if is_from_this_run and existing_digest != metadata["spits-owner-sha256"]:
                return unquote(existing_metadata["spits-owner"])
            config = _choose_transfer_config(path.stat().st_size, etag, is_from_this_run)
            precondition = {"IfMatch": etag} if etag else {"IfNoneMatch": "*"}
            self._preconditions[bucket_name, key] = precondition
            try:
                with (
                    suppress_aws_errors(*_PUBLISH_CONFLICT_CODES),
                    translate_aws_errors("s3:PutObject"),
                    path.open("rb") as file,
                ):
                    arguments = {"Metadata": metadata}
                    self._s3.upload_fileobj(file, bucket_name, key, arguments, Config=config)
                    return owner
            finally:
                del self._preconditions[bucket_name, key]
        raise ProviderError(
            f"Another writer changed {url} during each of {_PUBLISH_ATTEMPTS} uploads."
        )

    def _get_etag_and_metadata(
        self, bucket_name: str, key: str
    ) -> tuple[str | None, dict[str, str]]:
        with suppress_aws_errors("404"), translate_aws_errors("s3:GetObject"):
            response = self._s3.head_object(Bucket=bucket_name, Key=key)
            return response["ETag"], {
                name.lower(): value for name, value in response["Metadata"].items()
            }
        return None, {}

    def _add_precondition(self, params: dict[str, Any], **_: Any) -> None:
        params.update(self._preconditions[params["Bucket"], params["Key"]])

    def _resolve_url(self, url: str) -> tuple[S3ObjectStore, str]:
        bucket_name, key = split_s3_url(url)
        return S3ObjectStore(self._s3, bucket_name), key


def _choose_transfer_config(size_bytes: int, etag: str | None, is_retry: bool) -> TransferConfig:
    """Choose a part size with which taking over an earlier run's object changes its ETag.

    An ETag is a digest of the content plus the part count. If it stayed the same, another item's
    If-Match would still succeed. A retry keeps the part count, so as not to restore that ETag.
    """
    part_bytes = max(_PART_BYTES, math.ceil(size_bytes / _MAX_PART_COUNT))
    is_multipart = size_bytes > part_bytes
    threshold_bytes = part_bytes + 1
    if etag:
        part_count = str(math.ceil(size_bytes / part_bytes)) if is_multipart else ""
        has_same_part_count = etag.strip('"').partition("-")[2] == part_count
        if has_same_part_count != is_retry:
            part_bytes, threshold_bytes = 2 * part_bytes, 1
    return TransferConfig(multipart_threshold=threshold_bytes, multipart_chunksize=part_bytes)
