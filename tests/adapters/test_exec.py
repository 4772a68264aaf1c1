import os
import signal
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spits.adapters.commands.items import read_items
from spits.adapters.commands.job import Exec
from spits.adapters.commands.subprocess_runner import run_command
from spits.adapters.commands.template import CommandTemplate
from spits.errors import JobFailed, UsageError
from tests.adapters.exec_commands import build_shell_command, read_tree, start_exec
from tests.processes import read_lines, read_status, wait_until

ITEMS_WITH_METACHARACTERS = ["two words", "'q\" $(touch injected) `x`;*", "{out} {}", "ünï", " -n"]
WAIT_FOR_RELEASE_FILE = "echo $$ >> waiting; while [ ! -e gate ]; do sleep 0.02; done"


def test_item_with_shell_metacharacters_is_passed_as_one_argument(sandbox):
    command = start_exec(
        sandbox, ITEMS_WITH_METACHARACTERS, "printf", "[%s]\\n", "{}"
    ).assert_exit_status()
    assert command.out.splitlines() == [f"[{item}]" for item in ITEMS_WITH_METACHARACTERS]
    assert not Path("injected").exists()


@pytest.mark.long
@given(st.text(), st.text())
def test_substituted_value_is_not_scanned_for_placeholders(item, stem):
    words = CommandTemplate(["run", "-{}-{stem}", "{literal:x}"]).fill_placeholders(
        {"": item, "stem": stem}
    )
    assert words == ["run", f"-{item}-{stem}", "{x}"]


def test_read_items_handles_bom_line_endings_invalid_utf8_and_nul_separators(tmp_path):
    (path := tmp_path / "list").write_bytes(b"\xef\xbb\xbfa b\r\n\r\n  \r\ncaf\xe9\rlast")
    items = read_items(str(path), is_null_separated=False)
    assert [os.fsencode(item) for item in items] == [b"a b", b"caf\xe9", b"last"]
    path.write_bytes(b"a\nb\0c\0")
    assert read_items(str(path), is_null_separated=True) == ["a\nb", "c"]


def test_output_is_ordered_and_not_interleaved_including_failed_commands(sandbox):
    # Item 0 finishes last, and items 4 and 6 fail.
    script = """
        [ $1 = 0 ] && until [ -e 9 ]; do sleep 0.01; done
        echo "$1 a"; touch $1; echo "$1 b"
        echo "diagnostic $1" >/dev/stderr
        [ $1 != 4 ] && [ $1 != 6 ] || [ -e fixed ]
    """
    command = start_exec(sandbox, range(10), *build_shell_command(script)).assert_exit_status(1)
    assert command.out.split("\n")[:-1] == [f"{item} {part}" for item in range(10) for part in "ab"]
    assert "('4') failed 3 times. sh exited with status 1. diagnostic 4" in command.err
    assert "('6') failed" in command.err
    stderr_lines = [line for line in command.err.splitlines() if line.startswith("diagnostic")]
    assert stderr_lines == [f"diagnostic {item}" for item in range(10)]
    Path("fixed").touch()
    Path("1").unlink()
    assert len(sandbox.start_spits("resume", "run").assert_exit_status().out.splitlines()) == 20
    assert not Path("1").exists()


@pytest.mark.long
def test_items_from_standard_input_are_resumed_after_a_kill(sandbox):
    Path("list").write_text("1\n2\n3\n")
    script = f"[ $1 = 1 ] || {{ {WAIT_FOR_RELEASE_FILE}; }}; echo $1"
    stdin_prefix = ("sh", "-c", 'exec "$@" <list', "sh")
    command = sandbox.start_spits(
        "exec", "--dir", "run", "--", *build_shell_command(script), prefix=stdin_prefix
    )
    wait_until(lambda: read_status()["computed"] and read_lines("waiting"))
    command.kill()
    wait_until(lambda: not sandbox.list_processes())
    Path("gate").touch()
    assert sandbox.start_spits("resume", "run").assert_exit_status().out == "1\n2\n3\n"


@pytest.mark.long
@pytest.mark.parametrize("failure_mode", ["killed", "timed out"])
def test_children_of_a_killed_or_timed_out_command_are_killed(sandbox, failure_mode):
    script = (
        f"[ $1 = a ] || {{ {WAIT_FOR_RELEASE_FILE}; exit; }}; sleep 600 & echo $$ $! > pids; wait"
    )
    options = ["--retries", 0]
    if failure_mode == "timed out":
        options += ["--task-timeout", "2s"]
    command = start_exec(sandbox, "ab", *build_shell_command(script), options=options, workers=1)
    shell_pid, child_pid = map(int, wait_until(lambda: read_lines("pids"))[0].split())
    if failure_mode == "killed":
        os.kill(shell_pid, signal.SIGKILL)
    wait_until(lambda: child_pid not in [process.pid for process in sandbox.list_processes()])
    Path("gate").touch()
    expected_message = "SIGKILL" if failure_mode == "killed" else "timeout"
    assert expected_message in command.assert_exit_status(1).err


@pytest.mark.parametrize(
    ("command", "options", "expected_names"),
    [
        (["cp", "{in}", "{out}"], [], ["a b.txt", "c.txt"]),
        (["cp", "{in}", "{out}.bak"], [], ["a b.bak", "c.bak"]),
        (["cp", "{in}", "{out}/{stem}.1"], [], ["a b.1", "c.1"]),
        (["cp", "{in}", "{out}/"], ["--keep-folders"], ["a b.txt", "sub/c.txt"]),
    ],
)
def test_output_files_are_published_under_the_expected_names(
    sandbox, command, options, expected_names
):
    sandbox.write_file("data/a b.txt", "12345")
    sandbox.write_file("data/sub/c.txt", "678")
    items = ["data/a b.txt", "data/sub/c.txt"]
    options = ["-o", "out", "--json", *options]
    summary = start_exec(sandbox, items, *command, options=options).assert_exit_status().summary
    assert read_tree("out") == dict(zip(expected_names, ["12345", "678"], strict=True))
    assert (summary["unit"], summary["units"]) == ("bytes", 8) and not [*Path("out").glob(".*")]


@pytest.mark.long
def test_partial_file_of_a_killed_worker_is_not_published(sandbox):
    script = f'printf half > "$1"; {WAIT_FOR_RELEASE_FILE}; printf " whole" >> "$1"'
    command = start_exec(
        sandbox, ["0.1", "0.2"], *build_shell_command(script, "{out}.txt"), options=["-o", "out"]
    )
    wait_until(lambda: len(read_lines("waiting")) == 2)
    command.find_child_processes("worker.supervisor")[0].kill()
    wait_until(lambda: len(read_lines("waiting")) == 4)
    assert not [*Path("out").glob("*.txt")]
    Path("gate").touch()
    command.assert_exit_status()
    assert read_tree("out") == {"0.1.txt": "half whole", "0.2.txt": "half whole"}


@pytest.mark.long
@pytest.mark.skipif(os.system("unshare -rm true 2>/dev/null") != 0, reason="needs mount namespaces")
def test_worker_without_shared_file_system_receives_inputs_and_returns_outputs(sandbox):
    sandbox.write_file("data/a.txt", "abc")
    sandbox.write_file("uppercase", '#!/bin/sh\ntr a-z A-Z < "$1" > "$2"; cat "$3"')
    sandbox.write_file("extra", "more")
    Path("uppercase").chmod(0o755)
    options = ["-o", "out", "--input", "extra"]
    command = start_exec(
        sandbox, ["data/a.txt"], "./uppercase", "{in}", "{out}", "extra", options=options, workers=0
    )
    wait_until(Path("run/join.json").exists)
    (join_path := sandbox.root / "join.json").write_bytes(Path("run/join.json").read_bytes())
    hide_working_directory = 'mount -t tmpfs none "$PWD" && cd "$PWD" && exec "$@"'
    isolation_prefix = ("unshare", "-rm", "sh", "-c", hide_working_directory, "sh")
    sandbox.start_worker(join=join_path, prefix=isolation_prefix).assert_exit_status()
    assert command.assert_exit_status().out == "more" and read_tree("out") == {"a.txt": "ABC"}


@pytest.mark.long
def test_items_are_read_from_and_published_to_s3_prefixes(sandbox, aws):
    s3 = aws.create_client("s3")
    s3.create_bucket(Bucket="data")
    objects = {"in/a b.txt": "b\na\n", "in/c.txt": "d\nc\n", "in/": "", "input": "x"}
    for key, text in objects.items():
        s3.put_object(Bucket="data", Key=key, Body=text)
    options = ("--each", "s3://data/in/", "-o", "s3://data/out", "--json", "--workers", 1)
    command = sandbox.start_spits("exec", *options, "--", "sort", "{in}", "-o", "{out}.sorted")
    assert command.assert_exit_status().summary["units"] == 8
    assert s3.get_object(Bucket="data", Key="out/a b.sorted")["Body"].read() == b"a\nb\n"
    assert s3.list_objects_v2(Bucket="data", Prefix="out/")["KeyCount"] == 2
    in_place = ("--each", "s3://data/in/", "-o", "s3://data/in", "--", "cp", "{in}", "{out}")
    sandbox.start_spits("exec", *in_place).assert_usage_error("would replace")


@pytest.mark.long
@pytest.mark.parametrize(
    ("items", "options", "command", "expected_message"),
    [
        ("a", [], [], "No command"),
        ("a", [], ["no-such-program"], "no such command"),
        ("a", [], ["cat", "{in}"], "Cannot read the input"),
        ("a", [], ["touch", "{out}"], "must be used together"),
        (["x/a", "y/a"], ["-o", "out"], ["touch", "{out}"], "--keep-folders"),
        (["a; touch injected"], [], ["sh", "-c", "echo {}"], "Pass it as an argument"),
        ("a", [], ["wc -c {}"], "without quotes"),
        (["a\0"], [], ["echo"], "--null"),
    ],
)
def test_invalid_arguments_are_usage_errors(sandbox, items, options, command, expected_message):
    start_exec(sandbox, items, *command, options=options).assert_usage_error(expected_message)


@pytest.mark.long
def test_output_that_overwrites_an_input_or_is_missing_is_an_error(sandbox):
    sandbox.write_file("data/a", "original")
    sandbox.write_file("data/b", "")
    script = '[ -s "$1" ] && echo new > "$2"b; true'
    options = ["-o", "data", "--retries", 0]
    command = start_exec(sandbox, ["data/a"], "cp", "{}", "{out}", options=options)
    command.assert_usage_error("would replace")
    command = start_exec(
        sandbox, ["data/a", "data/b"], *build_shell_command(script, "{}", "{out}/"), options=options
    )
    assert "would replace" in command.assert_exit_status(1).err and "wrote no file" in command.err
    assert read_tree("data") == {"a": "original", "b": ""}


@pytest.mark.long
def test_resume_with_edited_program_requires_accept_changed_code(sandbox):
    sandbox.write_file("program", "#!/bin/sh\necho old $1; [ $1 = a ]")
    Path("program").chmod(0o755)
    start_exec(sandbox, "ab", "./program").assert_exit_status(1)
    sandbox.write_file("program", "#!/bin/sh\necho new $1")
    sandbox.start_spits("resume", "run").assert_usage_error("--accept-changed-code")
    resumed = sandbox.start_spits("resume", "run", "--accept-changed-code").assert_exit_status()
    assert resumed.out == "old a\nnew b\n"


@pytest.mark.long
def test_resume_with_edited_interpreter_script_requires_accept_changed_code(sandbox):
    sandbox.write_file("script.sh", "echo old $1; [ $1 = a ]")
    start_exec(sandbox, "ab", "sh", "script.sh").assert_exit_status(1)
    sandbox.write_file("script.sh", "echo new $1")
    sandbox.start_spits("resume", "run").assert_usage_error("script.sh", "--accept-changed-code")
    resumed = sandbox.start_spits("resume", "run", "--accept-changed-code").assert_exit_status()
    assert resumed.out == "old a\nnew b\n"


@pytest.mark.long
def test_resume_accepts_a_changed_input_only_if_its_item_has_no_result(sandbox):
    sandbox.write_file("a", "good a\n")
    sandbox.write_file("b", "corrupt\n")
    start_exec(sandbox, "ab", "grep", "good", "{in}").assert_exit_status(1)
    sandbox.write_file("b", "good b\n")
    sandbox.write_file("a", "good, but changed\n")
    sandbox.start_spits("resume", "run").assert_usage_error("/a has changed")
    sandbox.write_file("a", "good a\n")
    assert sandbox.start_spits("resume", "run").assert_exit_status().out == "good a\ngood b\n"


@pytest.mark.long
def test_gnu_parallel_placeholders_and_numbers_survive_a_resume(sandbox):
    script = 'echo "$@"; [ $1 != 2 ] || [ -e fixed ]'
    command = build_shell_command(script, "{#}", "{.}", "{/}", "{//}", "{/.}", "{literal:1}")
    expected = "1 d.1/a.tar a.tar.gz d.1 a.tar {1}\n2 b b . b {1}\n3 b b . b {1}\n"
    first_run = start_exec(sandbox, ["d.1/a.tar.gz", "b", "b"], *command, workers=1)
    assert first_run.assert_exit_status(1).out == expected
    Path("fixed").touch()
    assert sandbox.start_spits("resume", "run").assert_exit_status().out == expected


def test_only_the_last_attempt_of_a_failed_command_is_printed(sandbox):
    script = 'echo >> attempts.$1; echo "$1 attempt $(wc -l < attempts.$1)"; [ $1 = b ]'
    command = start_exec(
        sandbox, "abc", *build_shell_command(script), workers=1
    ).assert_exit_status(1)
    assert command.out == "a attempt 3\nb attempt 1\nc attempt 3\n"


def test_closed_pipe_stops_the_run_without_a_traceback(sandbox):
    pipeline = "seq 5000 | spits exec --workers 1 -- echo | head -1"
    command = sandbox.start_shell(pipeline).assert_exit_status()
    assert command.out == "1\n"
    assert "closed by its reader" in command.err
    assert "Traceback" not in command.err and "Exception" not in command.err


def test_script_without_shebang_is_run_by_sh_but_a_foreign_binary_is_not(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    (program := tmp_path / "program").write_text('echo "[$1]"')
    program.chmod(0o755)
    assert run_command(["program", "a b"], {}).stdout == b"[a b]\n"
    program.write_bytes(b"\x7fELF\2\0\0\0")
    with pytest.raises(JobFailed, match="Exec format error"):
        run_command(["program"], {})


@pytest.mark.parametrize("output", ["{out}/{/.}.csv", "{out}/{/}", "{out}.csv"])
def test_predictable_collision_is_rejected_and_both_remedies_are_accepted(tmp_path, output):
    def create_job(argument, keep_directories=False):
        return Exec(["x/a.1", "y/a.1"], ["touch", argument], str(tmp_path), [], keep_directories)

    with pytest.raises(UsageError, match=r"'x/a\.1'.* and 'y/a\.1'.* would both write a"):
        create_job(output)
    shell_command = build_shell_command(f"cat > {output} < {{}}")
    with pytest.raises(UsageError, match="would both write a"):
        Exec(["x/a.1", "y/a.1"], shell_command, str(tmp_path), [], keep_directories=False)
    assert create_job(output, keep_directories=True).tasks() == ["x/a.1", "y/a.1"]
    assert create_job("{out}/{#}-{/}").tasks() == [(1, "x/a.1"), (2, "y/a.1")]
