"""Adds what moto lacks: instances that boot, a metadata service, and a Lambda that is invoked."""

import base64
import contextlib
import functools
import io
import os
import shlex
import shutil
import subprocess
import sys
import threading
import time
import zipfile
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

from spits_infra.aws.account import AwsAccount
from spits_infra.client.runs import CloudRun
from tests.optimizer.aws_mock import REGION
from tests.processes import read_lines

POLL_SECONDS = 0.5
_TIMEOUT_SECONDS = 240

# An instance's PATH contains only these and the stubs, so it cannot run the real `shutdown`.
_REAL_PROGRAMS = ("bash", "cat", "chmod", "curl", "mkdir", "sort", "tail", "timeout")
_STUBBED_PROGRAMS = ("aws", "dnf", "mount", "uv")
# A shell script, because it is called too often to start Python each time.
_SHUTDOWN_STUB = '#!/bin/sh\necho "$2" >>"$SPITS_ROOT/timer"\n'

_UNSHARE_COMMAND = ("unshare", "--map-root-user", "--mount")
# The working directory stays in the original sandbox when an empty file system covers that.
_ISOLATION_SCRIPT = """
sandbox=$1 disk=$2
shift 2
cd "$sandbox"
mount -t tmpfs tmpfs "$sandbox"
mkdir -p "$sandbox/instance"
mount --no-canonicalize --bind "$disk" "$sandbox/instance"
for directory in region/bin region/efs region/shared; do
  mkdir -p "$sandbox/$directory"
  mount --no-canonicalize --bind "$directory" "$sandbox/$directory"
done
mount -o remount,bind,ro "$sandbox"
cd "$sandbox/instance"
PATH=$sandbox/region/bin
exec "$@"
"""

_LAMBDA_SCRIPT = """
import signal, sys, time
stop_requests = []
# An iteration that was killed would keep the state lock.
signal.signal(signal.SIGTERM, lambda *_: stop_requests.append(True))
from spits_lambda.handler import handler
from spits_optimizer.reconcile import budget
is_final_iteration = len(sys.argv) > 1
if is_final_iteration:
    budget.RUN_LEASE_SECONDS = float(sys.argv[1])
while not stop_requests:
    handler({"source": "aws.events", "detail-type": "Scheduled Event"})
    if is_final_iteration:
        break
    time.sleep(1)
"""


@functools.cache
def _has_mount_namespaces():
    command = [*_UNSHARE_COMMAND, "mount", "-t", "tmpfs", "tmpfs", Path(__file__).parent]
    return bool(shutil.which("unshare")) and not subprocess.run(command).returncode


def poll_until(condition):
    """Return the first true value of `condition`.

    It polls slowly, because the mock serves one request at a time, and each takes much CPU.
    """
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was false for {_TIMEOUT_SECONDS} s"
        time.sleep(POLL_SECONDS / 2)
    return value


def wait_for_exit(command, exit_status=0):
    """Assert the exit status of `command`, with a timeout in which instances can boot and end."""
    command.wait(_TIMEOUT_SECONDS)
    return command.assert_exit_status(exit_status)


def wait_for_latest_run():
    return poll_until(lambda: CloudRun.list_recent(AwsAccount(REGION), 1))[0]


def parse_remedy(text, label):
    """Return the arguments after `spits cloud` of the command that follows `label`."""
    [line] = [line for line in text.splitlines() if label in line]
    return shlex.split(line.partition(f"{label}: spits cloud ")[2])


@dataclass
class FakeInstance:
    id: str
    type: str
    role: str
    root: Path
    user_data: str
    has_interruption_notice: bool = False
    ended_by: str | None = None
    """`shutdown` on the instance, an `interruption`, or a call of `terminate`."""
    process: subprocess.Popen | None = None
    log: str = ""
    packages: tuple[str, ...] = ()
    """Like `log`, recorded when the instance ends."""

    @property
    def shutdown_time(self):
        """The time argument of the latest `shutdown` call, such as `+10`. `now` is final."""
        times = read_lines(self.root / "timer") or [None]
        return "now" if "now" in times else times[-1]

    def kill_processes(self):
        if self.process and self.process.poll() is None:
            with contextlib.suppress(psutil.Error):
                parent = psutil.Process(self.process.pid)
                for process in [parent, *parent.children(recursive=True)]:
                    with contextlib.suppress(psutil.Error):
                        process.kill()
            self.process.wait()


class FakeRegion:
    def __init__(self, aws, sandbox):
        self.aws, self.sandbox, self.instances = aws, sandbox, {}
        self.directory = sandbox.root / "region"
        self.boots_instances = True
        self.shared_directory = self.directory / "shared"
        """Besides the EFS, the only directory that both the test and the instances can write."""
        self._bin_directory = self.directory / "bin"
        self._throttled_ids = set()
        self._lambda_process = None
        for directory in (self._bin_directory, self.directory / "efs", self.shared_directory):
            directory.mkdir(parents=True)
        self._install_programs()
        application = Request.application(self._handle_metadata_request)
        self._metadata_server = make_server("127.0.0.1", 0, application, threaded=True)
        self._closed, self._lock = threading.Event(), threading.RLock()
        self._sync_thread = threading.Thread(target=self._sync_instances, daemon=True)
        threading.Thread(
            target=self._metadata_server.serve_forever, args=(0.05,), daemon=True
        ).start()
        self._sync_thread.start()

    def close(self):
        self._closed.set()
        self._sync_thread.join()
        self._metadata_server.shutdown()
        self.stop_lambda()
        for instance in self.list_running():
            self.end_instance(instance, "terminate")

    def skip_unless_bootable(self):
        if self.boots_instances and not _has_mount_namespaces():
            pytest.skip("Instances need mount namespaces: `unshare --map-root-user --mount` fails.")

    def start_lambda(self):
        self.skip_unless_bootable()
        self._lambda_process = self._start_lambda_process()

    def stop_lambda(self):
        if self._lambda_process:
            was_alive = self._lambda_process.poll() is None
            self._lambda_process.terminate()
            self._lambda_process.wait()
            assert was_alive, self._lambda_process.err
            self._lambda_process = None

    def run_final_iteration(self, lease_seconds):
        """Stop the Lambda after a short run lease, so that a test need not wait ten minutes."""
        self.stop_lambda()
        wait_for_exit(self._start_lambda_process(lease_seconds))

    def list_launched(self, role=None):
        instances = list(self.instances.values())  # a copy, as another thread adds to it
        return [instance for instance in instances if role in (None, instance.role)]

    def list_running(self, role=None):
        return [instance for instance in self.list_launched(role) if not instance.ended_by]

    def end_instance(self, instance, cause):
        """Kill the instance's processes without warning, and delete its disk."""
        with self._lock:
            if instance.ended_by:
                return
            instance.kill_processes()
            with contextlib.suppress(OSError):
                instance.log = (instance.root / "var/lib/spits/log").read_text()
            package_paths = instance.root.glob("var/lib/spits/venv/lib/*/site-packages/*")
            instance.packages = tuple(path.name for path in package_paths)
            shutil.rmtree(instance.root, ignore_errors=True)
            if cause != "terminate":
                self.aws.end_instance(instance.id, interrupted=cause == "interruption")
            instance.ended_by = cause

    def _install_programs(self):
        for name in _REAL_PROGRAMS:
            (self._bin_directory / name).symlink_to(shutil.which(name))
        stub_path = Path(__file__).with_name("program_stubs.py")
        command = shlex.join([sys.executable, "-P", str(stub_path)])
        scripts = {name: f'#!/bin/sh\nexec {command} {name} "$@"\n' for name in _STUBBED_PROGRAMS}
        for name, script in (scripts | {"shutdown": _SHUTDOWN_STUB}).items():
            (self._bin_directory / name).write_text(script)
            (self._bin_directory / name).chmod(0o755)

    def _start_lambda_process(self, *arguments):
        """Run the deployed zip, with the deployed function's environment."""
        name, code_directory = "spits-optimizer", self.directory / "lambda"
        [stack] = self.aws.create_client("cloudformation").describe_stacks(StackName=name)["Stacks"]
        parameters = {item["ParameterKey"]: item["ParameterValue"] for item in stack["Parameters"]}
        response = self.aws.create_client("s3").get_object(
            Bucket=parameters["Bucket"], Key=parameters["CodeKey"]
        )
        zipfile.ZipFile(io.BytesIO(response["Body"].read())).extractall(code_directory)
        function = self.aws.create_client("lambda").get_function_configuration(FunctionName=name)
        env = self._build_environment("optimizer")
        env |= {"AWS_REGION": REGION, "PYTHONPATH": str(code_directory)}
        env |= function["Environment"]["Variables"]
        return self.sandbox.start_python("-c", _LAMBDA_SCRIPT, *arguments, env=env)

    def _sync_instances(self):
        """Boot the instances that moto has launched, and end those that are no longer running."""
        while not self._closed.wait(0.1):
            moto_instances = self.aws.get_instances()
            for instance in self.list_running():
                with self._lock:  # a test may be ending it, and removing its files
                    if instance.shutdown_time == "now":
                        self.end_instance(instance, "shutdown")
                    elif moto_instances[instance.id].state != "running":
                        self.end_instance(instance, "terminate")
            for instance_id, moto_instance in moto_instances.items():
                if instance_id not in self.instances and moto_instance.state == "running":
                    self._boot_instance(moto_instance)

    def _boot_instance(self, moto_instance):
        instance_id = moto_instance.id
        role = {tag["key"]: tag["value"] for tag in moto_instance.get_tags()}.get("spits:role")
        response = self.aws.ec2.describe_instance_attribute(
            InstanceId=instance_id, Attribute="userData"
        )
        user_data = base64.b64decode(response["UserData"].get("Value", "")).decode()
        root = self.directory / instance_id
        instance = FakeInstance(instance_id, moto_instance.instance_type, role, root, user_data)
        if self.boots_instances:
            root.mkdir()
            (root / "user-data").write_text(user_data)
            metadata_url = f"http://127.0.0.1:{self._metadata_server.port}/{instance_id}"
            env = self._build_environment(role) | {
                "PATH": os.environ["PATH"],  # only until the isolation script replaces it
                "SPITS_ROOT": str(self.sandbox.root / "instance"),
                "SPITS_POLL_SECONDS": str(POLL_SECONDS),
                "AWS_EC2_METADATA_SERVICE_ENDPOINT": metadata_url,
                "TEST_EFS": str(self.directory / "efs"),
            }
            # It sees neither the client's files nor another instance's, and all have one root path.
            disk = root.relative_to(self.sandbox.root)
            command = [*_UNSHARE_COMMAND, "sh", "-ec", _ISOLATION_SCRIPT, "sh"]
            command += [self.sandbox.root, disk, self._bin_directory / "bash", "user-data"]
            instance.process = subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, cwd=root
            )
        self.instances[instance_id] = instance

    def _build_environment(self, role):
        prefixes = ("AWS_", "SPITS_TEST_SANDBOX", "no_proxy")
        inherited = {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
        return inherited | {"AWS_ACCESS_KEY_ID": role}

    def _handle_metadata_request(self, request):
        instance_id, _, path = request.path[1:].partition("/latest/")
        if path == "api/token":
            has_ttl = "X-aws-ec2-metadata-token-ttl-seconds" in request.headers
            return Response("a-token", 200 if request.method == "PUT" and has_ttl else 400)
        if request.headers.get("X-aws-ec2-metadata-token") != "a-token":
            return Response(status=401)
        if path == "meta-data/local-ipv4" and instance_id not in self._throttled_ids:
            self._throttled_ids.add(instance_id)
            return Response(status=429)
        items = {"meta-data/instance-id": instance_id, "meta-data/local-ipv4": "127.0.0.1"}
        if instance_id in self.instances and self.instances[instance_id].has_interruption_notice:
            items["meta-data/spot/instance-action"] = '{"action": "terminate"}'
        return Response(items.get(path, ""), 200 if path in items else 404)
