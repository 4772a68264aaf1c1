"""Tasks see the caller's modules and interpreter settings, and its handlers get their records."""

import json
import os
import stat
from pathlib import Path

import pytest

from tests.processes import read_lines

SETTINGS_MODULE = """
import dataclasses, functools, os, random, sqlite3, threading, types

@dataclasses.dataclass(frozen=True)
class Limits:
    low: int = 0

class Model:
    factor = 1
    def __init__(self): self.weights, self.lock = [1], threading.Lock()
    def predict(self): return "original"

MISSING = object()
DURATION = 60 * 60
REMOVED = 1
UNSEEDED = random.SystemRandom().random()
PID = os.getpid()
OPTIONS = types.SimpleNamespace(nested={"depth": 1})
SHARED = ALIAS = []
LIMITS = Limits()
MODEL = Model()
HANDLERS = {"a": lambda: 1}
_private = 1
_connection = None
_is_connected = False

def set_private(value):
    global _private
    _private = value

def get_connection():
    global _connection, _is_connected
    if not _is_connected:
        _connection, _is_connected = sqlite3.connect(":memory:"), True
    return _connection

def check_missing(value=MISSING): return value is MISSING
def get_tag(): return "original"

@functools.singledispatch
def describe(value): return "other"

def read_state(*_):
    from consumer import OPTIONS as imported_options
    return repr([
        DURATION, "REMOVED" in globals(), UNSEEDED, PID == os.getpid(), OPTIONS, SHARED,
        SHARED is ALIAS, LIMITS, Model.factor, MODEL.weights, MODEL.predict(), MODEL.lock.locked(),
        {name: handler() for name, handler in HANDLERS.items()}, _private, check_missing(),
        get_connection().execute("select 1").fetchone(), get_tag(), describe(1),
        imported_options is OPTIONS,
    ])
"""

ASSIGNING_SCRIPT = """
import json, spits, settings, consumer
from settings import MISSING, OPTIONS
settings.DURATION = 10
del settings.REMOVED
OPTIONS.nested["depth"] = 2
settings.SHARED.append(3)
settings.LIMITS = settings.Limits(4)
settings.Model.factor = 5
settings.MODEL.weights.append(6)
SUFFIX = "patched"
settings.Model.predict = lambda self: SUFFIX
settings.get_tag = lambda original=settings.get_tag: original() + SUFFIX
settings.HANDLERS["b"] = lambda: 7
settings.set_private(8)
settings.describe.register(int, lambda value: "int")

def read_through_script(_):
    return settings.read_state(), settings.check_missing(MISSING), OPTIONS is settings.OPTIONS

class Reading(spits.Job):
    def tasks(self): return [0]
    def work(self, task): return read_through_script(task)
    def begin(self): self.states = [read_through_script(0)]
    def commit(self, task, state): self.states.append(state)
    def finish(self): return self.states

expected = read_through_script(0)
states = [*spits.map(read_through_script, [0], workers=1), *spits.run(Reading(), workers=1)]
with spits.Executor(1) as pool:
    states.append(pool.submit(read_through_script, 0).result())
print(json.dumps([expected, *states]))
"""


def test_assignments_to_user_modules_reach_every_role(sandbox):
    sandbox.write_file("settings.py", SETTINGS_MODULE)
    sandbox.write_file("consumer.py", "from settings import OPTIONS")
    sandbox.write_file("script.py", ASSIGNING_SCRIPT)
    expected, *states = json.loads(sandbox.start_python("script.py").assert_exit_status().out)
    assert expected[0].startswith("[10, False")
    assert "originalpatched" in expected[0]
    assert states == [expected] * 4


def test_unpicklable_assignment_fails_only_tasks_that_use_it(sandbox):
    sandbox.write_file(
        "database.py",
        """
        CONNECTION = None
        def query(use): return CONNECTION.execute("select 1").fetchone() if use else 0
        """,
    )
    sandbox.write_job(
        """
        import sqlite3, database
        database.CONNECTION = sqlite3.connect(":memory:")
        results = spits.map(database.query, [False, True], workers=1, retries=0)
        print(next(results))
        try:
            next(results)
        except spits.UsageError as error:
            print(error)
        """
    )
    output = sandbox.start_python("job.py").assert_exit_status().out
    assert output.startswith("0\ndatabase.CONNECTION holds a Connection")
    assert "setup_worker" in output


@pytest.mark.long
def test_large_imported_value_is_verified_and_not_stored(sandbox):
    sandbox.write_file(
        "table.py",
        """
        import numpy as np
        VALUES = np.ones(10_000_000)
        def read_value(index): return VALUES[index]
        """,
    )
    sandbox.write_job(
        """
        import table
        assert list(spits.map(table.read_value, [0], workers=1, dir="run")) == [1]
        table.VALUES[0] = 2
        try:
            list(spits.map(table.read_value, [0], workers=1))
        except spits.UsageError as error:
            print(error)
        """
    )
    assert "table.VALUES differs" in sandbox.start_python("job.py").assert_exit_status().out
    assert Path("run/job.msgpack").stat().st_size < 10**6
    sandbox.write_job(
        """
        import table
        table.VALUES = table.VALUES * 3
        assert list(spits.map(table.read_value, [0], workers=1)) == [3]
        """
    )
    sandbox.start_python("job.py").assert_exit_status()


def test_accepted_edit_keeps_assignments_and_takes_edited_constants(sandbox):
    source = """
        BASE = {base}
        DERIVED = {{"value": BASE * 2}}
        SCALE = 1
        class Job(SumJob):
            size = 2
            def __init__(self):
                global SCALE
                SCALE = 100
            def work(self, task): return SCALE * DERIVED["value"] // (task or BASE - 1)
        """
    sandbox.write_job(source.format(base=1))
    sandbox.start_run("--retries", 0, workers=1).assert_exit_status(1)
    sandbox.write_job(source.format(base=2))
    assert (
        sandbox.start_resume("--accept-changed-code").assert_exit_status().summary["result"]
        == 200 + 400
    )


def test_interpreter_settings_reach_tasks(sandbox):
    sandbox.write_job(
        """
        import decimal, warnings
        import numpy as np

        def read_settings(_):
            try:
                warnings.warn("old", DeprecationWarning)
                is_raised = False
            except DeprecationWarning:
                is_raised = True
            return (
                sys.argv, sys.flags.optimize, sys.flags.dev_mode, is_raised,
                sys.getrecursionlimit(), decimal.Decimal(1) / 3, np.geterr()["divide"],
                os.environ.get("SCRIPT_MODE"),
            )

        warnings.filterwarnings("error", "old", DeprecationWarning)
        sys.setrecursionlimit(5000)
        decimal.getcontext().prec = 5
        np.seterr(divide="raise")
        os.environ["SCRIPT_MODE"] = "fast"
        expected = read_settings(0)
        is_equal = list(spits.map(read_settings, [0], workers=0, dir="run")) == [expected]
        hashes = spits.map(lambda _: (time.sleep(0.05), hash("a")), range(9), workers=2)
        print(is_equal, expected[:4], len(set(hashes)))
        """
    )
    script = sandbox.start_python("-O", "job.py", "--scale", 7)
    sandbox.start_worker().assert_exit_status()
    assert (
        script.assert_exit_status().out == "True (['job.py', '--scale', '7'], 1, False, True) 1\n"
    )


LOGGING_MODULE = """
import logging
logger = logging.getLogger("library")
logger.addHandler(logging.FileHandler("library.log", "w"))
def log_value(value):
    logger.debug("hidden")
    logger.info("value %s", value, extra={"tag": "t"})
    try:
        1 / value
    except ZeroDivisionError:
        logger.exception("failed")
"""


def test_log_records_reach_handlers_of_caller_once(sandbox):
    sandbox.write_file("library.py", LOGGING_MODULE)
    sandbox.write_job(
        """
        import logging, library
        records = []
        class ListHandler(logging.Handler):
            def emit(self, record):
                records.append((self.format(record), getattr(record, "tag", None)))
        logging.basicConfig(level=logging.INFO, handlers=[ListHandler()], format="%(message)s")

        class Job(SumJob):
            size = 1
            def work(self, task): return library.log_value(3) or 0
            def finish(self): logging.warning("finished")

        list(spits.map(library.log_value, [0], workers=1))
        assert records[0] == ("value 0", "t") and "1 / value" in records[1][0], records
        with spits.Executor(1) as pool:
            pool.submit(library.log_value, 1).result()
            assert records[-1] == ("value 1", "t")
            library.logger.setLevel(logging.DEBUG)
            pool.submit(library.log_value, 2).result()
            library.logger.setLevel(logging.INFO)
        spits.run(Job(), workers=1)
        print([message for message, _ in records[2:]])
        """
    )
    script = sandbox.start_python("job.py").assert_exit_status()
    assert script.out == "['value 1', 'hidden', 'value 2', 'value 3', 'finished']\n"
    assert [line for line in read_lines("library.log") if "value " in line[:6]] == [
        f"value {number}" for number in range(4)
    ]
    assert script.err == ""


def test_run_directory_is_private_and_holds_no_credential(sandbox):
    sandbox.write_file(
        "client.py",
        """
        import os, types
        TOKEN = os.environ["SERVICE_TOKEN"]
        SETTINGS = types.SimpleNamespace(token=TOKEN, timeout=1)
        """,
    )
    sandbox.write_job(
        """
        from os import environ
        import client
        client.SETTINGS.timeout = 5
        environ["ASSIGNED_PASSWORD"] = environ["SERVICE_TOKEN"][::-1]
        def read_settings(index):
            if index: raise ValueError(index)
            return len(client.TOKEN), client.SETTINGS.timeout, "ASSIGNED_PASSWORD" in environ
        os.umask(0)
        os.mkdir("run")
        results = spits.map(read_settings, [0, 1], workers=1, dir="run", retries=0)
        print(next(results))
        try:
            next(results)
        except ValueError:
            pass
        """
    )
    token = "0123456789abcdef"
    script = sandbox.start_python("job.py", env=os.environ | {"SERVICE_TOKEN": token})
    assert script.assert_exit_status().out == "(16, 5, True)\n"
    paths = [Path("run"), *Path("run").rglob("*")]
    assert Path("run/failed.jsonl") in paths
    assert [path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077] == []
    content = b"".join(path.read_bytes() for path in paths if path.is_file())
    assert token.encode() not in content
    assert token[::-1].encode() not in content


def install_package(directory, version):
    """Return the environment of a host that has this version in its user site directory."""
    site_directory = Path(directory, "site").absolute()
    (metadata := site_directory / f"fast_solver-{version}.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Name: fast-solver\nVersion: {version}\n")
    (metadata / "top_level.txt").write_text("solver\n")
    (site_directory / "solver").mkdir()
    (site_directory / "solver/__init__.py").write_text(f"VERSION = {version}")
    (site_directory / "solver/_native.so").touch()  # such a package is not sent as source
    return os.environ | {"PYTHONPATH": str(site_directory)}


def test_worker_or_resume_with_other_package_version_is_rejected(sandbox):
    old_host, new_host = install_package("old", 1), install_package("new", 2)
    sandbox.write_job(
        "import solver\nclass Job(SumJob):\n def work(self, task): return solver.VERSION"
    )
    run = sandbox.start_run(workers=0, env=old_host)
    sandbox.start_worker(env=new_host).assert_usage_error(
        "fast-solver 1, not 2", "pip install fast-solver==1"
    )
    run.terminate()
    run.assert_exit_status(130)
    sandbox.start_resume(env=new_host).assert_usage_error("fast-solver (from 1 to 2)")
    resumed = sandbox.start_resume(env=old_host)
    sandbox.start_worker(env=old_host).assert_exit_status()
    assert resumed.assert_exit_status().summary["result"] == 10


def test_module_with_spits_prefix_is_part_of_job(sandbox):
    sandbox.write_file("spits_tools.py", "def invert(number): return 1 / number")
    sandbox.write_job(
        "import spits_tools\nclass Job(SumJob):\n work = staticmethod(spits_tools.invert)"
    )
    sandbox.start_run("--retries", 0, workers=1).assert_exit_status(1)
    sandbox.write_file("spits_tools.py", "def invert(number): return 0")
    sandbox.start_resume().assert_usage_error("spits_tools.py", "--accept-changed-code")


def test_state_beside_unpicklable_objects_arrives(sandbox):
    sandbox.write_file(
        "library.py",
        """
        import contextvars, sqlite3, threading
        import numpy as np
        UNITS, LOCAL = contextvars.ContextVar("units", default="m"), threading.local()
        OPTIONS = {"alpha": 1}
        NOTES = open("notes.txt", "w")
        print("imported", file=NOTES)
        TABLE = sqlite3.connect(":memory:")
        TABLE.execute("create table rows (value)")
        database, alpha = None, 1
        def initialize(value):
            global database, alpha
            if database is None:
                database, alpha = sqlite3.connect(":memory:"), value
        def read_state(uses_table):
            if uses_table: return TABLE.execute("select count(*) from rows").fetchone()
            print("task", file=NOTES)
            return UNITS.get(), LOCAL.depth, OPTIONS, alpha, str(np.array([1 / 3]))
        """,
    )
    sandbox.write_job(
        """
        import library
        library.UNITS.set("km")
        library.LOCAL.depth, library.OPTIONS["alpha"] = 2, 3
        library.initialize(4)
        library.np.set_printoptions(precision=2)
        library.TABLE.execute("insert into rows values (1)")
        results = spits.map(library.read_state, [False, True], workers=1, retries=0)
        print(next(results))
        print("caller", file=library.NOTES, flush=True)
        try:
            next(results)
        except spits.UsageError as error:
            print(error)
        """
    )
    output = sandbox.start_python("job.py").assert_exit_status().out
    assert output.startswith("('km', 2, {'alpha': 3}, 4, '[0.33]')\nlibrary.TABLE holds a Conn")
    assert read_lines("notes.txt") == ["imported", "task", "caller"]
