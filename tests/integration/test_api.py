import itertools
import operator
import os
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import spits
from tests.processes import read_lines, wait_until

pytestmark = pytest.mark.usefixtures("sandbox")


class SquaresJob(spits.Job):
    def __init__(self, size=100):
        self.size = size

    def tasks(self):
        self.role = "manager"
        return range(self.size)

    def work(self, task):
        return task * task

    def begin(self):
        self.pairs = []

    def commit(self, task, result):
        self.pairs.append((task, result))

    def finish(self):
        return self.pairs, hasattr(self, "role")


def test_each_task_is_committed_once_and_roles_share_no_job_state():
    job = SquaresJob(50_000)
    pairs, has_manager_state = spits.run(job, workers=2)
    assert sorted(pairs) == [(task, task * task) for task in range(50_000)]
    assert not has_manager_state
    assert vars(job) == {"size": 50_000}
    assert os.listdir() == []


def test_job_without_tasks_finishes_without_workers():
    assert spits.run(SquaresJob(0), workers=0, dir="run") == ([], False)


def test_map_is_lazy_and_ordered():
    counter = itertools.count()
    results = spits.map(operator.neg, counter, workers=2)
    assert next(counter) == 0
    assert list(itertools.islice(results, 1000)) == [-n for n in range(1, 1001)]
    results.close()
    assert next(counter) < 2_000_000


def test_map_yields_results_while_its_source_blocks():
    result_received = threading.Semaphore(0)

    def generate_tasks():
        for number in range(5):
            yield number
            result_received.acquire()

    for number, result in enumerate(spits.map(str, generate_tasks(), workers=1)):
        assert result == str(number)
        result_received.release()
    assert number == 4


def test_map_accepts_closures_multiple_iterables_and_local_classes():
    @dataclass
    class Point:
        x: int
        y: int

    shift = 10
    points = spits.map(lambda x, y: Point(x + shift, y), range(3), "abcd", workers=1)
    assert list(points) == [Point(10, "a"), Point(11, "b"), Point(12, "c")]


def test_reused_task_and_result_objects_are_serialized_before_mutation():
    buffer = np.zeros(3)

    def generate_tasks():
        task = {}
        for task["n"] in range(3000):
            yield task

    def fill_buffer(task):
        buffer[:] = task["n"]
        return buffer

    assert [row[0] for row in spits.map(fill_buffer, generate_tasks(), workers=2)] == list(
        range(3000)
    )


def test_large_array_results_are_intact_aligned_and_writable():
    def build_array(seed):
        return np.asfortranarray(np.random.default_rng(seed).random((1024, 512)))

    for seed, array in enumerate(spits.map(build_array, range(12), workers=2)):
        assert np.array_equal(array, build_array(seed))
        assert array.flags.writeable
        assert array.flags.aligned


def test_map_raises_original_exception_at_index_of_failed_task():
    results = []
    with pytest.raises(ZeroDivisionError) as raised:
        results.extend(spits.map(lambda n: 1 // (n - 500) * 0 + n, range(1000), workers=2))
    assert results == list(range(500))
    assert isinstance(raised.value.__cause__, spits.TaskFailed)
    assert "1 // (n - 500)" in str(raised.value.__cause__)


def test_unpicklable_exception_is_reported_as_text():
    class UnpicklableError(Exception):
        def __init__(self, action, reason):
            super().__init__(f"{action} because {reason}")

        def __reduce__(self):
            return type(self), self.args  # one argument too few

    def raise_error(_):
        raise UnpicklableError("failed", "invalid")

    with pytest.raises(
        spits.TaskFailed, match=r"(?s)UnpicklableError: failed because invalid.*in raise_error"
    ):
        list(spits.map(raise_error, [1], workers=1))


def test_map_yields_earlier_results_before_raising_source_error():
    def generate_tasks():
        yield from range(3)
        raise KeyError("gone")

    results = []
    with pytest.raises(KeyError, match="gone"):
        results.extend(spits.map(abs, generate_tasks(), workers=1))
    assert results == [0, 1, 2]


def test_thread_limits_are_set_before_numpy_and_numba_load(monkeypatch):
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("MKL_NUM_THREADS", "3")

    def get_thread_limits(_):
        import numba

        env_limits = map(os.getenv, ["OMP_NUM_THREADS", "MKL_NUM_THREADS"])
        return numba.config.NUMBA_NUM_THREADS, *env_limits

    assert list(spits.map(get_thread_limits, [0], workers=1)) == [(1, "1", "3")]


@pytest.mark.long
def test_count_is_ignored_outside_tasks():
    class CountingJob(SquaresJob):
        def setup_worker(self):
            spits.count(1000)

        def commit(self, task, result):
            spits.count(1000)

    spits.count(1000)
    spits.run(CountingJob(7), workers=1, dir="run")
    assert '"units":7.0' in Path("run/status.json").read_text()


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda: spits.run(SquaresJob), "instance"),
        (lambda: spits.run(SquaresJob(), workers=-1), "workers must be"),
        (lambda: spits.run(SquaresJob(), workers=0), "dir="),
        (lambda: spits.run(SquaresJob(), resume=True), "dir="),
        (lambda: spits.run(SquaresJob(), task_timeout="10"), "90s, 5m, 2h"),
        (lambda: spits.run(SquaresJob(threading.Lock())), "cannot be pickled"),
        (lambda: spits.map(range(3), abs), "function first"),
    ],
)
def test_invalid_arguments_raise_usage_error(call, phrase):
    with pytest.raises(spits.UsageError, match=phrase):
        call()


def test_script_needs_no_main_guard_and_may_exit_with_unfinished_map(sandbox):
    sandbox.write_job(
        """
        import itertools
        from dataclasses import dataclass
        append_line("started", 1)

        @dataclass
        class Pair:
            a: int

        class Job(SumJob):
            def tasks(self): return map(Pair, range(4))
            def work(self, task): return Pair(task.a * 2)
            def finish(self): return sorted(self.seen, key=lambda pair: pair.a)

        print(spits.run(Job(), workers=2) == [Pair(0), Pair(2), Pair(4), Pair(6)])
        endless = spits.map(abs, itertools.count(), workers=1)
        print(next(endless))
        """
    )
    script = sandbox.start_python("job.py").assert_exit_status()
    assert (script.out, script.err) == ("True\n0\n", "")
    assert read_lines("started") == ["1"]


@pytest.mark.long
def test_file_left_open_by_job_is_flushed_when_run_returns():
    class OpenFileJob(SquaresJob):
        def begin(self):
            self.file = open("out.txt", "w")  # noqa: SIM115

        def commit(self, task, result):
            print(task, file=self.file)

        def finish(self):
            return None

    spits.run(OpenFileJob(10), workers=1)
    assert len(read_lines("out.txt")) == 10


def test_garbage_collecting_map_stops_its_processes(sandbox):
    results = spits.map(abs, itertools.count(), workers=1)
    next(results)
    assert sandbox.list_processes()
    del results
    wait_until(lambda: not sandbox.list_processes())
