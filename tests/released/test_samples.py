"""The current version opens the data that each release stored."""

import json
import shutil
import zlib
from pathlib import Path

import pytest

from spits.bundling.bundle import load_job
from spits.serialization import decode_batch
from spits.store.run_directory import RunDirectory
from spits.store.segments import SegmentLog
from spits_apps.datacenter import workload
from spits_infra.run_spec import CloudRunSpec, HeadStatus, decode_cloud_document
from spits_optimizer.provider import ProviderInstance
from spits_optimizer.providers.aws.registry import RunRegistration
from spits_optimizer.providers.aws.store import DynamoStateStore
from tests.optimizer.harness import FleetHarness


@pytest.fixture(params=sorted(Path(__file__).parent.glob("[0-9]*")), ids=lambda path: path.name)
def samples(request, sandbox):
    return Path(shutil.copytree(request.param, "samples"))


@pytest.mark.parametrize("name, output", [("job", "285\n"), ("exec", "a\nb\nc\n")])
def test_failed_run_resumes(sandbox, samples, name, output):
    Path("resumed").touch()
    assert sandbox.start_spits("resume", samples / name).assert_exit_status().out == output


@pytest.mark.parametrize("name", ["grid", "datacenter", "sim"])
@pytest.mark.long
def test_simulator_report_is_rebuilt_from_journal(sandbox, samples, name):
    status_path = samples / name / "status.json"
    status_path.rename("stored.json")
    output = (
        sandbox.start_spits("resume", status_path.parent, "--workers", 0).assert_exit_status().out
    )
    assert output == json.loads(Path("stored.json").read_text())["text"] + "\n"


def test_ncrs_job_and_results_load(samples):
    pytest.importorskip("segyio")
    run_directory = RunDirectory.open(samples / "ncrs")
    job, codec = load_job(run_directory.read_bundle())
    run_directory.close()
    records = SegmentLog(samples / "ncrs/journal").iter_records()
    results = [
        codec.decode_value(encoded)
        for record in records
        for encoded in decode_batch(record.frames[1:])
    ]
    assert type(job).__name__ == "Ncrs"
    assert len(results) == run_directory.read_status().total > 0


def test_reconciler_continues_from_stored_fleet_state(samples, aws):
    dynamodb = aws.create_client("dynamodb")
    for name, value in json.loads((samples / "fleet.json").read_text()).items():
        content = {"B": zlib.compress(json.dumps(value).encode())}
        item = {"run": {"S": "r"}, "item": {"S": name}, "content": content}
        dynamodb.put_item(TableName="spits", Item=item)
    harness = FleetHarness(policy="auto")
    harness.store = DynamoStateStore(dynamodb, "spits", "r")
    stored_state = harness.store.read_state()
    for instance_id, instance in stored_state.instances.items():
        harness.provider.actual_instances[instance_id] = ProviderInstance(
            instance_id,
            instance.type,
            instance.zone,
            instance.spot,
            instance.launched_at,
            is_head=instance.is_head,
        )
        harness.provider._listed_ids[instance_id] = None
    harness.now = stored_state.reconciled_at + 60
    entry = harness.reconcile_once()
    assert entry.phase == "running"
    assert len(harness.store.read_history()) == stored_state.iteration_count + 1
    assert entry.cost > stored_state.cost > 0
    assert harness.store.read_state().instances == stored_state.instances


def test_cloud_run_documents_decode(samples):
    registration = RunRegistration.from_json((samples / "registration.json").read_text())
    assert registration.fleet.max_cost == 1
    run_spec = decode_cloud_document(CloudRunSpec, (samples / "order.json").read_bytes())
    assert run_spec.settings.retries == 5
    head_status = decode_cloud_document(HeadStatus, (samples / "report.json").read_bytes())
    assert head_status.run_status.computed == 9


def test_prepared_workload_loads(samples):
    assert workload.load_workload(samples / "workload").tasks["duration"].to_list() == [390]
