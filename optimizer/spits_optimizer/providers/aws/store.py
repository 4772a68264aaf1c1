"""A `StateStore` on a DynamoDB table whose keys are the strings `run` and `item`.

The items `state`, `orders` (the instance directives) and `record#N` (the history) each hold
compressed JSON. The state lock is two more attributes of `state`, `lease_owner` and `lease_until`,
so that one condition guards every write.
"""

import contextlib
import json
import time
import zlib
from collections.abc import Iterator
from itertools import islice
from typing import Any

from spits.decoding import decode, encode
from spits.errors import UsageError
from spits.formats import Upgrade, upgrade_document
from spits_optimizer.provider import ConfigurationError
from spits_optimizer.providers.aws.clients import (
    AwsClient,
    AwsError,
    paginate_items,
    suppress_aws_errors,
    translate_aws_errors,
)
from spits_optimizer.state import (
    DIRECTIVES_UPGRADES,
    ENTRY_UPGRADES,
    STATE_UPGRADES,
    FleetState,
    HistoryEntry,
    InstanceDirectives,
    LockLostError,
)

_STATE_ITEM = "state"
_DIRECTIVES_ITEM = "orders"
_HISTORY_ITEM_PREFIX = "record#"
_TRANSACTION_RETRY_DELAYS = (0.1, 0.4, 1.0)
_UNLOCKED_CONDITION = "attribute_not_exists(lease_owner) OR lease_until < :now"
_OWNER_CONDITION = "lease_owner = :owner"
_UPGRADES: dict[type, list[Upgrade]] = {
    FleetState: STATE_UPGRADES,
    InstanceDirectives: DIRECTIVES_UPGRADES,
    HistoryEntry: ENTRY_UPGRADES,
}


class DynamoStateStore:
    def __init__(self, dynamodb: AwsClient, table_name: str, run_name: str) -> None:
        self._dynamodb = dynamodb
        self._table_name = table_name
        self._run_name = run_name

    def acquire_lock(self, owner: str, now: float, ttl_seconds: float) -> FleetState | None:
        try:
            with self._translate_errors("UpdateItem"):
                response = self._dynamodb.update_item(
                    **self._build_key_arguments(_STATE_ITEM),
                    UpdateExpression="SET lease_owner = :owner, lease_until = :until",
                    # The owner may acquire again: botocore repeats a call whose response was lost.
                    ConditionExpression=f"{_UNLOCKED_CONDITION} OR {_OWNER_CONDITION}",
                    ExpressionAttributeValues={
                        ":owner": {"S": owner},
                        ":now": {"N": f"{now:.3f}"},
                        ":until": {"N": f"{now + ttl_seconds:.3f}"},
                    },
                    ReturnValues="ALL_NEW",
                )
        except AwsError as error:
            if error.code in ("ConditionalCheckFailedException", "TransactionConflictException"):
                return None
            raise
        return self._decode_item(FleetState, response["Attributes"]) or FleetState()

    def save_state(self, owner: str, state: FleetState, entry: HistoryEntry | None = None) -> None:
        state_update = {
            **self._build_key_arguments(_STATE_ITEM),
            "UpdateExpression": "SET content = :content",
            "ConditionExpression": _OWNER_CONDITION,
            "ExpressionAttributeValues": {
                ":owner": {"S": owner},
                ":content": _encode_content(state),
            },
        }
        writes = [
            {"Update": state_update},
            self._build_put(_DIRECTIVES_ITEM, state.build_directives()),
        ]
        if entry:
            writes.append(self._build_put(f"{_HISTORY_ITEM_PREFIX}{entry.number:010}", entry))
        for retry_delay in (*_TRANSACTION_RETRY_DELAYS, None):
            try:
                # IAM authorizes a transaction by the actions of its parts.
                with self._translate_errors("PutItem"):
                    self._dynamodb.transact_write_items(TransactItems=writes)
                return
            except AwsError as error:
                if "ConditionalCheckFailed" in error.text:
                    raise LockLostError from None
                # Throttling or a concurrent `acquire_lock` cancels it. botocore retries neither.
                if error.code != "TransactionCanceledException" or retry_delay is None:
                    raise
                time.sleep(retry_delay)

    def release_lock(self, owner: str) -> None:
        with (
            suppress_aws_errors("ConditionalCheckFailedException"),
            self._translate_errors("UpdateItem"),
        ):
            self._dynamodb.update_item(
                **self._build_key_arguments(_STATE_ITEM),
                UpdateExpression="REMOVE lease_owner, lease_until",
                ConditionExpression=_OWNER_CONDITION,
                ExpressionAttributeValues={":owner": {"S": owner}},
            )

    def read_state(self) -> FleetState:
        return self._read_document(FleetState, _STATE_ITEM) or FleetState()

    def read_directives(self) -> InstanceDirectives | None:
        return self._read_document(InstanceDirectives, _DIRECTIVES_ITEM)

    def read_history(self, max_entries: int | None = None) -> list[HistoryEntry]:
        with self._translate_errors("Query"):
            newest_first = paginate_items(
                self._dynamodb,
                "query",
                "Items",
                TableName=self._table_name,
                KeyConditionExpression="#run = :run AND begins_with(#item, :prefix)",
                ExpressionAttributeNames={"#run": "run", "#item": "item"},
                ExpressionAttributeValues={
                    ":run": {"S": self._run_name},
                    ":prefix": {"S": _HISTORY_ITEM_PREFIX},
                },
                ScanIndexForward=False,
                ConsistentRead=True,
                **({"Limit": max_entries} if max_entries else {}),
            )
            items = list(islice(newest_first, max_entries))
        entries = (self._decode_item(HistoryEntry, item) for item in reversed(items))
        return [entry for entry in entries if entry]

    def _read_document[Document](
        self, document_type: type[Document], item_name: str
    ) -> Document | None:
        with self._translate_errors("GetItem"):
            response = self._dynamodb.get_item(
                **self._build_key_arguments(item_name), ConsistentRead=True
            )
        return self._decode_item(document_type, response.get("Item", {}))

    def _build_key(self, item_name: str) -> dict[str, Any]:
        return {"run": {"S": self._run_name}, "item": {"S": item_name}}

    def _build_key_arguments(self, item_name: str) -> dict[str, Any]:
        return {"TableName": self._table_name, "Key": self._build_key(item_name)}

    def _build_put(
        self, item_name: str, document: InstanceDirectives | HistoryEntry
    ) -> dict[str, Any]:
        item = self._build_key(item_name) | {"content": _encode_content(document)}
        return {"Put": {"TableName": self._table_name, "Item": item}}

    def _decode_item[Document](
        self, document_type: type[Document], item: dict[str, Any]
    ) -> Document | None:
        if "content" not in item:
            return None
        source = f"The stored {item['item']['S']} of the run {self._run_name}"
        stored = json.loads(zlib.decompress(item["content"]["B"]))
        try:
            upgraded = upgrade_document(stored, _UPGRADES[document_type], source)
        except UsageError as error:
            raise ConfigurationError(str(error)) from None
        return decode(document_type, upgraded, source)

    @contextlib.contextmanager
    def _translate_errors(self, action: str) -> Iterator[None]:
        """Translate AWS errors, and report a missing or mismatched table as a wrong setting."""
        try:
            with translate_aws_errors(f"dynamodb:{action}"):
                yield
        except AwsError as error:
            has_wrong_keys = error.code == "ValidationException" and "key" in error.text.lower()
            if error.code == "ResourceNotFoundException" or has_wrong_keys:
                raise ConfigurationError(
                    f"table: this region has no DynamoDB table {self._table_name} with the string "
                    'keys "run" and "item".'
                ) from None
            raise


def _encode_content(document: FleetState | InstanceDirectives | HistoryEntry) -> dict[str, bytes]:
    text = json.dumps(document, default=encode, separators=(",", ":"))
    return {"B": zlib.compress(text.encode())}
