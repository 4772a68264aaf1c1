"""spits.Executor behaves as the standard library documents.

The tests that use `create_executor` also run on ProcessPoolExecutor.
"""

import asyncio
import collections
import concurrent.futures as futures
import gc
import multiprocessing
import operator
import os
import signal
import threading
import time
import weakref
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import pytest

import spits
from tests.adapters import importable_functions as functions
from tests.processes import read_lines, read_status, wait_until


def create_standard_executor(workers, **options):
    return futures.ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), **options)


@pytest.fixture(params=[create_standard_executor, spits.Executor], ids=["standard", "spits"])
def create_executor(request, sandbox):
    executors = []

    def create_and_register(*args, **kwargs):
        executors.append(request.param(*args, **kwargs))
        return executors[-1]

    yield create_and_register
    Path("gate").touch()
    for executor in executors:
        executor.shutdown()


def test_submit_map_and_wait_return_results_or_time_out(create_executor):
    pool = create_executor(2)
    future = pool.submit(functions.echo_arguments, 1, fn=2, self=3)
    assert isinstance(future, futures.Future) and future.result() == ((1,), {"fn": 2, "self": 3})
    assert future.done() and not (future.cancel() or future.running() or future.exception())
    assert list(pool.map(pow, range(2000), [2] * 1000, chunksize=7)) == [n * n for n in range(1000)]
    with pytest.raises(ValueError, match="chunksize"):
        pool.map(abs, [], chunksize=0)

    blocked_future = pool.submit(functions.wait_for_file, "gate")
    quick_future = pool.submit(abs, -1)
    done, not_done = futures.wait(
        [blocked_future, quick_future], return_when=futures.FIRST_COMPLETED
    )
    assert (done, not_done) == ({quick_future}, {blocked_future})
    with pytest.raises(TimeoutError):
        blocked_future.result(0.01)
    with pytest.raises(TimeoutError):
        next(pool.map(functions.wait_for_file, ["gate"], timeout=0.01))
    Path("gate").touch()
    assert set(futures.as_completed([blocked_future, quick_future])) == {
        blocked_future,
        quick_future,
    }


def test_exceptions_keep_their_type_and_traceback_and_are_not_retried(create_executor):
    pool = create_executor(2)
    error = pool.submit(functions.raise_error, functions.CustomError("message", 3)).exception()
    assert type(error) is functions.CustomError and error.args == ("message", 3)
    assert "in raise_error" in str(error.__cause__) and read_lines("attempts") == ["once"]
    for error_type in (SystemExit, KeyboardInterrupt, StopIteration):
        assert type(pool.submit(functions.raise_error, error_type()).exception()) is error_type
    results = pool.map(operator.truediv, [1, 1, 1], [1, 0, 1])
    assert next(results) == 1
    with pytest.raises(ZeroDivisionError):
        next(results)
    failures = [pool.submit(operator.truediv, 1, 0) for _ in range(100)]
    assert all(type(future.exception()) is ZeroDivisionError for future in failures)
    for unpicklable in (pool.submit(abs, threading.Lock()), pool.submit(functions.create_lock)):
        assert type(unpicklable.exception()) is TypeError
    assert pool.submit(abs, -1).result() == 1


def test_only_pending_futures_are_cancelled_and_callbacks_run(create_executor):
    pool, callback_futures = create_executor(1), []
    assert sum(pool.map(abs, range(500))) == 124750
    running_future = pool.submit(functions.wait_for_file, "gate")
    pending_futures = [pool.submit(functions.append_line, "ran", number) for number in range(10)]
    wait_until(Path("gate.waiting").exists)
    assert running_future.running() and not running_future.cancel()
    cancelled_future = pending_futures[7]
    for future in (running_future, cancelled_future):
        future.add_done_callback(lambda _: 1 / 0)
        future.add_done_callback(callback_futures.append)
    assert cancelled_future.cancel() and cancelled_future.cancelled()
    assert callback_futures == [cancelled_future]
    with pytest.raises(futures.CancelledError):
        cancelled_future.result()
    Path("gate").touch()
    assert not futures.wait(pending_futures).not_done
    assert read_lines("ran") == list("012345689")
    assert callback_futures == [cancelled_future, running_future]


def test_shutdown_finishes_or_cancels_pending_calls_and_rejects_new_ones(create_executor):
    with create_executor(1) as pool:
        completed_futures = [pool.submit(abs, -number) for number in range(50)]
    assert [future.result(0) for future in completed_futures] == list(range(50))
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(abs, 1)
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.map(abs, [1])

    pool = create_executor(1)
    running_future, *pending_futures = [
        pool.submit(functions.wait_for_file, "gate") for _ in range(10)
    ]
    wait_until(Path("gate.waiting").exists)
    pool.shutdown(wait=False, cancel_futures=True)
    wait_until(lambda: all(future.cancelled() for future in pending_futures[3:]))
    Path("gate").touch()
    assert running_future.result() is None
    with pytest.raises(ValueError, match="greater than 0"):
        create_executor(0)


def test_initializer_sets_state_and_its_failure_breaks_the_pool(create_executor):
    pool = create_executor(1, initializer=functions.set_state, initargs=(5,))
    assert pool.submit(functions.get_state).result() == 5
    pool = create_executor(
        1, initializer=functions.raise_error, initargs=(ValueError("injected failure"),)
    )
    with pytest.raises(BrokenProcessPool):
        pool.submit(abs, 1).result()
    with pytest.raises(BrokenProcessPool):
        pool.submit(abs, 1)


def test_callable_is_released_after_its_call(create_executor):
    executor, values = create_executor(1), collections.UserList([1])
    reference = weakref.ref(values)
    assert executor.submit(values.count, 1).result() == 1
    del values
    wait_until(lambda: reference() is None)


def test_asyncio_run_in_executor_returns_results_and_exceptions(create_executor):
    async def gather_results(pool):
        loop = asyncio.get_running_loop()
        calls = [loop.run_in_executor(pool, abs, -1), loop.run_in_executor(pool, int, "x")]
        return await asyncio.gather(*calls, return_exceptions=True)

    result, error = asyncio.run(gather_results(create_executor(2)))
    assert result == 1 and type(error) is ValueError


@pytest.mark.long
def test_killed_process_is_replaced_and_crash_fails_only_its_call(sandbox):
    with spits.Executor(2) as pool:
        blocked_future = pool.submit(functions.wait_for_file, "gate")
        os.kill(int(wait_until(lambda: read_lines("gate.waiting"))[0]), signal.SIGKILL)
        message = str(pool.submit(os.abort).exception())
        assert "SIGABRT" in message and "'abort'" in message
        wait_until(lambda: len(read_lines("gate.waiting")) == 2)
        Path("gate").touch()
        assert blocked_future.result() is None


@pytest.mark.long
def test_slow_call_is_not_speculated_and_completes_after_executor_is_collected(sandbox):
    pool = spits.Executor(2)
    blocked_future = pool.submit(functions.wait_for_file, "gate")
    deadline = time.monotonic() + 2
    while time.monotonic() < deadline:
        pool.submit(abs, 1).result()
    del pool
    gc.collect()
    Path("gate").touch()
    assert blocked_future.result() is None and len(read_lines("gate.waiting")) == 1


SCRIPT_SOURCE = """
import dataclasses, os, random, sys
import spits

@dataclasses.dataclass
class Point:
    x: int
    def get_scaled_x(self):
        return self.x * SCALE

def set_state(value):
    global STATE
    STATE = value

def scale_value(x):
    return x * SCALE

SCALE, STATE, TABLE = 1, None, [1]
pool = spits.Executor(0, dir="run", initializer=set_state, initargs=("set",))
futures = []
for SCALE in (2, 3):
    futures += [pool.submit(scale_value, 5), pool.submit(lambda: TABLE[-1])]
    TABLE.append(SCALE)
assert [future.result() for future in futures] == [10, 1, 15, 2]
assert pool.submit(lambda: STATE).result() == "set"
point = pool.submit(lambda p: Point(p.get_scaled_x()), Point(2)).result()
SCALE = 10
assert point == Point(6) and point.get_scaled_x() == 60
RNG = random.Random(0)
assert len(set(pool.map(lambda _: RNG.random(), range(50)))) == 50
def create_counter(calls):
    return lambda: calls.append(1) or len(calls)
first, second = create_counter([]), create_counter([])
counters = (first, first, second, first)
assert [pool.submit(counter).result() for counter in counters] == [1, 2, 1, 3]
os.mkdir("later")
open("later/late.py", "w").write("def get_value(): return 7")
sys.path.append("later")
assert pool.submit(__import__("late").get_value).result() == 7
pool.submit(lambda: open("last", "w").close())
"""


def test_functions_and_classes_of_a_script_run_on_a_joined_worker(sandbox):
    script = sandbox.start_python("-c", SCRIPT_SOURCE)
    sandbox.start_worker().assert_exit_status()
    script.assert_exit_status()
    assert Path("last").exists() and read_status()["state"] == "done"


def test_sigint_interrupts_running_calls(sandbox):
    source = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with spits.Executor(1) as pool:
            pool.submit(lambda: (create_once("started"), wait_for_file("never"))).result()
    """
    sandbox.write_job(source)
    script = sandbox.start_python("job.py")
    wait_until(Path("started").exists)
    script.send_signal(signal.SIGINT)
    assert script.wait(30) and "KeyboardInterrupt" in script.err


@pytest.mark.parametrize("imports", ["spits, joblib", "joblib, spits"])
def test_joblib_backend_works_in_either_import_order(sandbox, imports):
    source = f"""
        import os, {imports}
        with joblib.parallel_config(backend="spits", n_jobs=2):
            delayed, Parallel = joblib.delayed, joblib.Parallel
            try:
                Parallel()(delayed(lambda x: 1 / x)(x) for x in range(-50, 50))
            except ZeroDivisionError:
                print("raised")
            shared = __import__("numpy").memmap("shared", "i4", "w+", shape=3)
            Parallel()(delayed(lambda array, x: array.put(x, x + 1))(shared, x) for x in range(3))
            assert list(shared) == [1, 2, 3]
            assert os.getpid() not in Parallel()(delayed(os.getpid)() for _ in range(9))
            results = Parallel(return_as="generator")(delayed(abs)(-x) for x in range(99))
            assert list(results) == list(range(99))
        with spits.Executor(1) as pool, joblib.parallel_config(backend="spits", executor=pool):
            slot_pid = pool.submit(os.getpid).result()
            assert Parallel()(delayed(os.getpid)() for _ in range(9)) == [slot_pid] * 9
    """
    sandbox.write_file("script.py", source)
    assert sandbox.start_python("script.py").assert_exit_status().out == "raised\n"
