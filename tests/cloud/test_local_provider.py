from pathlib import Path

import pytest

from spits_infra.demo.local_provider import LocalInstanceType, LocalProvider
from spits_optimizer.config import FleetConfig
from spits_optimizer.providers.aws.config import build_billing_terms
from spits_optimizer.providers.in_memory import InMemoryStateStore
from spits_optimizer.reconcile.reconciler import Reconciler
from tests.processes import read_status, wait_until

JOB = """
class Spin(SumJob):
    size = 50_000
    def work(self, task):
        deadline = time.thread_time() + 0.01 * (not os.path.exists("gate"))
        while time.thread_time() < deadline:
            pass
        return task
"""


@pytest.mark.long
def test_workers_are_swapped_by_measured_rate_without_losing_results(sandbox):
    sandbox.write_job(JOB)
    command = sandbox.start_run(workers=0)
    wait_until(Path("run/join.json").exists)
    types = [LocalInstanceType("slow.large", 0.1, 0.02), LocalInstanceType("fast.large", 0.11, 0.5)]
    fleet = FleetConfig(
        instances=2, types=("*",), policy="single", max_cost=100, boot_timeout=10**4
    )
    with LocalProvider(
        Path("run").absolute(), types, time_scale=20, billing=build_billing_terms(fleet)
    ) as provider:
        store = InMemoryStateStore()
        reconciler = Reconciler(fleet, provider, provider, store, provider.clock)

        def reconcile_and_list_workers():
            reconciler.reconcile_once()
            provider.apply_directives(store.read_directives())
            workers = read_status()["workers"]
            provider.throttle_workers(
                [worker["name"] for worker in workers if worker["state"] == "working"]
            )
            records = store.read_state().instances.values()
            return [
                record
                for record in records
                if not record.is_head and record.stage in ("working", "draining")
            ]

        wait_until(
            lambda: [record.type for record in reconcile_and_list_workers()] == ["fast.large"] * 2,
            120,
        )
        interrupted_id = reconcile_and_list_workers()[0].id
        provider.end_instance(interrupted_id, "interrupted")
        wait_until(
            lambda: (
                len({record.id for record in reconcile_and_list_workers()} - {interrupted_id}) == 2
            ),
            120,
        )
        Path("gate").touch()
        wait_until(
            lambda: not reconcile_and_list_workers() and not provider.list_running_instances(), 120
        )
    assert command.assert_exit_status().summary["result"] == sum(range(50_000))
    assert store.read_state().phase == "done"
