"""Runs commands in a mount namespace, as on a host that lacks some of this one's files."""

import shlex
import shutil

import pytest

from tests.processes import wait_until


def build_mount_prefix(sandbox, *commands):
    """Return a command prefix that first runs `commands`. Skips the test if it cannot mount."""
    script = " && ".join([*commands, 'exec "$@"'])
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    probe = f"mount -t tmpfs none {shlex.quote(str(sandbox.root / 'bin'))}"
    if not shutil.which("unshare") or sandbox.start_process(*prefix, probe).wait():
        pytest.skip("mount namespaces are not available")
    return [*prefix, script, "sh"]


def start_isolated_worker(sandbox, *arguments, slots=1, run_directory="run"):
    """Start a Worker that sees an empty directory in place of the test's working directory."""
    join_path = sandbox.root / "home" / run_directory / "join.json"
    wait_until(join_path.exists)
    copy = shutil.copy(join_path, sandbox.root / "logs/join.json")
    mount = f"mount -t tmpfs none {shlex.quote(str(sandbox.root / 'home'))}"
    prefix = build_mount_prefix(sandbox, mount, "cd /")
    return sandbox.start_worker(*arguments, slots=slots, join=copy, prefix=prefix)
