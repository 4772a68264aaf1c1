"""Writes samples of job binaries, `spits exec --output`, an Executor and fleet jobs."""

import subprocess
from pathlib import Path

from tests.released.writers.recorder import Recorder

BINARY_SOURCE = Path(__file__).parent.parent.parent / "adapters/stages.c"
UPPERCASE_COMMAND = """\
if [ "$1" = b.txt ] && [ -e fail ]; then exit 1; fi
echo "$1" >>computed.log
tr a-z A-Z <"$2" >"$3"
echo "converted $1"
"""


def write_adapter_samples(sample_directory):
    for name, flags in [("binary", []), ("binary-stages", ["-DSTAGES"])]:
        files = {"job.c": BINARY_SOURCE.read_text()}
        recorder = Recorder(sample_directory, f"adapters/{name}", files)
        compile_command = ["cc", "-shared", "-fPIC", *flags, "job.c", "-o", "job.so"]
        subprocess.run(compile_command, cwd=recorder.directory, check=True)
        recorder.run_spits("run ./job.so", "5", "status", exit_status=1)
        recorder.save_sample(excluded_files=["ran", "finalized"])

    files = {"a.txt": "alpha\n", "b.txt": "beta\n", "c.txt": "gamma\n"}
    files |= {"items.txt": "a.txt\nb.txt\nc.txt\n", "fail": ""}
    recorder = Recorder(sample_directory, "adapters/exec-output", files)
    command = ["sh", "-c", UPPERCASE_COMMAND, "sh", "{}", "{in}", "{out}"]
    recorder.run_spits("exec --each items.txt --output output", *command, exit_status=1)
    recorder.save_sample()

    for name, script_name, exit_status in [
        ("executor", "executor", 0),
        ("fleet-map", "fleet_map", 1),
        ("url-input", "url_input", 0),
    ]:
        recorder = Recorder(sample_directory, f"adapters/{name}")
        recorder.run_script(script_name, exit_status=exit_status)
        recorder.save_sample(excluded_files=["script.py", "results.pickle"])
