"""Numba decorators for loops that allocate no arrays.

They disable Numba's reference counting, which would take most of such a loop's time.
"""

import contextlib
import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import numba

# No `fastmath`: bounds checks rely on NaN, and reproducible output on the order of summation.
_NUMBA_FLAGS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def enable_cache_if_writable(dispatcher: Any) -> Any:
    """Enable the on-disk cache of a Numba `dispatcher` if possible, and return `dispatcher`.

    Numba's `cache=True` raises if neither the package directory nor the user's cache is writable.
    """
    with contextlib.suppress(RuntimeError):
        dispatcher.enable_caching()
    return dispatcher


def jit_cached[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile and cache `function`, which must not call into another module.

    Both Python and compiled code can call the result.
    """
    dispatcher = numba.njit(function, nogil=True, **_NUMBA_FLAGS)
    return cast(Function, enable_cache_if_writable(dispatcher))


def jit_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` for inlining, which is faster to compile and to run.

    Only compiled code can call the result.
    """
    dispatcher = numba.njit(function, forceinline=True, no_cpython_wrapper=True, **_NUMBA_FLAGS)
    return cast(Function, dispatcher)


def jit_entry_point[Function: Callable[..., Any]](
    *callee_modules: ModuleType,
) -> Callable[[Function], Function]:
    """Return a `jit_cached` decorator for a function that calls into `callee_modules`.

    Numba's cache detects changes only in the function's own file, so a hash of the source of
    `callee_modules` is added to the cache key. List indirect callees too.
    """
    sources = b"".join(Path(inspect.getfile(module)).read_bytes() for module in callee_modules)

    def compile_with_source_hash(function: Function) -> Function:
        function.__qualname__ += "_" + hashlib.sha256(sources).hexdigest()[:12]
        return jit_cached(function)

    return compile_with_source_hash
