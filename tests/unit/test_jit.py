import numba

from spits_apps.jit import enable_cache_if_writable


def test_function_without_cache_location_is_still_compiled():
    assert enable_cache_if_writable(numba.njit(eval("lambda n: n + 1")))(1) == 2
