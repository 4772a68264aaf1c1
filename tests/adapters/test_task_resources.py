import os

import pytest

from spits import UsageError
from spits.task_resources import ResourceRequirements
from spits.worker import host_resources
from tests.processes import wait_until

JOB_SOURCE = """
class VisibleGpusJob(SumJob):
    task_gpus, task_cores, cpu_fallback = 1, {cores}, {fallback}
    size = 3
    def work(self, task):
        append_line("started", os.getpid())
        while len(set(open("started"))) < {slots}:
            time.sleep(0.005)
        resources = spits.resources()
        assert ",".join(resources.gpus) == os.environ["CUDA_VISIBLE_DEVICES"]
        assert str(resources.cores) == os.environ["OMP_NUM_THREADS"] == "{cores}"
        return "".join(resources.gpus)
    def finish(self):
        return sorted(set(self.seen))
"""


@pytest.mark.parametrize(
    ("requirements", "requested_slot_count", "expected_gpus"),
    [
        (ResourceRequirements(), None, [()] * 16),
        (ResourceRequirements(cores=5), None, [()] * 3),
        (ResourceRequirements(cores=5), 7, [()] * 7),
        (ResourceRequirements(memory=24 * 10**9), 7, [()] * 2),
        (ResourceRequirements(gpus=1), None, [("0",), ("2",), ("5",)]),
        (ResourceRequirements(gpus=2), 4, [("0", "2")]),
        (ResourceRequirements(cores=6, gpus=2, cpu_fallback=True), None, [("0", "2"), ()]),
        (ResourceRequirements(cores=17), None, None),
        (ResourceRequirements(gpus=4), 1, None),
    ],
)
def test_slot_allocation_respects_cores_memory_and_gpus(
    monkeypatch, requirements, requested_slot_count, expected_gpus
):
    monkeypatch.setattr(host_resources, "get_usable_cpu_count", lambda: 16)
    monkeypatch.setattr(host_resources, "get_usable_memory_bytes", lambda: 64 * 10**9)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0, 2,5,-1,7")
    if expected_gpus is None:
        with pytest.raises(UsageError, match=r"Each task needs .* this machine has 16 cores"):
            host_resources.allocate_slots(requirements, requested_slot_count)
    else:
        slots = host_resources.allocate_slots(requirements, requested_slot_count)
        assert [slot.gpus for slot in slots] == expected_gpus


def test_usable_memory_respects_the_limit_of_a_parent_cgroup(tmp_path):
    (tmp_path / "cgroup").write_text("0::/pod/container\n")
    (tmp_path / "pod/container").mkdir(parents=True)
    (tmp_path / "pod/container/memory.max").write_text("max\n")
    (tmp_path / "pod/memory.max").write_text("1000000\n")
    assert host_resources.get_usable_memory_bytes(tmp_path, tmp_path) == 10**6


def test_each_slot_gets_an_exclusive_gpu_or_falls_back_to_cpu(sandbox):
    sandbox.write_job(JOB_SOURCE.format(cores=2, fallback=True, slots=3))
    sandbox.write_file("bin/nvidia-smi", "#!/bin/sh\necho GPU-a; echo GPU-b")
    os.chmod("bin/nvidia-smi", 0o755)
    excluded_names = ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")
    env = {name: value for name, value in os.environ.items() if name not in excluded_names}
    env["PATH"] = f"{os.path.abspath('bin')}:{env['PATH']}"
    summary = sandbox.start_run(workers=3, env=env).assert_exit_status().summary
    assert summary["result"] == ["", "GPU-a", "GPU-b"]


@pytest.mark.long
def test_gpu_tasks_run_only_on_a_joined_worker_with_gpus(sandbox):
    sandbox.write_job(JOB_SOURCE.format(cores=1, fallback=False, slots=2))
    no_gpus, two_gpus = (
        {"env": os.environ | {"CUDA_VISIBLE_DEVICES": devices}} for devices in ("", "4,6")
    )
    sandbox.start_run(**no_gpus).assert_usage_error("needs 1 core and 1 GPU")
    command = sandbox.start_run("--listen", "127.0.0.1", **no_gpus)
    wait_until(lambda: "Only Workers that join" in command.err)
    sandbox.start_worker(**no_gpus).assert_usage_error("0 GPUs")
    assert "with 2 slots" in sandbox.start_worker(slots=3, **two_gpus).assert_exit_status().err
    assert command.assert_exit_status().summary["result"] == ["4", "6"]
