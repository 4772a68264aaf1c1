"""An Executor's slots: shared objects, replacement, tracebacks and unloadable pickles."""

import fcntl
import multiprocessing
import os
import shutil
from pathlib import Path

import psutil
import pytest

import spits
from tests.isolation import start_isolated_worker
from tests.processes import read_lines, wait_until


def run_script(sandbox, source, *arguments):
    sandbox.write_file("script.py", source)
    return sandbox.start_python("script.py", *arguments).assert_exit_status().out


@pytest.mark.parametrize(
    "start_method", ["forkserver", pytest.param("spawn", marks=pytest.mark.long)]
)
def test_shared_objects_in_initargs_survive_slot_replacement(sandbox, start_method):
    source = """
        import multiprocessing, os, sys
        import spits

        def store_objects(*objects):
            global lock, total, squares, queue, event, mapping
            lock, total, squares, queue, event, mapping = objects

        def update_objects(index, proxy):
            with lock:
                total.value += index
            squares[index] = index * index
            queue.put(index)
            event.set()
            mapping[index] = -index
            proxy.append(index)
            return os.getpid()

        if __name__ == "__main__":
            context = multiprocessing.get_context(sys.argv[1])
            with context.Manager() as manager:
                objects = (
                    context.Lock(), context.Value("i", 0), context.Array("i", 3),
                    context.Queue(), context.Event(), manager.dict(),
                )
                store_objects(*objects)
                proxy = manager.list()
                options = {"initializer": store_objects, "initargs": objects}
                with spits.Executor(1, max_tasks_per_child=2, **options) as executor:
                    process_ids = set(executor.map(update_objects, range(3), [proxy] * 3))
                    received = sorted(queue.get(timeout=60) for _ in range(3))
                print(len(process_ids), total.value, squares[:], received, event.is_set())
                print(dict(mapping), list(proxy))
    """
    assert run_script(sandbox, source, start_method).splitlines() == [
        "2 3 [0, 1, 4] [0, 1, 2] True",
        "{0: 0, 1: -1, 2: -2} [0, 1, 2]",
    ]


def test_lock_of_the_fork_start_method_is_rejected_with_a_remedy(sandbox):
    lock = multiprocessing.get_context("fork").Lock()
    with pytest.raises(spits.UsageError, match=r'get_context\("spawn"\)'):
        spits.Executor(1, initializer=id, initargs=(lock,))


@pytest.mark.long
def test_joined_worker_rejects_shared_objects(sandbox):
    source = """
        import multiprocessing
        import spits

        value = multiprocessing.Value("i", 0)
        with spits.Executor(0, dir="run", initializer=id, initargs=(value,)) as executor:
            print(executor.submit(abs, -1).exception())
    """
    sandbox.write_file("script.py", source)
    script = sandbox.start_python("script.py")
    worker = sandbox.start_worker()
    assert worker.wait(100) != 0
    assert "holds a multiprocessing lock, value or queue" in worker.err
    script.kill()


def test_max_tasks_per_child_counts_failed_calls_and_uses_no_retries(sandbox):
    def fail_with_process_id():
        raise ValueError(os.getpid())

    with spits.Executor(1, max_tasks_per_child=2, retries=0) as executor:
        futures = [executor.submit(f) for f in (os.getpid, fail_with_process_id, *[os.getpid] * 3)]
    process_ids = [f.exception().args[0] if f.exception() else f.result() for f in futures]
    assert [process_ids.index(process_id) for process_id in process_ids] == [0, 0, 2, 2, 4]


@pytest.mark.parametrize(("value", "error_type"), [(0, ValueError), ("2", TypeError)])
def test_invalid_max_tasks_per_child_is_rejected(value, error_type):
    with pytest.raises(error_type, match="max_tasks_per_child"):
        spits.Executor(1, max_tasks_per_child=value)


@pytest.mark.parametrize("api", ["executor", pytest.param("map", marks=pytest.mark.long)])
def test_traceback_has_file_and_source_line_on_worker_without_the_script(sandbox, api):
    sandbox.write_file(
        "source/library.py", "def divide(value):\n    return 1 / value  # library line\n"
    )
    source = """\
        import sys
        import library, spits

        def invert(value):
            return library.divide(value)  # script line

        try:
            if sys.argv[1] == "map":
                list(spits.map(invert, [0], workers=0, dir="run", retries=0))
            with spits.Executor(0, dir="run") as executor:
                executor.submit(invert, 0).result()
        except ZeroDivisionError as error:
            print(error.__cause__)
    """
    sandbox.write_file("source/script.py", source)
    script = sandbox.start_python("source/script.py", api)
    worker = start_isolated_worker(sandbox)
    traceback = script.assert_exit_status().out
    worker.terminate()  # after a failed map, it waits for a resume
    assert f'File "{Path("source/script.py").absolute()}", line 5, in invert' in traceback
    assert 'library.py", line 2, in divide' in traceback
    assert "# script line" in traceback and "# library line" in traceback


BAD_PICKLES = """
    import ctypes, os, resource, sys
    import spits

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    class CallsOnLoad:
        def __init__(self, *call): self.call = call
        def __reduce__(self): return self.call[0], self.call[1:]

    class ExitsOnDump:
        def __reduce__(self): sys.exit(3)

    class RaisesOnDump:
        def __reduce__(self): raise OSError("no pickle")

    def raise_with(value): raise ValueError(value)

    CASES = {
        "argument raises in dumps": (id, RaisesOnDump()),
        "argument exits in dumps": (id, ExitsOnDump()),
        "argument raises in loads": (id, CallsOnLoad(int, "x")),
        "argument exits in loads": (id, CallsOnLoad(sys.exit, 3)),
        "argument crashes in loads": (id, CallsOnLoad(ctypes.string_at, 0)),
        "result raises in dumps": (lambda _: RaisesOnDump(), 0),
        "result exits in dumps": (lambda _: ExitsOnDump(), 0),
        "result raises in loads": (lambda _: CallsOnLoad(int, "x"), 0),
        "result exits in loads": (lambda _: CallsOnLoad(sys.exit, 3), 0),
        "exception exits in loads": (lambda _: raise_with(CallsOnLoad(sys.exit, 3)), 0),
    }
"""


def test_bad_pickle_fails_only_its_call(sandbox):
    source = """
    with spits.Executor(1, retries=0) as executor:
        for function, argument in CASES.values():
            print(type(executor.submit(function, argument).exception(100)).__name__)
        print(executor.submit(abs, -1).result())
    """
    assert run_script(sandbox, BAD_PICKLES + source).split() == [
        *("OSError", "SystemExit", "ValueError", "SystemExit", "TaskFailed"),
        *("OSError", "SystemExit", "ValueError", "SystemExit", "TaskFailed"),
        "1",
    ]


@pytest.mark.long
def test_bad_pickle_ends_map_with_an_exception(sandbox):
    source = """
    for name, (function, argument) in CASES.items():
        try:
            list(spits.map(function, [argument], workers=1, retries=0))
        except (Exception, SystemExit):
            print(name)
    """
    assert len(run_script(sandbox, BAD_PICKLES + source).splitlines()) == 10


def test_forked_child_keeps_neither_slots_nor_lock_after_the_caller_is_killed(sandbox):
    source = """
        import os, time
        from pathlib import Path
        import spits

        executor = spits.Executor(1, dir="run")
        slot_id = executor.submit(os.getpid).result()
        if (child_id := os.fork()) == 0:
            time.sleep(300)
            os._exit(0)
        Path("process_ids").write_text(f"{slot_id}\\n{child_id}\\n")
        executor.submit(time.sleep, 300).result()
    """
    sandbox.write_file("script.py", source)
    script = sandbox.start_python("script.py")
    slot_id, child_id = map(int, wait_until(lambda: read_lines("process_ids")))
    assert is_locked("run")
    script.kill()
    script.wait()
    wait_until(lambda: [process.pid for process in sandbox.list_processes()] == [child_id])
    assert slot_id != child_id and not is_locked("run")
    psutil.Process(child_id).kill()
    shutil.rmtree(sandbox.temp_directory)  # what a killed launcher could not remove
    sandbox.temp_directory.mkdir()


def is_locked(run_directory):
    with Path(run_directory, "lock").open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def test_remedies_for_a_reused_directory_work(sandbox):
    def compute_in(directory):
        with spits.Executor(1, dir=directory) as executor:
            return executor.submit(abs, -1).result()

    assert compute_in("run") == 1
    with pytest.raises(spits.UsageError, match="Give another dir, or delete that directory"):
        compute_in("run")
    assert compute_in("other") == 1
    shutil.rmtree("run")
    assert compute_in("run") == 1


def test_joblib_calls_its_initializer_and_does_not_reuse_those_slots(sandbox):
    source = """
        import joblib, spits

        STATE = "unset"

        def initialize(value):
            global STATE
            STATE = value

        def read_states(**options):
            parallel = joblib.Parallel(n_jobs=2, backend="spits", **options)
            return set(parallel(joblib.delayed(lambda: STATE)() for _ in range(8)))

        print(read_states(initializer=initialize, initargs=("set",)), read_states())
    """
    assert run_script(sandbox, source) == "{'set'} {'unset'}\n"


@pytest.mark.long
def test_joblib_backend_runs_inside_a_loky_worker(sandbox):
    source = """
        import joblib, spits

        def negate_all(values):
            import spits
            return joblib.Parallel(2, "spits")(joblib.delayed(int.__neg__)(v) for v in values)

        print(joblib.Parallel(2, "loky")([joblib.delayed(negate_all)([1, 2])]))
    """
    assert run_script(sandbox, source) == "[[-1, -2]]\n"
