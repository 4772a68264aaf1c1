"""The head agent's parts: journal replication, log relay, output rewriting and status uploads."""

import random
from pathlib import Path
from types import SimpleNamespace

import pytest
from werkzeug.wrappers import Response

from spits.store.segments import SegmentLog, SegmentRecord
from spits.store.status import RunStatus, write_status
from spits_infra.agent.head import _HeadAgent
from spits_infra.agent.journal_replication import RunDirectoryReplicator
from spits_infra.agent.outputs import restore_client_paths
from spits_infra.agent.paths import InstancePaths
from spits_infra.aws.s3 import S3ObjectStore
from spits_infra.log_filter import RepeatedMessageFilter, create_filtered_logger
from spits_infra.log_relay import RecordReader, RecordUploader
from spits_infra.run_spec import HeadStatus, ObjectKeys, OutputFile, decode_cloud_document
from spits_optimizer.provider import ConfigurationError, ProviderError


@pytest.fixture
def bucket(aws):
    s3 = aws.create_client("s3")
    s3.create_bucket(Bucket="bucket")
    return S3ObjectStore(s3, "bucket")


@pytest.mark.parametrize("seed", range(3))
def test_restored_directory_has_every_uploaded_record(bucket, tmp_path, monkeypatch, seed):
    monkeypatch.setattr("spits_infra.agent.journal_replication._CHUNK_BYTES", 700)
    rng, uploaded_frames = random.Random(seed), []
    for attempt in range(4):
        run_directory = tmp_path / str(attempt)
        replicator = RunDirectoryReplicator(bucket, "run/", run_directory)
        replicator.restore_directory()
        log = SegmentLog(run_directory / "journal")
        assert [bytes(record.frames[0]) for record in log.iter_records()] == uploaded_frames
        assert not (run_directory / "keys.json").exists()
        run_directory.mkdir(exist_ok=True)
        for name in ("run.json", "keys.json"):
            (run_directory / name).write_text("{}")
        written_frames = uploaded_frames.copy()
        for _ in range(8):
            written_frames.append(rng.randbytes(rng.randrange(500)))
            log.append_record(SegmentRecord((0, 1), None, written_frames[-1:]))
            if rng.random() < 0.4:
                replicator.upload_changes()
                uploaded_frames = written_frames.copy()
        log.close()
    assert uploaded_frames


def test_blobs_are_uploaded_before_journal_and_restored(bucket, tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    replicator = RunDirectoryReplicator(bucket, "run/", source)
    replicator.restore_directory()
    for name in ("run.json", "commits.msgpack", "files/blob", "journal/00000001.seg"):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text(name)

    def fail_upload(path, key):
        raise ProviderError("S3 is unavailable.")

    bucket.upload_file = fail_upload
    with pytest.raises(ProviderError):
        replicator.upload_changes()
    assert [info.key for info in bucket.list_objects("run/")] == ["run/run.json"]
    del bucket.upload_file
    replicator.upload_changes()
    RunDirectoryReplicator(bucket, "run/", target).restore_directory()
    restored = sorted(path.read_text() for path in target.rglob("*") if path.is_file())
    assert restored == ["files/blob", "journal/00000001.seg", "run.json"]


def test_failed_restore_does_not_overwrite_replica(aws, bucket, tmp_path):
    bucket.put_object("run/run.json", b"the run")
    headers = {"Content-Length": "7", "Connection": "close"}
    aws.overrides["GetObject"] = lambda _: Response(iter([b"the"]), headers=headers)
    replicator = RunDirectoryReplicator(bucket, "run/", tmp_path)
    with pytest.raises(ProviderError) as raised:
        replicator.restore_directory()
    assert not isinstance(raised.value, ConfigurationError)
    aws.overrides.clear()
    replicator.upload_changes()
    assert bucket.read_object("run/run.json") == b"the run"


def test_log_records_are_relayed_once_across_chunk_boundaries(sandbox, monkeypatch, caplog):
    source = (
        "import logging, pathlib, spits_infra.log_relay as relay\n"
        "relay.capture_records(pathlib.Path('records'))\n"
        "for number in range(3): logging.getLogger('app').warning('row %d', number)"
    )
    sandbox.start_python("-c", source).assert_exit_status()
    monkeypatch.setattr("spits_infra.log_relay._CHUNK_BYTES", 3)
    objects, keys = {}, ObjectKeys("run", 1)
    bucket = SimpleNamespace(put_object=objects.__setitem__, read_if_exists=objects.get)
    uploader, reader = RecordUploader(bucket, keys, Path("records")), RecordReader(bucket, keys)
    for _ in range(2):
        uploader.upload_records()
        reader.handle_new_records()
    assert caplog.messages == ["row 0", "row 1", "row 2"]


@pytest.mark.parametrize(("history_size", "expected"), [(1, "abaa"), (None, "aba")])
def test_repeated_message_is_dropped_until_history_is_cleared(caplog, history_size, expected):
    log_filter = RepeatedMessageFilter(history_size)
    log = create_filtered_logger(log_filter)
    log.propagate = False  # the "spits" logger's handlers depend on earlier tests
    log.addHandler(caplog.handler)
    for message in "aaba":
        log.error("%s", message)
    log_filter.clear_history()
    log.error("a")
    assert "".join(caplog.messages) == expected


@pytest.mark.parametrize("suffix", [b"\0", b"\xff"])
def test_head_paths_are_rewritten_in_text_files_only(tmp_path, suffix):
    content = b"read /head/home/a.txt\n"
    (tmp_path / "text").write_bytes(content)
    (tmp_path / "binary").write_bytes(content + suffix)
    for name in ("text", "binary"):
        restore_client_paths(tmp_path / name, Path("/head"))
    contents = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert contents == {"text": b"read /home/a.txt\n", "binary": content + suffix}


def test_head_status_has_no_result_until_outputs_are_saved(tmp_path):
    paths = InstancePaths(tmp_path)
    paths.run_directory.mkdir(parents=True)
    write_status(
        paths.run_directory, RunStatus(job="Pi", state="done", result={"pi": 3}, text="About 3")
    )
    objects, keys = {}, ObjectKeys("run", 1)
    context = SimpleNamespace(
        paths=paths,
        bucket=SimpleNamespace(put_object=objects.__setitem__),
        keys=keys,
        run_spec=SimpleNamespace(job_name="Pi", attempt=1),
    )
    _HeadAgent(context).upload_interim_status()
    status = decode_cloud_document(HeadStatus, objects[keys.head_status]).run_status
    assert (status.state, status.result, status.text) == ("running", None, None)


def test_outputs_with_long_paths_get_distinct_valid_keys():
    files = [OutputFile("é/".encode() * 400 + name, 1, 0, name.hex()) for name in (b"a", b"b")]
    keys = {ObjectKeys("run", 1).get_output_key(file) for file in files}
    assert len(keys) == 2 and all(len(key.encode()) <= 1024 for key in keys)
