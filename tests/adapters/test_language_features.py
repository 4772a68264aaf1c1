"""Valid Python gives the serial result on slots: as a function, as a task and as a result."""

import json
import shutil
import sys
from pathlib import Path

import pytest

FEATURES_SCRIPT = Path(__file__).with_name("scripts") / "language_features.py"
LONG = pytest.mark.long

requires_python_315 = pytest.mark.skipif(sys.version_info < (3, 15), reason="needs Python 3.15")

RUNNER_SOURCE = """
import spits

class Apply(spits.Job):
    ordered = True
    def __init__(self, function, items): self.function, self.items = function, items
    def tasks(self): return self.items
    def work(self, task): return self.function(task)
    def begin(self): self.results = []
    def commit(self, task, result): self.results.append(result)
    def finish(self): return self.results

def map_with_api(api, function, items):
    if api == "map":
        return list(spits.map(function, items, workers=1, retries=0))
    if api == "job":
        return spits.run(Apply(function, items), workers=1, retries=0)
    with spits.Executor(1) as executor:
        return list(executor.map(function, items))
"""

parametrize_api = pytest.mark.parametrize(
    "api", ["executor", pytest.param("map", marks=LONG), pytest.param("job", marks=LONG)]
)


def run_script(sandbox, source, *arguments):
    """Run `source`, which may call `map_with_api`, and return its output."""
    sandbox.write_file("body.txt", source)
    Path("script.py").write_text(RUNNER_SOURCE + Path("body.txt").read_text())
    return sandbox.start_python("script.py", *arguments).assert_exit_status().out


@pytest.mark.parametrize(
    ("launch", "api"),
    [
        ("script", "serial"),
        ("script", "executor"),
        ("script", "map"),
        pytest.param("script", "job", marks=LONG),
        *(
            pytest.param(launch, api, marks=LONG)
            for launch in ("module", "import")
            for api in ("executor", "map", "job")
        ),
    ],
)
def test_definitions_behave_as_in_the_caller(sandbox, launch, api):
    sandbox.write_file("package/__init__.py", "")
    shutil.copy(FEATURES_SCRIPT, "package/features.py")
    arguments = {
        "script": ["package/features.py"],
        "module": ["-m", "package.features"],
        "import": ["-c", "import package.features; package.features.main()"],
    }[launch]
    report = json.loads(sandbox.start_python(*arguments, api).assert_exit_status().out)
    assert report["mismatches"] == {}
    assert report["check_count"] > 50


def test_module_run_with_dash_m_uses_relative_imports(sandbox):
    sandbox.write_file("package/__init__.py", "")
    sandbox.write_file("package/settings.py", "FACTOR = 1")
    sandbox.write_file("package/late.py", "OFFSET = 100")
    source = """
        import spits
        from . import settings

        def scale(value):
            from .late import OFFSET
            return value * settings.FACTOR + OFFSET, __name__, __package__

        settings.FACTOR = 3
        with spits.Executor(1) as executor:
            print(executor.submit(scale, 2).result())
    """
    sandbox.write_file("package/main.py", source)
    assert (
        sandbox.start_python("-m", "package.main").assert_exit_status().out
        == "(106, '__main__', 'package')\n"
    )


def test_job_constructor_with_deferred_annotations_declares_its_inputs(sandbox):
    source = """
        from typing import TYPE_CHECKING
        import spits
        if TYPE_CHECKING:
            from collections.abc import Sequence
            from decimal import Decimal

        class Lengths(spits.Job):
            def __init__(self, files: Sequence[spits.Input], factor: int = 1, unused: Decimal = 0):
                self.files, self.factor = files, factor
            def tasks(self) -> Sequence[spits.Input]: return self.files
            def work(self, path: Later) -> Decimal:
                return type(path).__name__, len(path.read_text()) * self.factor
            def begin(self): self.results = []
            def commit(self, task, result): self.results.append(result)
            def finish(self): return sorted(self.results)

        class Later: pass

        if __name__ == "__main__":
            print(spits.run(Lengths(["a.txt", "b.txt"], 2), workers=1))
    """
    sandbox.write_file("job.py", source)
    sandbox.write_file("a.txt", "1")
    sandbox.write_file("b.txt", "123")
    assert (
        sandbox.start_python("job.py").assert_exit_status().out == "[('Input', 2), ('Input', 6)]\n"
    )
    run = sandbox.start_spits(
        "run", "job.py", "--workers", 1, "--", "a.txt", "b.txt", "--factor", 3
    )
    assert json.loads(run.assert_exit_status().out) == [["Input", 3], ["Input", 9]]


@LONG
@pytest.mark.parametrize("api", ["executor", "map", "job"])
def test_numba_functions_run_as_functions_and_as_tasks(sandbox, api):
    pytest.importorskip("numba")
    source = """
        import sys, numba

        OFFSET = 10

        @numba.njit
        def square(value): return value * value

        @numba.njit
        def shift(value): return square(value) + OFFSET

        assert shift(1) == 11
        api = sys.argv[1]
        print(map_with_api(api, shift, [2, 3]), map_with_api(api, lambda f: f(4), [square]))
    """
    assert run_script(sandbox, source, api) == "[14, 19] [16]\n"


@pytest.mark.parametrize(
    ("api", "start_method"),
    [
        ("executor", "fork"),
        ("map", "forkserver"),
        pytest.param("executor", "forkserver", marks=LONG),
        pytest.param("map", "fork", marks=LONG),
        pytest.param("job", "fork", marks=LONG),
        pytest.param("job", "forkserver", marks=LONG),
        pytest.param("job", "spawn", marks=LONG),
    ],
)
def test_multiprocessing_pool_inside_a_task(sandbox, api, start_method):
    source = """
        import dataclasses, multiprocessing, sys

        @dataclasses.dataclass
        class Square:
            value: int

        def square(value): return Square(value * value)

        def sum_squares(count):
            with multiprocessing.get_context(sys.argv[2]).Pool(1) as pool:
                return sum(result.value for result in pool.map(square, range(count)))

        if __name__ == "__main__":
            print(map_with_api(sys.argv[1], sum_squares, [3, 4]))
    """
    assert run_script(sandbox, source, api, start_method) == "[5, 14]\n"


@pytest.mark.parametrize("api", ["executor", pytest.param("map", marks=LONG)])
def test_exceptions_with_own_constructors_keep_type_message_and_attributes(sandbox, api):
    errors = """
        class RangeError(ValueError):
            def __init__(self, value):
                super().__init__(f"{value} is out of range")
                self.value = value
    """
    sandbox.write_file("errors.py", errors)
    source = """
        import dataclasses, sys, errors

        @dataclasses.dataclass
        class StepError(Exception):
            step: str
            value: int

        def fail(value):
            raise errors.RangeError(value) if value else StepError(step="a", value=value)

        for value in (7, 0):
            try:
                map_with_api(sys.argv[1], fail, [value])
            except (errors.RangeError, StepError) as error:
                print(repr(error), error.value)
    """
    expected = "RangeError('7 is out of range') 7\nStepError(step='a', value=0) 0\n"
    assert run_script(sandbox, source, api) == expected


@requires_python_315
@parametrize_api
def test_lazy_imports_resolve_on_slots(sandbox, api):
    sandbox.write_file("constants.py", "BASE = 100\ndef get_base(): return BASE")
    sandbox.write_file("untouched.py", "STEP = 7")
    sandbox.write_file("plugins/__init__.py", "")
    sandbox.write_file("plugins/csv_plugin.py", "NAME = 'csv'")
    library = """
        lazy import colorsys
        lazy import missing_optional_package
        lazy from untouched import STEP

        def compute(value):
            if value < 0:
                return missing_optional_package.compute(value)
            return STEP + int(colorsys.rgb_to_hsv(0, 0, value)[2])
    """
    sandbox.write_file("library.py", library)
    source = """
        import sys
        import library
        lazy import constants
        lazy import fractions
        lazy import missing_optional_package
        lazy import plugins.csv_plugin
        lazy import xml.dom.minidom
        lazy from missing_optional_package import accelerate
        lazy from statistics import median

        def describe(value):
            try:
                accelerate(value)
            except ImportError as error:
                missing_name = error.name
            if value < 0:
                missing_optional_package.run()
            return (
                str(fractions.Fraction(value, 4)),
                median([1, value, 9]),
                xml.dom.minidom.parseString("<a/>").firstChild.tagName,
                constants.get_base(),
                plugins.csv_plugin.NAME,
                library.compute(value),
                missing_name,
            )

        constants.BASE = 200
        print(map_with_api(sys.argv[1], describe, [2]))
    """
    expected = [("1/2", 2, "a", 200, "csv", 9, "missing_optional_package")]
    assert run_script(sandbox, source, api) == f"{expected}\n"


@requires_python_315
@parametrize_api
def test_sentinels_keep_their_identity(sandbox, api):
    sandbox.write_file("markers.py", "UNSET = sentinel('UNSET')\nDEFAULTS = {'limit': UNSET}")
    source = """
        import sys
        import markers

        MISSING = sentinel("MISSING")

        class Options:
            AUTO = sentinel("Options.AUTO")

        def identify(value, default=MISSING):
            known = [MISSING, markers.DEFAULTS["limit"], Options.AUTO]
            return known.index(value), default is MISSING, value

        values = [MISSING, markers.UNSET, Options.AUTO]
        results = map_with_api(sys.argv[1], identify, values)
        print(results == [(index, True, value) for index, value in enumerate(values)] or results)
    """
    assert run_script(sandbox, source, api) == "True\n"
