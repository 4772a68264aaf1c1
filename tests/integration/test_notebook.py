"""A long-lived program, whose globals and modules change between its runs."""

import importlib
import linecache
import sys

import pytest

import spits
from spits.launch.run_handle import RunHandle


def test_rejected_resume_names_changed_variable(sandbox):
    notebook = {"__name__": "__main__", "K": 3}
    exec("def f(x): return K * x", notebook)
    assert list(spits.map(notebook["f"], [1], workers=1, dir="run", resume=True)) == [3]
    notebook["K"] = 2
    with pytest.raises(spits.UsageError, match="the variable K"):
        next(spits.map(notebook["f"], [1], workers=1, dir="run", resume=True))


def test_remote_traceback_shows_source_line_of_cell(monkeypatch):
    name, lines = "/no/such/ipykernel/1.py", ["def f(x):\n", "    return 1 / x  # of the cell\n"]
    monkeypatch.setitem(linecache.cache, name, (0, None, lines, name))  # as IPython does
    exec(compile("".join(lines), name, "exec"), notebook := {"__name__": "__main__"})
    with pytest.raises(ZeroDivisionError) as raised:
        next(spits.map(notebook["f"], [0], workers=1, retries=0))
    assert "return 1 / x  # of the cell" in str(raised.value.__cause__)


def test_edited_module_runs_as_the_caller_has_loaded_it(sandbox, monkeypatch):
    sandbox.write_file("edited.py", "def f(x): return 'old'")
    monkeypatch.syspath_prepend(".")
    module = importlib.import_module("edited")
    try:
        sandbox.write_file("edited.py", "def f(x): return 'newer'")
        assert list(spits.map(module.f, [1], workers=1)) == ["old"]
        assert list(spits.map(importlib.reload(module).f, [1], workers=1)) == ["newer"]
    finally:
        del sys.modules["edited"]


def test_lock_error_names_unclosed_map(sandbox):
    unclosed_map = spits.map(abs, range(3), workers=1, dir="run", resume=True)
    next(unclosed_map)
    with pytest.raises(spits.UsageError, match=r"close\(\) its spits\.map"):
        next(spits.map(abs, range(3), workers=1, dir="run", resume=True))
    unclosed_map.close()


def test_map_shows_progress_if_enabled(capsys, monkeypatch):
    monkeypatch.setattr(RunHandle, "initial_progress_interval_seconds", 0.001)
    assert list(spits.map(abs, [-1], workers=1, progress=True)) == [1]
    assert "abs: " in capsys.readouterr().err
