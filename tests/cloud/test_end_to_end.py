"""Complete cloud runs, on instances that are real processes booted from their user data."""

import hashlib
import re
import signal
from pathlib import Path

import pytest

from tests.cloud import policies
from tests.cloud.fake_region import parse_remedy, poll_until, wait_for_exit, wait_for_latest_run
from tests.optimizer.aws_mock import REGION

JOB = """
import hashlib

class Digests(spits.Job):
    ordered = True

    def __init__(self, words: spits.Input, output: spits.Output):
        self.words, self.output = words, output

    def tasks(self):
        return range(100_000)

    def setup_worker(self):
        self.salt = (self.words / "salt.txt").read_text()

    def work(self, task):
        if not os.path.exists(os.environ["GATE"]):
            time.sleep(0.02)
        if task in (0, 99_999):
            (self.output / f"task-{task}").write_text(self.salt)
        return hashlib.md5(f"{self.salt}{task}".encode()).hexdigest()

    def begin(self):
        self.output.mkdir(exist_ok=True)
        self.file = (self.output / "digests.txt").open("w")

    def commit(self, task, digest):
        print(task, digest, file=self.file)

    def finish(self):
        self.file.close()
        (self.output / "rejects").mkdir(exist_ok=True)
        Path("undeclared.txt").write_text("not lost")
        print("printed on the head")
        return {"where": str(self.output)}
"""
JOB_ARGUMENTS = ("run", "job.py", "--", "--words", "words", "-o", "out")


@pytest.fixture
def gate(client, monkeypatch):
    """Write the job, and return the path of a file without which its tasks are slow."""
    client.sandbox.write_job(JOB)
    client.sandbox.write_file("words/salt.txt", "sea salt")
    gate = client.region.shared_directory / "gate"
    monkeypatch.setenv("GATE", str(gate))
    return gate


def wait_for_journal_upload(run):
    """Wait until the journal in the bucket contains results."""
    poll_until(lambda: run.get_snapshot().status.computed)
    journal_prefix = f"{run.spec.keys.run_directory_prefix}journal/{run.spec.attempt:08}"
    initial_count = len([*run.account.bucket.list_objects(journal_prefix)])
    poll_until(lambda: len([*run.account.bucket.list_objects(journal_prefix)]) > initial_count + 1)


def assert_output_complete_and_fleet_terminated(client, output_directory="out"):
    digests = (hashlib.md5(f"sea salt{task}".encode()).hexdigest() for task in range(100_000))
    expected = "".join(f"{task} {digest}\n" for task, digest in enumerate(digests))
    assert Path(output_directory, "digests.txt").read_bytes() == expected.encode()
    assert Path(output_directory, "rejects").is_dir()
    assert [path.read_text() for path in Path(output_directory).glob("task-*")] == ["sea salt"] * 2
    assert not client.aws.list_running_instances()


@pytest.mark.long
def test_output_is_complete_after_worker_swap_and_interruption(client, gate):
    region, types = client.region, ["c5.4xlarge", "d2.4xlarge"]
    env = {"GATE": str(gate), "TOKEN": "a-secret-of-the-job"}
    client.write_config(instances=2, types=types, policy="guarded", interval="1s", env=env)
    client.start_command("deploy", "--config", "fleet.toml").assert_exit_status()
    Path("undeclared.txt").write_text("user data")
    region.start_lambda()
    command = client.start_job(*JOB_ARGUMENTS, options=["--json"])

    def find_expensive_worker():
        workers = region.list_launched("worker")
        return next((worker for worker in workers if worker.type == "d2.4xlarge"), None)

    expensive_worker = poll_until(find_expensive_worker)
    poll_until(lambda: expensive_worker.ended_by)
    assert "requested a drain" in expensive_worker.log and "Drained" in expensive_worker.log
    interrupted_worker = region.list_running("worker")[0]
    interrupted_worker.has_interruption_notice = True
    poll_until(lambda: "Drained" in (interrupted_worker.root / "var/lib/spits/log").read_text())
    region.end_instance(interrupted_worker, "interruption")
    poll_until(lambda: len(region.list_launched("worker")) >= 4 and "interrupted" in command.err)
    gate.touch()

    summary = wait_for_exit(command).summary
    assert Path("undeclared.txt").read_text() == "not lost" and "printed on the head" in command.err
    assert Path(f"undeclared.txt.before-{summary['run']}").read_text() == "user data"
    assert_output_complete_and_fleet_terminated(client)
    assert summary["result"] == {"where": str(Path("out").absolute())}
    assert (summary["state"], summary["phase"], summary["committed"]) == ("done", "done", 100_000)
    assert summary["cost"] > 0 and re.search(r"Cost: \$\d.* to \$\d.* an hour", command.err)
    assert "Cap: $20.00" in command.err
    assert "d2.4xlarge" in Path("spits-runs", summary["run"], "report.html").read_text()

    run = wait_for_latest_run()
    secret_key = re.search(
        r'"secret": "(.*)"', run.account.bucket.read_object(run.spec.keys.join_credentials).decode()
    )[1]
    exposed_texts = [
        client.start_command("logs", run.id, "all").assert_exit_status().out,
        command.err,
    ]
    assert all(
        f"{instance.role}-{instance.id}.log" in exposed_texts[0]
        for instance in (expensive_worker, *region.list_launched("head"))
    )
    exposed_texts += [
        str(fields) for action, fields in client.aws.requests if action == "RunInstances"
    ]
    exposed_texts += [instance.user_data for instance in region.instances.values()]
    assert not any(
        secret in text for text in exposed_texts for secret in (secret_key, env["TOKEN"])
    )
    assert ("dynamodb:GetItem", None) in client.aws.used["worker"]
    assert policies.find_denied_calls(
        "worker", client.aws.used["head"], client.get_fleet_parameters()
    )


def test_run_finishes_without_client_and_is_fetched_from_other_directory(client, gate):
    client.deploy_stacks(env={"GATE": str(gate)})
    client.region.start_lambda()
    command = client.start_job(*JOB_ARGUMENTS)
    poll_until(lambda: "Started" in command.err)
    command.terminate()
    command.assert_exit_status(-signal.SIGTERM)
    gate.touch()
    poll_until(
        lambda: client.region.list_launched("worker") and not client.aws.list_running_instances()
    )

    Path("elsewhere").mkdir()
    [listed_run] = (
        client.start_command("list", "--json", "--region", REGION, cwd="elsewhere")
        .assert_exit_status()
        .summary["runs"]
    )
    assert listed_run["state"] == listed_run["phase"] == "done" and listed_run["instances"] == 0
    fetch_arguments = ("fetch", listed_run["run"], "--region", REGION, "-o", ".")
    client.sandbox.write_file("elsewhere/undeclared.txt", "user data")
    client.start_command(*fetch_arguments, cwd="elsewhere").assert_usage_error(
        "undeclared.txt exists", "--overwrite"
    )
    client.start_command(*fetch_arguments, "--overwrite", cwd="elsewhere").assert_exit_status()
    assert not Path("out").exists()
    assert_output_complete_and_fleet_terminated(client, "elsewhere/out")


@pytest.mark.long
def test_run_resumes_after_head_loss_and_after_sigint(client, gate):
    region = client.region
    client.deploy_stacks(env={"GATE": str(gate)})
    region.start_lambda()
    first_attempt = client.start_job(*JOB_ARGUMENTS)
    run = wait_for_latest_run()
    wait_for_journal_upload(run)
    region.end_instance(region.list_running("head")[0], "interruption")
    assert "head was lost" in wait_for_exit(first_attempt, 1).err
    assert f"spits cloud resume {run.id}" in first_attempt.err
    assert not client.aws.list_running_instances()

    computed_count = run.get_snapshot().status.computed
    second_attempt = client.start_command("resume", run.id, "--json")
    poll_until(lambda: wait_for_latest_run().spec.attempt == 2)
    poll_until(lambda: wait_for_latest_run().get_snapshot().status.computed > computed_count)
    second_attempt.send_signal(signal.SIGINT)
    stopped_summary = wait_for_exit(second_attempt, 130).summary
    assert (stopped_summary["state"], stopped_summary["phase"]) == ("interrupted", "stopped")
    assert not client.aws.list_running_instances()

    # Later results are shorter, so the output shows which results were kept.
    Path("job.py").write_text(Path("job.py").read_text().replace("hexdigest()", "hexdigest()[:4]"))
    gate.touch()
    final_summary = wait_for_exit(
        client.start_command("resume", run.id, "--json", "--accept-changed-code")
    ).summary
    lines = [line.split() for line in Path("out/digests.txt").read_text().splitlines()]
    assert [int(task) for task, _ in lines] == list(range(100_000))
    assert sum(len(digest) == 32 for _, digest in lines) == stopped_summary["computed"]
    assert (
        final_summary["cost"] > stopped_summary["cost"] and not client.aws.list_running_instances()
    )


@pytest.mark.long
def test_exhausted_budget_stops_fleet_and_higher_budget_resumes(client, gate):
    client.deploy_stacks(env={"GATE": str(gate)}, max_cost=5)
    client.region.start_lambda()
    command = client.start_job(*JOB_ARGUMENTS, options=["--json"])
    poll_until(lambda: wait_for_latest_run().get_snapshot().status.computed)
    client.aws.spot_factor = 450
    summary = wait_for_exit(command, 3).summary
    assert "max_cost = 5" in command.err and "--max-cost" in command.err
    assert (
        summary["computed"] and 0 < summary["cost"] < 5 and not client.aws.list_running_instances()
    )

    client.start_command("resume", summary["run"]).assert_usage_error(
        "max_cost = 5 is too low", "spent"
    )
    client.aws.spot_factor = 1
    gate.touch()
    final_summary = wait_for_exit(
        client.start_command("resume", summary["run"], "--max-cost", 30, "--json")
    ).summary
    assert final_summary["max_cost"] == 30 and final_summary["cost"] > summary["cost"]
    assert_output_complete_and_fleet_terminated(client)


@pytest.mark.long
def test_instances_save_and_power_off_when_run_lease_expires(client, gate):
    region = client.region
    client.deploy_stacks(env={"GATE": str(gate)})
    region.start_lambda()
    run_id = client.start_job(*JOB_ARGUMENTS, options=["--detach"]).assert_exit_status().out.strip()
    poll_until(lambda: wait_for_latest_run().get_snapshot().status.computed)
    region.run_final_iteration(lease_seconds=1)
    poll_until(lambda: not client.aws.list_running_instances() and not region.list_running())
    assert [instance.ended_by for instance in region.instances.values()] == ["shutdown", "shutdown"]
    assert "run lease expired" in client.start_command("status", run_id).assert_exit_status().out

    region.start_lambda()
    client.start_command("resume", run_id, "--detach").assert_exit_status()
    poll_until(lambda: wait_for_latest_run().get_snapshot().status.workers)
    region.stop_lambda()
    [head], [worker] = region.list_running("head"), region.list_running("worker")
    head.kill_processes()
    assert (
        poll_until(lambda: worker.ended_by) == "shutdown"
        and "Job Manager is not responding" in worker.log
    )
    region.end_instance(head, "interruption")

    gate.touch()
    region.start_lambda()
    wait_for_exit(client.start_command("resume", run_id))
    assert_output_complete_and_fleet_terminated(client)


@pytest.mark.long
@pytest.mark.parametrize(
    ("settings", "cause", "remedy_label"),
    [
        (
            {"setup": "echo no licence server; exit 7"},
            "status 7.\nno licence server",
            "the fleet's settings",
        ),
        (
            {"requirements": "requirements.txt"},
            "no-such-package was not found",
            "code or requirements",
        ),
        (
            {"setup": ": > venv/lib/*/site-packages/spits/launch/attempt.py"},
            "Manager has crashed",
            None,
        ),
    ],
)
def test_boot_failure_reports_cause_and_leaves_no_instance(
    client, gate, settings, cause, remedy_label
):
    client.sandbox.write_file("requirements.txt", "no-such-package==1.0\n")
    client.deploy_stacks(env={"GATE": str(gate)}, **settings)
    client.region.start_lambda()
    message = wait_for_exit(client.start_job(*JOB_ARGUMENTS), 1).err
    assert cause in message and not client.aws.list_running_instances()
    if remedy_label:
        gate.touch()
        client.sandbox.write_file("requirements.txt", "")
        client.write_config(env={"GATE": str(gate)})
        wait_for_exit(client.start_command(*parse_remedy(message, remedy_label)))
        assert_output_complete_and_fleet_terminated(client)


@pytest.mark.long
def test_workers_terminate_during_long_finish_and_its_outputs_are_downloaded(client, gate):
    client.sandbox.write_job("""
        import atexit

        class Index(SumJob):
            def __init__(self, words: spits.Input, out: spits.Output):
                self.words, self.out = words, out
            def tasks(self):
                atexit.register(os._exit, 70)  # as a native library may crash at exit
                return range(10)
            def finish(self):
                wait_for_file(os.environ["GATE"])
                (self.words / "salt.txt").write_text("pepper")
                self.out.write_text("new")
                for name, mode in (("program", 0o777), ("secret", 0o600), ("plain", 0o644)):
                    Path(name).touch()
                    Path(name).chmod(mode)
                return spits.Report(f"See {self.words}", {"in": self.words}, [f"Note {self.words}"])
    """)
    client.sandbox.write_file("real.txt", "old")
    Path("link.txt").symlink_to("real.txt")
    client.deploy_stacks(env={"GATE": str(gate)})
    client.region.start_lambda()
    job = ("run", "job.py", "--", "words", "link.txt")
    command = client.start_command("run", "--config", "fleet.toml", "--", *job, umask=0o007)
    poll_until(
        lambda: (
            wait_for_latest_run().get_snapshot().phase == "saving"
            and not client.region.list_running("worker")
        )
    )
    [head] = client.region.list_running()
    # The run lease has postponed the shutdown that the boot script scheduled.
    poll_until(lambda: int(head.shutdown_time) > 10)
    gate.touch()
    wait_for_exit(command)
    assert (Path("words/salt.txt").read_text(), Path("real.txt").read_text()) == ("pepper", "new")
    assert not [*Path().rglob("*.before-*")]
    modes = [Path(name).stat().st_mode & 0o777 for name in ("program", "secret", "plain")]
    assert modes == [0o770, 0o600, 0o660]
    words = Path("words").absolute()
    assert command.out == f"See {words}\n" and f"Note {words}\n" in command.err
    assert wait_for_latest_run().get_snapshot().status.result == {"in": str(words)}


@pytest.mark.long
def test_failed_boot_script_uploads_log_and_powers_off(client, gate):
    client.deploy_stacks()
    (client.region.directory / "bin/uv").write_text("#!/bin/sh\necho the index is down; exit 1")
    command = wait_for_exit(client.start_job(*JOB_ARGUMENTS), 1)
    assert "before it had booted" in command.err and "the index is down" in command.err
    [head] = client.region.list_launched("head")
    assert poll_until(lambda: head.ended_by) == "shutdown"


@pytest.mark.long
def test_shutdown_timer_is_set_when_boot_hangs(client, gate):
    client.deploy_stacks()
    (client.region.directory / "bin/uv").write_text("#!/bin/sh\nexec tail -f /dev/null")
    client.start_job(*JOB_ARGUMENTS, options=["--detach"]).assert_exit_status()
    [head] = poll_until(client.region.list_running)
    poll_until((head.root / "var/lib/spits/constraints.txt").exists)
    assert head.shutdown_time == "+10"
    assert "shutdown -P now" in (head.root / "var/lib/cloud/scripts/per-boot/spits.sh").read_text()
    assert head.user_data.splitlines()[1].startswith("shutdown -P +10")
