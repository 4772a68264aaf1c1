import os
from pathlib import Path

from tests.processes import wait_until

LOCK_ENTRIES_SCRIPT = """
import os, resource, sys, time
from spits.bundling.cache import lock_cache_entry

resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
for name in sys.argv[1:]:
    with lock_cache_entry(name):
        pass
print("locked", flush=True)
while os.path.exists(f"hold-{name}"):
    time.sleep(0.01)
"""


def test_old_entries_are_evicted_unless_locked_by_live_process(sandbox):
    locked_names = [f"held-{number}" for number in range(100)]
    Path(f"hold-{locked_names[-1]}").touch()
    lock_holder = sandbox.start_python("-c", LOCK_ENTRIES_SCRIPT, *locked_names)
    wait_until(lambda: "locked" in lock_holder.out)
    sandbox.start_python("-c", LOCK_ENTRIES_SCRIPT, "old", "reused", "recent").assert_exit_status()
    [entries_directory] = (sandbox.root / "cache").rglob("entries")
    for name in (*locked_names, "old", "reused"):
        os.utime(entries_directory / name, (0, 0))

    sandbox.start_python("-c", LOCK_ENTRIES_SCRIPT, "reused").assert_exit_status()
    assert set(os.listdir(entries_directory)) == {*locked_names, "reused", "recent"}
    Path(f"hold-{locked_names[-1]}").unlink()
    lock_holder.assert_exit_status()
    sandbox.start_python("-c", LOCK_ENTRIES_SCRIPT, "new").assert_exit_status()
    assert set(os.listdir(entries_directory)) == {"reused", "recent", "new"}
