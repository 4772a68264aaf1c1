"""A fleet gives the results, files and log records of a local run, and its remedies work."""

import pickle
from pathlib import Path

import pytest

from tests.cloud.fake_region import parse_remedy, poll_until, wait_for_exit, wait_for_latest_run
from tests.processes import read_lines

MAP_SCRIPT = """
import dataclasses, enum, logging, os, random, subprocess, sys
from pathlib import Path
import settings, spits

class Color(enum.Enum):
    RED = 1

@dataclasses.dataclass
class Item:
    number: int
    transform: object

@dataclasses.dataclass
class Row:
    value: int
    color: Color
    draws: tuple
    state: tuple
    path: Path

OFFSET = 100
generator = random.Random()
output, source = spits.Output("out").absolute(), spits.Input("data")
derived_path = str(output / "derived")

def make_adder(number):
    return lambda value: value + number + OFFSET

def compute(item):
    number = item.number
    logging.getLogger("app").info("item %d", number)
    (path := output / f"{number}.txt").write_text((source / "a.txt").read_text())
    Path(f"{derived_path}-{number}").write_text(Path("data/a.txt").read_text())
    subprocess.run(["/bin/sh", "-c", f"echo {number} > existing/{number}"], check=True)
    state = settings.SCALE, sys.argv[1:], sys.flags.optimize, os.environ["MODE"]
    draws = generator.random(), random.random()
    return Row(item.transform(1), Color.RED, draws, state, path), lambda: number

def run_map(**options):
    generator.seed(1)
    random.seed(2)
    items = [Item(number, make_adder(number)) for number in range(4)]
    return [(row, get_number()) for row, get_number in spits.map(compute, items, **options)]

logging.basicConfig(filename="app.log", format="%(message)s")
logging.getLogger("app").setLevel(logging.INFO)
settings.SCALE, os.environ["MODE"] = 10, "fast"
for name in ("out", "existing"):
    os.mkdir(name)
rows = run_map(fleet="fleet.toml")
print([Path(name).read_text() for name in ("out/3.txt", "out/derived-3", "existing/3")])
print(sorted(Path("app.log").read_text().splitlines()))
print(len({draw for row, _ in rows for draw in row.draws}), rows[3][0].value, rows[3][0].state)
local_rows = run_map(workers=1)
print(rows == local_rows or (rows, local_rows))
"""

FAILING_MAP_SCRIPT = """
import spits

class OddError(Exception):
    pass

def reject_odd(item):
    if item[0] % 2:
        raise OddError(item[0])
    return item[0]

try:
    list(spits.map(reject_odd, [[0], [1], [2]], fleet="fleet.toml", retries=0))
except OddError as error:
    print(error.args, error.__cause__)
"""

FILES_JOB = """
import logging, random
import settings

FACTOR = 1
generator = random.Random(5)

class Files(spits.Job):
    ordered = True

    def __init__(self, output: spits.Output):
        self.output, self.prefix = output, str(output / "task")
        settings.SCALE = 7

    def tasks(self):
        disable_batching()
        return [(index, random.random()) for index in range(6)]

    def work(self, task):
        index = task[0]
        if index >= 3:
            wait_for_file(os.environ["GATE"])
        if index == 5 and not os.path.exists(os.environ["GATE"] + "-last"):
            raise ValueError("not yet")
        text = f"{index * FACTOR} {settings.SCALE} {generator.random()}"
        Path(f"{self.prefix}-{index}").write_text(text)
        append_line("appended.txt", index)

    def begin(self):
        self.output.mkdir(exist_ok=True)
        self.indexes = []

    def commit(self, task, result):
        logging.getLogger("app").warning("committed %d", task[0])
        self.indexes.append(task[0])

    def finish(self):
        Path("index.txt").write_text(f"{self.output} {self.indexes}")
        Path("latest").unlink(missing_ok=True)
        Path("latest").symlink_to(self.output)
"""


@pytest.mark.long
def test_map_matches_local_run(client):
    client.sandbox.write_file("settings.py", "SCALE = 1")
    client.sandbox.write_file("data/a.txt", "text")
    client.sandbox.write_file("script.py", MAP_SCRIPT)
    client.deploy_stacks()
    client.region.start_lambda()
    command = client.sandbox.start_python("-O", "script.py", "--size", env=client.environment)
    assert wait_for_exit(command).out.splitlines() == [
        str(["text", "text", "3\n"]),
        str([f"item {number}" for number in range(4)]),
        "8 104 (10, ['--size'], 1, 'fast')",
        "True",
    ]
    [run_directory] = Path("spits-runs").iterdir()
    assert run_directory.stat().st_mode & 0o777 == 0o700


@pytest.mark.long
def test_failed_map_raises_item_exception_and_suggests_working_remedy(client):
    client.sandbox.write_file("script.py", FAILING_MAP_SCRIPT)
    client.deploy_stacks()
    client.region.start_lambda()
    message = wait_for_exit(client.sandbox.start_python("script.py", env=client.environment)).out
    assert message.startswith("(1,) 1 task failed") and "Task 1 ((1, [1]))" in message
    assert "raise OddError(item[0])" in message and "--accept-changed-code" not in message

    remedy = parse_remedy(message, "To finish without the failed tasks")
    wait_for_exit(client.start_command(*remedy[:-1], 1))
    [results_path] = Path("spits-runs").glob("*/*-results.pickle")
    with results_path.open("rb") as file:
        assert [pickle.load(file), pickle.load(file)] == [[(0, 0)], [(2, 2)]]


@pytest.mark.long
@pytest.mark.timeout(600)
def test_task_files_survive_head_loss_code_edit_and_retry(client, monkeypatch):
    region, gate = client.region, client.region.shared_directory / "gate"
    client.sandbox.write_file("settings.py", "SCALE = 1")
    client.sandbox.write_job(FILES_JOB)
    client.deploy_stacks(env={"GATE": str(gate)})
    region.start_lambda()
    job = ("run", "job.py", "--retries", 0, "--allow-failures", 1)
    first_attempt = client.start_job(*job, "--", "out")
    run = wait_for_latest_run()
    poll_until(lambda: "committed 2" in first_attempt.err or first_attempt.poll() is not None)
    assert first_attempt.poll() is None, first_attempt.err
    [head] = region.list_running("head")
    journal_bytes = sum(path.stat().st_size for path in head.root.rglob("journal/*.seg"))
    journal_prefix = f"{run.spec.keys.run_directory_prefix}journal/0"

    def get_uploaded_bytes():
        return sum(info.size_bytes for info in run.account.bucket.list_objects(journal_prefix))

    poll_until(lambda: get_uploaded_bytes() >= journal_bytes)
    region.end_instance(head, "interruption")
    resume_arguments = parse_remedy(wait_for_exit(first_attempt, 1).err, "To continue")

    Path("job.py").write_text(Path("job.py").read_text().replace("FACTOR = 1", "FACTOR = 10"))
    gate.touch()
    second_attempt = wait_for_exit(client.start_command(*resume_arguments, "--accept-changed-code"))
    assert not Path("out/task-5").exists()

    gate.with_name("gate-last").touch()
    wait_for_exit(client.start_command(*parse_remedy(second_attempt.err, "To try them again")))
    rows = [Path(f"out/task-{index}").read_text().split() for index in range(6)]
    assert [row[:2] for row in rows] == [[str(value), "7"] for value in (0, 1, 2, 30, 40, 50)]
    assert sorted(read_lines("appended.txt")) == list("012345")
    assert Path("index.txt").read_text() == f"{Path('out').absolute()} {list(range(6))}"
    assert Path("latest").readlink() == Path("out").absolute()
    assert not [*Path().rglob("*.before-*")]

    monkeypatch.setenv("GATE", str(gate))
    client.sandbox.start_run("--", "local", workers=1).assert_exit_status()
    local_rows = [Path(f"local/task-{index}").read_text().split() for index in range(6)]
    assert [row[2] for row in rows] == [row[2] for row in local_rows]


@pytest.mark.long
def test_exec_reads_relative_and_absolute_inputs_and_delivers_outputs(client):
    outside_item = client.sandbox.root / "outside/b.txt"
    for path, text in (("reads/common", "common "), ("a.txt", "a"), (outside_item, "b")):
        client.sandbox.write_file(path, text)
    client.sandbox.write_file("items.txt", f"a.txt\n{outside_item}\n")
    client.deploy_stacks()
    client.region.start_lambda()
    script = 'cat reads/common "$1" > "$2"; cat "$1" > "$3.copy"; echo "$3"'
    options = ("--each", "items.txt", "--input", "reads", "--output", "out")
    command = client.start_job(
        "exec", *options, "--", "bash", "-c", script, "-", "{in}", "{out}", "{/.}"
    )
    assert wait_for_exit(command).out == "a\nb\n"
    outputs = {path.name: path.read_text() for path in Path("out").iterdir()}
    assert outputs == {"a.txt": "common a", "b.txt": "common b"}
    assert Path("b.copy").read_text() == "b"


@pytest.mark.long
def test_deferred_constructor_keeps_state_and_appended_file_is_not_overwritten(client):
    client.sandbox.write_job("""
        class Appending(spits.Job):
            def __init__(self, source: spits.Input, table: spits.Output):
                self.words, self.table = source.read_text().split(), table
            def tasks(self):
                return self.words
            def work(self, word):
                append_line("tasks.txt", word)
                return f"{word} {sys.argv[-1]}"
            def commit(self, word, row):
                append_line(self.table, row)
    """)
    s3 = client.aws.create_client("s3")
    s3.create_bucket(Bucket="words")
    s3.put_object(Bucket="words", Key="list.txt", Body=b"ant")
    client.sandbox.write_file("table.txt", "earlier row\n")
    client.deploy_stacks(s3_read="s3://words")
    client.region.start_lambda()
    command = client.start_job("run", "job.py", "--", "s3://words/list.txt", "table.txt")
    assert "The job appended to" in wait_for_exit(command, 2).err
    assert read_lines("table.txt") == ["earlier row"]
    appended_names = wait_for_latest_run().get_snapshot().head_status.appended_files
    assert [name.rpartition(b"/")[2] for name in appended_names] == [b"table.txt", b"tasks.txt"]

    remedy = parse_remedy(command.err, "To get the outputs in another directory")
    client.start_command(*remedy).assert_exit_status()
    assert (read_lines("DIR/table.txt"), read_lines("DIR/tasks.txt")) == (
        ["ant table.txt"],
        ["ant"],
    )


@pytest.mark.long
def test_bad_input_in_task_suggests_no_resume(client):
    client.sandbox.write_job("""
        class Rejecting(SumJob):
            def work(self, task):
                raise spits.UsageError("The table has no header.")
    """)
    client.deploy_stacks()
    client.region.start_lambda()
    command = wait_for_exit(client.start_job("run", "job.py"), 1)
    assert "The table has no header." in command.err and "start a new run" in command.err
    assert "cloud resume" not in command.err
