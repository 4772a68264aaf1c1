"""An Executor's call sees the caller's state at `submit`, and what the initializer has set."""

import json

import pytest

PREAMBLE = """
import contextlib, functools, json, operator, os, sys
from unittest import mock
import spits

observed = {}

def observe(name, function, *args):
    future = executor.submit(function, *args)
    result = repr(future.exception()) if future.exception() else future.result()
    observed.setdefault(name, []).append(result)
"""

SETTINGS_MODULE = """
LIMIT = 1
OPTIONS = {"depth": 1}
CONNECTION = None

class Model:
    size = 1
    def get_size(self): return self.size

def get_limit(): return LIMIT
def get_doubled_limit(): return 2 * get_limit()
def get_depth(): return OPTIONS["depth"]
def get_connection(): return CONNECTION

def connect(name):
    global CONNECTION
    CONNECTION = name
"""


def collect_observations(sandbox, source):
    sandbox.write_file("settings.py", SETTINGS_MODULE)
    sandbox.write_file("script.py", f"{PREAMBLE}{source}\nprint(json.dumps(observed))")
    return json.loads(sandbox.start_python("script.py").assert_exit_status().out)


def test_later_calls_see_changes_to_the_script(sandbox):
    source = """
class Base:
    size = 1
    def get_size(self): return self.size
class Child(Base): pass

def get_factor(): return FACTOR
def get_indirectly(): return get_factor()
def get_length(): return len("ab")
def get_optional():
    try: return OPTIONAL
    except NameError: return "unbound"
def get_default(value=1): return value
def look_up(name): return globals().get(name)

@functools.cache
def get_cached_factor(): return get_factor()

@functools.cache
def load_once(): return os.urandom(8).hex()

@functools.singledispatch
def render(value): return "object"

def create_cell():
    value = 1
    def set_value(new):
        nonlocal value
        value = new
    return set_value, lambda: value

MARKER = object()
def get_marker_type(): return type(MARKER).__name__
def is_default(value=MARKER): return value is MARKER

executor = spits.Executor(1)
for FACTOR in (1, 2, 1):
    get_cached_factor.cache_clear()
    observe("global", get_indirectly)
    observe("cache", get_cached_factor)
    observe("unrelated cache", lambda: FACTOR and load_once())
observed["unrelated cache"] = len(set(observed["unrelated cache"]))

ROWS = []
for row in (1, 2):
    ROWS.append(row)
    observe("mutation", lambda: sum(ROWS))

for Base.size in (1, 2):
    observe("class attribute", Child().get_size)
    observe("class attribute of an argument", operator.methodcaller("get_size"), Child())

for patch, name, function in [
    (mock.patch.object(Child, "size", 9), "patched inherited attribute", Child().get_size),
    (mock.patch.object(Base, "get_size", lambda _: 9), "patched method", lambda: Base().get_size()),
    (mock.patch("__main__.get_factor", lambda: 9), "patched function", get_indirectly),
    (mock.patch("__main__.len", lambda _: 9), "patched builtin", get_length),
    (mock.patch("__main__.OPTIONAL", 9, create=True), "created global", get_optional),
]:
    observe(name, function)
    with patch:
        observe(name, function)
    observe(name, function)

set_value, get_value = create_cell()
for value in (1, 2):
    set_value(value)
    get_default.__defaults__ = (value,)
    observe("cell", get_value)
    observe("default", get_default)

observe("computed name", look_up, "LATE")
LATE = 5
observe("computed name", look_up, "LATE")
GENERATOR = (row for row in ROWS)
observe("unpicklable global", lambda: next(look_up("GENERATOR")))
observed["unpicklable global"] = "GENERATOR cannot be pickled" in observed["unpicklable global"][0]

observe("dispatch", lambda: render(1))
render.register(int, lambda value: "int")
observe("dispatch", lambda: render(1))

for _ in range(3):
    observe("dispatch as the callable", render, "a")
render.register(str, lambda value: "str")
observe("dispatch as the callable", render, "a")

observe("marker", get_marker_type)
observe("marker", is_default)
observe("marker", is_default, MARKER)

def get_factor(): return "redefined"
observe("redefinition", get_indirectly)
"""
    assert collect_observations(sandbox, source) == {
        "global": [1, 2, 1],
        "cache": [1, 2, 1],
        "unrelated cache": 1,
        "mutation": [1, 3],
        "class attribute": [1, 2],
        "class attribute of an argument": [1, 2],
        "patched inherited attribute": [2, 9, 2],
        "patched method": [2, 9, 2],
        "patched function": [1, 9, 1],
        "patched builtin": [2, 9, 2],
        "created global": ["unbound", 9, "unbound"],
        "cell": [1, 2],
        "default": [1, 2],
        "computed name": [None, 5],
        "unpicklable global": True,
        "dispatch": ["object", "int"],
        "dispatch as the callable": ["object", "object", "object", "str"],
        "marker": ["object", True, True],
        "redefinition": ["redefined"],
    }


def test_later_calls_see_changes_to_modules_and_the_process(sandbox):
    sandbox.write_file("plugins/late.py", "VALUE = 1\ndef get_value(): return VALUE")
    source = """
import settings
from settings import OPTIONS

with mock.patch("settings.get_limit", lambda: 50):
    executor = spits.Executor(1)
    observe("patch at launch", settings.get_doubled_limit)
observe("patch at launch", settings.get_doubled_limit)

for value in (2, 3, 1):
    settings.LIMIT = settings.OPTIONS["depth"] = settings.Model.size = value
    observe("global", settings.get_limit)
    observe("through the script", lambda: settings.LIMIT)
    observe("item", settings.get_depth)
    observe("imported name", lambda: OPTIONS is settings.OPTIONS and OPTIONS["depth"])
    observe("class attribute", settings.Model().get_size)

for patch, name, function in [
    (mock.patch("settings.get_limit", lambda: 9), "patched function", settings.get_doubled_limit),
    (mock.patch.dict(settings.OPTIONS, depth=9), "patched item", settings.get_depth),
    (mock.patch("settings.EXTRA", 9, create=True), "created", lambda: hasattr(settings, "EXTRA")),
    (mock.patch.dict(os.environ, MODE="fast"), "environment", lambda: os.getenv("MODE")),
    (mock.patch("sys.argv", ["a", "b"]), "argv", lambda: sys.argv[-1]),
    (contextlib.chdir("plugins"), "directory", lambda: os.path.basename(os.getcwd())),
]:
    observe(name, function)
    with patch:
        observe(name, function)
    observe(name, function)

sys.path.append("plugins")
import late
late.VALUE = 2
observe("late module", late.get_value)
late.VALUE = 3
observe("late module", late.get_value)
"""
    assert collect_observations(sandbox, source) == {
        "patch at launch": [100, 2],
        "global": [2, 3, 1],
        "through the script": [2, 3, 1],
        "item": [2, 3, 1],
        "imported name": [2, 3, 1],
        "class attribute": [2, 3, 1],
        "patched function": [2, 18, 2],
        "patched item": [1, 9, 1],
        "created": [False, True, False],
        "environment": [None, "fast", None],
        "argv": ["script.py", "b", "script.py"],
        "directory": ["home", "plugins", "home"],
        "late module": [2, 3],
    }


@pytest.mark.parametrize("task_limit", [None, pytest.param(7, marks=pytest.mark.long)])
def test_initializer_state_stays_set_for_every_kind_of_callable(sandbox, task_limit):
    source = f"""
import settings

STATE, TABLE, UNRELATED = None, {{}}, 0

class Holder:
    value = None
    def __call__(self): return read_state()
    def read(self): return read_state()
    @classmethod
    def read_from_class(cls): return read_state()
    @staticmethod
    def read_statically(): return read_state()

def initialize(value):
    global STATE, UNDECLARED
    STATE = UNDECLARED = TABLE["key"] = Holder.value = os.environ["SLOT_MODE"] = value
    settings.connect(value)
    settings.OPTIONS["set"] = value

def read_state():
    return "".join([
        STATE, UNDECLARED, TABLE["key"], Holder.value, os.environ["SLOT_MODE"],
        settings.get_connection(), settings.OPTIONS["set"], str(UNRELATED),
    ])

def create_closure(function): return lambda: function()

callables = {{
    "function": read_state,
    "lambda": lambda: read_state(),
    "closure": create_closure(read_state),
    "partial": functools.partial(read_state),
    "instance": Holder(),
    "method": Holder().read,
    "class method": Holder.read_from_class,
    "static method": Holder.read_statically,
    "argument": functools.partial(operator.call, read_state),
}}
executor = spits.Executor(
    1, initializer=initialize, initargs=("x",), max_tasks_per_child={task_limit}
)
for UNRELATED in (0, 1):
    settings.LIMIT = os.environ["OTHER"] = str(UNRELATED)
    for name, function in callables.items():
        observe(name, function)
"""
    observed = collect_observations(sandbox, source)
    assert len(observed) == 9
    assert observed == {name: ["xxxxxxx0", "xxxxxxx1"] for name in observed}
