import os
import pickle
import shutil
from pathlib import Path

import pytest

from spits.adapters.commands.output_writer import OutputWriter
from spits.errors import JobFailed
from spits_infra.aws.s3 import S3Files
from tests.adapters.exec_commands import build_shell_command, read_tree, start_exec


@pytest.fixture
def writer(tmp_path):
    writer = OutputWriter(tmp_path / "out", [])
    writer.open(tmp_path)
    yield writer
    writer.close()


@pytest.fixture
def s3(aws):
    client = aws.create_client("s3")
    client.create_bucket(Bucket="data")
    return client


def publish_files(writer, owner, *names):
    directory = writer.find_scratch_directory() / os.urandom(4).hex() / "out"
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(owner)
    return writer.publish_outputs(directory, None, owner)


@pytest.mark.parametrize(("first", "second"), [("d/x", "d/x"), ("x", "x/y"), ("x/y", "x")])
def test_colliding_item_publishes_none_of_its_files(writer, first, second):
    publish_files(writer, "A", first)
    with pytest.raises(JobFailed, match="items A and B both write"):
        publish_files(writer, "B", "b", second)
    writer.close()
    assert read_tree(writer.location) == {first: "A"}


def test_file_from_the_journal_does_not_replace_an_uncommitted_file(writer):
    publish_files(writer, "B", "x")
    with pytest.raises(JobFailed, match="items B and A both write"):
        writer.commit_outputs("A", {"x": b"A"})
    assert (writer.location / "x").read_text() == "B"


@pytest.mark.parametrize("is_clean_exit", [True, False])
def test_ownership_survives_a_restart_of_the_committer(writer, tmp_path, is_clean_exit):
    publish_files(writer, "A", "d/x")
    if is_clean_exit:
        writer.close()
    resumed = pickle.loads(pickle.dumps(writer))
    resumed.open(tmp_path)
    with pytest.raises(JobFailed, match="items A and B both write"):
        publish_files(resumed, "B", "d/x")
    (resumed.location / "d/x").write_text("first attempt")
    publish_files(resumed, "A", "d/x")
    resumed.close()
    assert read_tree(resumed.location) == {"d/x": "A"}


def test_links_and_empty_directories_are_published(writer):
    directory = writer.find_scratch_directory() / "attempt" / "out"
    (directory / "empty").mkdir(parents=True)
    (directory / "z").write_text("content")
    (directory / "absolute").symlink_to(directory / "z")
    (directory / "latest").symlink_to("empty")
    writer.commit_outputs("A", writer.publish_outputs(directory, None, "A"))
    writer.close()
    assert read_tree(writer.location) == {"absolute": "content", "z": "content"}
    assert (writer.location / "latest").resolve(strict=True) == writer.location / "empty"


@pytest.mark.long
def test_resumed_item_cannot_replace_a_later_items_file_but_a_new_run_can(sandbox):
    script = 'echo "ran $1"; [ $1 = b ] || [ -e fixed ] && echo $1 > "$2"'
    options = ["-o", "out", "--retries", 0]
    shell_command = build_shell_command(script, "{}", "{out}/x")
    start_exec(sandbox, "ab", *shell_command, options=options, workers=1).assert_exit_status(1)
    Path("fixed").touch()
    command = sandbox.start_spits("resume", "run").assert_exit_status(1)
    assert "The items 'b' and 'a' both write" in command.err
    assert command.out == "ran a\nran b\n"
    assert read_tree("out") == {"x": "b\n"}
    shutil.rmtree("run")
    Path("out/1-x").write_text("from an earlier run")
    shell_command = build_shell_command(script, "{}", "{out}/{#}-x")
    start_exec(sandbox, "ab", *shell_command, options=options, workers=1).assert_exit_status()
    assert read_tree("out") == {"x": "b\n", "1-x": "a\n", "2-x": "b\n"}


def test_s3_object_is_replaced_only_by_its_owner_or_another_run(s3, tmp_path):
    store, path = S3Files(), tmp_path / "file"
    for content, run_id, owner, expected_owner, expected_content in [
        (b"1", "run1", "'ä b'", "'ä b'", b"1"),
        (b"2", "run1", "B", "'ä b'", b"1"),
        (b"3", "run1", "'ä b'", "'ä b'", b"3"),
        (b"4", "run2", "B", "B", b"4"),
        (b"", "run2", "B", "B", b""),
    ]:
        path.write_bytes(content)
        assert store.publish_file(path, "s3://data/x", run_id, owner) == expected_owner
        assert s3.get_object(Bucket="data", Key="x")["Body"].read() == expected_content


@pytest.mark.parametrize("earlier_run_count", [0, 1, 2])
@pytest.mark.parametrize("size_bytes", [1, pytest.param(9 * 2**20, marks=pytest.mark.long)])
def test_s3_upload_loses_to_an_item_that_publishes_after_its_ownership_check(
    s3, tmp_path, earlier_run_count, size_bytes
):
    (first_path := tmp_path / "a").write_bytes(b"a" * size_bytes)
    (second_path := tmp_path / "b").write_bytes(b"b" * size_bytes)
    first_store, second_store = S3Files(), S3Files()
    for index in range(earlier_run_count):
        first_store.publish_file(first_path, "s3://data/x", f"earlier{index}", "A")

    def publish_first_item(**_):
        first_store.publish_file(first_path, "s3://data/x", "run", "A")

    def enforce_if_match(params, **_):
        """Moto ignores this header when it completes a multipart upload."""
        if etag := params["headers"].get("If-Match"):
            s3.get_object(Bucket="data", Key="x", IfMatch=etag)

    events = second_store._s3.meta.events
    events.register("after-call.s3.HeadObject", publish_first_item)
    events.register("before-call.s3.CompleteMultipartUpload", enforce_if_match)
    assert second_store.publish_file(second_path, "s3://data/x", "run", "B") == "A"
    assert s3.get_object(Bucket="data", Key="x")["Body"].read() == first_path.read_bytes()
