"""Runs of job binaries, `spits exec --output`, an Executor and fleet jobs open and resume."""

import hashlib
import json
import pickle
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.processes import read_lines
from tests.released.restore import get_sample_id, list_samples, restore_sample

# No command loads these bundles, so the tests call the loader. It changes sys.path and
# sys.meta_path, and therefore runs in a subprocess.
LOAD_BUNDLE = """\
import sys
from pathlib import Path

import msgspec

from spits.job import run_deferred_init
from spits.bundling.bundle import Bundle, load_job

bundle = msgspec.msgpack.decode(Path(sys.argv[1]).read_bytes(), type=Bundle)
job, _ = load_job(bundle, {"s3:/bucket/lines.txt": str(Path("lines.txt").absolute())})
job = run_deferred_init(job)
"""


def parametrize_samples(name_pattern):
    samples = list_samples(f"adapters/{name_pattern}")
    return pytest.mark.parametrize("sample", samples, ids=get_sample_id)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@parametrize_samples("binary*")
def test_job_binary_resumes(sandbox, sample):
    restore_sample(sample)
    has_stages = sample.name == "binary-stages"
    flags = ["-DSTAGES"] if has_stages else []
    subprocess.run(["cc", "-shared", "-fPIC", *flags, "job.c", "-o", "job.so"], check=True)
    digest = hashlib.sha256(Path("job.so").read_bytes()).hexdigest()
    is_same_binary = digest.encode() in Path("run/job.msgpack").read_bytes()
    options = [] if is_same_binary else ["--accept-changed-code"]
    for name in ("fixed", "mended"):  # job.c fails task 3 without one; 0.1.0 has the second name
        Path(name).touch()

    output = sandbox.start_spits("resume", "run", *options).assert_exit_status().out

    assert output == ("stage 0: 5\nstage 1: 5\nstage 2: 60\n" if has_stages else "30\n")
    assert len(read_lines("ran")) == 1  # job.c appends a line for each task that it computes


@parametrize_samples("exec-output")
def test_exec_with_output_directory_resumes(sandbox, sample):
    restore_sample(sample)
    output = sandbox.start_spits("resume", "run").assert_exit_status().out
    assert output == "converted a.txt\nconverted b.txt\nconverted c.txt\n"
    output_files = {path.name: path.read_text() for path in Path("output").iterdir()}
    assert output_files == {"a.txt": "ALPHA\n", "b.txt": "BETA\n", "c.txt": "GAMMA\n"}
    assert read_lines("computed.log") == ["b.txt"]


@parametrize_samples("executor")
def test_executor_status_is_read(sandbox, sample):
    restore_sample(sample)
    summary = sandbox.start_spits("status", "run", "--json").assert_exit_status().summary
    assert (summary["state"], summary["committed"]) == ("done", 3)


@parametrize_samples("executor")
def test_executor_job_loads_with_its_initializer(sandbox, sample):
    restore_sample(sample)
    source = LOAD_BUNDLE + "job.setup_worker()"
    assert (
        sandbox.start_python("-c", source, "run/job.msgpack").assert_exit_status().out
        == "initialized\n"
    )


@parametrize_samples("fleet-map")
def test_fleet_map_job_resumes(sandbox, sample):
    restore_sample(sample)
    # The function is os.path.getsize. Files "a" and "c" are absent, so recomputing them would fail.
    Path("b").write_text("22")
    sandbox.start_spits("resume", "run").assert_exit_status()
    results = []
    with Path("results.pickle").open("rb") as file:
        while file.peek(1):
            results += pickle.load(file)
    assert results == [(0, 1), (1, 2), (2, 3)]


@parametrize_samples("url-input")
def test_deferred_constructor_runs_with_fetched_input(sandbox, sample):
    Path("lines.txt").write_text("a\nb\n")
    source = LOAD_BUNDLE + "import json\nprint(json.dumps(job.tasks()))"
    output = sandbox.start_python("-c", source, sample / "job.msgpack").assert_exit_status().out
    assert json.loads(output) == ["a!", "b!"]
