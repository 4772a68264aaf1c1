"""Each reader of stored data applies its own list of upgrades to a sample of release 0.1.0."""

import contextlib
import json
import shutil
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest

from spits.errors import UsageError
from spits.formats import Upgrade
from spits.store.documents import JOURNAL_UPGRADES, RUN_UPGRADES
from spits.store.journal import Journal
from spits.store.run_directory import RunDirectory
from spits_apps.datacenter import workload
from spits_infra.run_spec import (
    HEAD_STATUS_UPGRADES,
    RUN_SPEC_UPGRADES,
    CloudRunSpec,
    HeadStatus,
    decode_cloud_document,
)
from spits_optimizer.provider import ConfigurationError
from spits_optimizer.providers.aws.registry import REGISTRATION_UPGRADES, RunRegistration
from spits_optimizer.providers.aws.store import DynamoStateStore
from spits_optimizer.state import DIRECTIVES_UPGRADES, ENTRY_UPGRADES, STATE_UPGRADES

SAMPLES = Path(__file__).parents[1] / "released/0.1.0"


def load_sample(name):
    return json.loads((SAMPLES / name).read_bytes())


def copy_sample(directory, filename, document):
    shutil.copytree(SAMPLES / directory, "sample")
    Path("sample", filename).write_text(json.dumps(document))
    return Path("sample")


def read_run(document):
    with contextlib.closing(RunDirectory.open(copy_sample("job", "run.json", document))) as run:
        return run.info


def read_journal(document):
    journal = Journal(copy_sample("job/journal", "journal.json", document), document["run"])
    journal.release()
    return journal.committer_info


def create_store(document):
    """Return a DynamoStateStore whose client answers every read with `document`."""
    item = {"item": {"S": "item"}, "content": {"B": zlib.compress(json.dumps(document).encode())}}
    paginator = SimpleNamespace(paginate=lambda **_: [{"Items": [item]}])
    client = SimpleNamespace(get_item=lambda **_: {"Item": item}, get_paginator=lambda _: paginator)
    return DynamoStateStore(client, "spits", "run")


@dataclass
class Reader:
    upgrades: list[Upgrade]
    sample: dict
    key: str
    read_value: Callable[[dict], object]
    """Passes a document to the real reader, and returns the decoded value of `key`."""
    error_type: type[Exception] = UsageError


FLEET_ITEMS = load_sample("fleet.json")
READERS = {
    "run": Reader(RUN_UPGRADES, load_sample("job/run.json"), "id", lambda d: read_run(d).id),
    "journal": Reader(
        JOURNAL_UPGRADES,
        load_sample("job/journal/journal.json"),
        "id",
        lambda d: read_journal(d).journal_id,
    ),
    "order": Reader(
        RUN_SPEC_UPGRADES,
        load_sample("order.json"),
        "host",
        lambda d: decode_cloud_document(CloudRunSpec, json.dumps(d).encode()).client_host,
    ),
    "report": Reader(
        HEAD_STATUS_UPGRADES,
        load_sample("report.json"),
        "root",
        lambda d: decode_cloud_document(HeadStatus, json.dumps(d).encode()).files_root,
    ),
    "workload": Reader(
        workload.MANIFEST_UPGRADES,
        load_sample("workload/workload.json"),
        "end_s",
        lambda d: workload.verify_workload(copy_sample("workload", "workload.json", d)).end_seconds,
    ),
    "registration": Reader(
        REGISTRATION_UPGRADES,
        load_sample("registration.json"),
        "time",
        lambda d: RunRegistration.from_json(json.dumps(d)).registered_at,
        ConfigurationError,
    ),
    "state": Reader(
        STATE_UPGRADES,
        FLEET_ITEMS["state"],
        "cost",
        lambda d: create_store(d).read_state().cost,
        ConfigurationError,
    ),
    "orders": Reader(
        DIRECTIVES_UPGRADES,
        FLEET_ITEMS["orders"],
        "permit_until",
        lambda d: create_store(d).read_directives().lease_expires_at,
        ConfigurationError,
    ),
    "entry": Reader(
        ENTRY_UPGRADES,
        FLEET_ITEMS["record#0000000001"],
        "number",
        lambda d: create_store(d).read_history()[0].number,
        ConfigurationError,
    ),
}


@pytest.fixture(params=READERS)
def reader(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return READERS[request.param]


def test_older_format_is_upgraded(reader):
    expected = "upgraded" if isinstance(reader.sample[reader.key], str) else 12345
    reader.upgrades.append(lambda document: document | {reader.key: expected})
    try:
        assert reader.read_value(reader.sample) == expected
    finally:
        reader.upgrades.pop()


def test_newer_format_is_rejected(reader):
    with pytest.raises(reader.error_type, match=r"has format 99, .* install a newer SPITS"):
        reader.read_value(reader.sample | {"format": 99})


def test_invalid_format_is_reported_as_corruption(reader):
    with pytest.raises(reader.error_type, match="is damaged"):
        reader.read_value(reader.sample | {"format": 0})
