"""Workers run the code and the module state that the job had at launch."""

from pathlib import Path

import pytest

from tests.processes import wait_until


def test_editing_module_during_run_does_not_affect_workers(sandbox):
    sandbox.write_file("late.py", "VALUE = 1")
    sandbox.write_job(
        """
        class Job(SumJob):
            def work(self, task):
                append_line("started", task)
                wait_for_file("go")
                import late
                return late.VALUE
        """
    )
    run = sandbox.start_run()
    wait_until(Path("started").exists)
    sandbox.write_file("late.py", "VALUE = 999")
    Path("go").touch()
    assert run.assert_exit_status().summary["result"] == 10


def test_assigned_module_globals_are_serialized_and_computed_ones_are_not(sandbox):
    sandbox.write_file(
        "config.py",
        """
        import os
        SCALE = 1
        OPTIONS = {"shift": 0}
        PID = os.getpid()
        def scale_value(n): return n * SCALE + OPTIONS["shift"], PID == os.getpid()
        """,
    )
    sandbox.write_job(
        """
        import config
        config.SCALE = 10
        config.OPTIONS["shift"] = 1
        print(list(spits.map(config.scale_value, range(2), workers=1)))
        """
    )
    assert sandbox.start_python("job.py").assert_exit_status().out == "[(1, True), (11, True)]\n"


def test_global_set_by_constructor_is_serialized_and_list_option_takes_multiple_values(sandbox):
    sandbox.write_file("queue.py", "raise SystemExit('not the standard library')")
    sandbox.write_job(
        """
        SCALE = 1
        class Job(SumJob):
            def __init__(self, factors: list[int]):
                global SCALE
                SCALE = sum(factors)
            def work(self, task): return task * SCALE
        """
    )
    assert sandbox.start_run("--", "--factors", 4, 6).assert_exit_status().summary["result"] == 450


def test_cached_function_of_script_is_serialized(sandbox):
    sandbox.write_job(
        """
        import functools
        @functools.cache
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        print(list(spits.map(fib, [10, 80], workers=1, dir="run")))
        """
    )
    assert sandbox.start_python("job.py").assert_exit_status().out == "[55, 23416728348467685]\n"


@pytest.mark.long
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("{'x': float('nan'), 'y': b'ab', 'z': 2**70}", {"x": "NaN", "y": "b'ab'", "z": 2**70}),
        ("[{(1, 2): 3, 4: 5}]", [{"(1, 2)": 3, "4": 5}]),
        ("{'blob': bytes(4_000_000), 'rms': 1.5}", {"blob": "<4,000,000 bytes>", "rms": 1.5}),
        ("2**20000", "<int, too large to show>"),
    ],
)
def test_result_without_json_encoding_is_shown_as_text(sandbox, value, expected):
    sandbox.write_job(f"class Job(SumJob):\n def finish(self): return {value}")
    assert sandbox.start_run().assert_exit_status().summary["result"] == expected
