"""`jit_entry_point` invalidates Numba's cache, which checks only the caller's file."""

import pytest

CALLEE = """
    from spits_apps.jit import jit_inline

    @jit_inline
    def get_value(): return {}
"""
CALLER = """
    import callee
    from spits_apps.jit import jit_entry_point

    @jit_entry_point(callee)
    def call_callee(): return callee.get_value()

    print(call_callee(), "cached" if call_callee.stats.cache_hits else "compiled")
"""


@pytest.mark.long
def test_compiled_code_is_reused_until_a_callee_in_another_file_changes(sandbox):
    sandbox.write_file("caller.py", CALLER)
    sandbox.write_file("callee.py", CALLEE.format(1))
    assert sandbox.start_python("caller.py").assert_exit_status().out == "1 compiled\n"
    assert sandbox.start_python("caller.py").assert_exit_status().out == "1 cached\n"
    sandbox.write_file("callee.py", CALLEE.format(22))
    assert sandbox.start_python("caller.py").assert_exit_status().out == "22 compiled\n"
