"""The interpreter's settings that change what a task computes, such as warning filters."""

import contextlib
import importlib
import locale
import logging
import os
import pickle
import re
import subprocess
import sys
import warnings
from typing import Any

from msgspec import Struct

from spits.bundling.module_state import CREDENTIAL_NAME
from spits.log_forwarding import describe_handler

_HOST_FLAGS = frozenset({"-E", "-I", "-P", "-S", "-s"})
"""They say where this host finds modules."""
_STANDARD_START_METHODS = ("fork", "forkserver", "spawn")
"""A slot lacks any other, such as the one that joblib sets in its own workers."""
_LEVEL_CACHE_PROBE = -1
_DEFAULT_NUMPY_ERRORS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}

_inherited_flags: list[str] | None = None


class WarningFilter(Struct, frozen=True, array_like=True):
    action: str
    message: str | None
    category: str
    """By name, so that no library is imported only to ignore its warnings."""
    module: str | None
    line_number: int


class ProcessState(Struct, frozen=True, kw_only=True):
    argv: list[bytes]
    warning_filters: list[WarningFilter]
    log_levels: dict[str, int]
    """By logger name; the root's is the empty one."""
    disabled_log_level: int
    log_handlers: dict[str, list[str]]
    """The signatures of each logger's handlers."""
    logs_warnings: bool
    recursion_limit: int
    int_max_str_digits: int
    locale: str
    start_method: str | None
    decimal_context: bytes | None
    numpy_errors: dict[str, str] | None
    library_settings: bytes = b""
    """The pickled print options of NumPy and the changed `rcParams` of Matplotlib."""


def get_interpreter_flags() -> list[str]:
    """Return the options, such as -O and -X, with which the roles' processes are started."""
    if _inherited_flags is not None:
        return _inherited_flags
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return [flag for flag in flags if flag not in _HOST_FLAGS]


def inherit_interpreter_flags(flags: list[str]) -> None:
    """In a launcher that has loaded a stored job: pass on the flags of its first launcher."""
    global _inherited_flags
    _inherited_flags = flags


def capture_process_state() -> ProcessState:
    loggers = _list_loggers()
    multiprocessing, decimal, numpy = map(sys.modules.get, ("multiprocessing", "decimal", "numpy"))
    numpy_errors = numpy.geterr() if numpy else {}
    start_method = multiprocessing.get_start_method(allow_none=True) if multiprocessing else None
    return ProcessState(
        argv=[os.fsencode(str(argument)) for argument in sys.argv],
        warning_filters=[
            WarningFilter(action, _get_pattern(text), _name_class(cls), _get_pattern(module), line)
            for action, text, cls, module, line in warnings.filters
        ],
        log_levels={
            name: logger.level for name, logger in loggers.items() if logger.level or not name
        },
        disabled_log_level=logging.root.manager.disable,
        log_handlers={
            k: list(map(describe_handler, v.handlers)) for k, v in loggers.items() if v.handlers
        },
        logs_warnings=warnings.showwarning.__module__ == "logging",
        recursion_limit=sys.getrecursionlimit(),
        int_max_str_digits=sys.get_int_max_str_digits(),
        locale=locale.setlocale(locale.LC_ALL),
        start_method=start_method if start_method in _STANDARD_START_METHODS else None,
        decimal_context=_pickle_decimal_context(decimal) if decimal else None,
        library_settings=_pickle_library_settings(),
        numpy_errors=None if numpy_errors in ({}, _DEFAULT_NUMPY_ERRORS) else numpy_errors,
    )


def read_quick_signature() -> tuple[Any, ...]:
    """Return a value that changes when the process state does, in about a microsecond."""
    # Any change of a level clears this cache, in which the probe is then missing.
    has_same_levels = _LEVEL_CACHE_PROBE in logging.root._cache  # type: ignore[attr-defined]
    logging.root.isEnabledFor(_LEVEL_CACHE_PROBE)
    decimal, numpy = sys.modules.get("decimal"), sys.modules.get("numpy")
    context = decimal and decimal.getcontext()
    return (
        has_same_levels or object(),
        sys.argv[:],
        warnings.filters[:],
        sys.getrecursionlimit(),
        context and (context.prec, context.rounding),
        numpy and numpy.geterr(),
    )


def apply_before_imports(state: ProcessState) -> None:
    """Set what a module may read while it is imported."""
    sys.argv[:] = map(os.fsdecode, state.argv)
    sys.setrecursionlimit(max(state.recursion_limit, sys.getrecursionlimit()))
    sys.set_int_max_str_digits(state.int_max_str_digits)
    if state.locale != locale.setlocale(locale.LC_ALL):
        with contextlib.suppress(locale.Error):  # another host may lack it
            locale.setlocale(locale.LC_ALL, state.locale)


def apply_after_imports(state: ProcessState) -> None:
    """Set what an import may have changed, as the caller's imports came first too."""
    warnings.resetwarnings()
    warnings.filters[:] = [  # type: ignore[index]
        (
            rule.action,
            rule.message and re.compile(rule.message, re.IGNORECASE),
            _NamedCategory(rule.category, (Warning,), {}),
            rule.module and re.compile(rule.module),
            rule.line_number,
        )
        for rule in state.warning_filters
    ]
    if state.start_method:
        importlib.import_module("multiprocessing").set_start_method(state.start_method, force=True)
    if state.decimal_context or "decimal" in sys.modules:
        decimal = importlib.import_module("decimal")
        context = state.decimal_context
        decimal.setcontext(pickle.loads(context) if context else decimal.Context())
    if state.numpy_errors or "numpy" in sys.modules:
        importlib.import_module("numpy").seterr(**state.numpy_errors or _DEFAULT_NUMPY_ERRORS)
    _apply_library_settings(state.library_settings)
    logging.disable(state.disabled_log_level)
    logging.captureWarnings(state.logs_warnings)
    for name, level in state.log_levels.items():
        logging.getLogger(name).setLevel(level)


def list_assigned_variables(code: list[bytes] | None) -> dict[bytes, bytes]:
    """Return the environment variables that this program has set and that `code` names.

    `code` is None if it is not known yet, as in an Executor.
    Credentials are left out, since the result is stored.
    """
    import psutil

    initial_variables = psutil.Process().environ()
    return {
        os.fsencode(name): os.fsencode(value)
        for name, value in os.environ.items()
        if initial_variables.get(name) != value
        and not (CREDENTIAL_NAME.search(name) or re.search("://.*@", value))
        and (code is None or any(os.fsencode(name) in text for text in code))
    }


class _NamedCategory(type):
    """A warning category that matches the classes of that name, once they are imported."""

    def __subclasscheck__(cls, subclass: type) -> bool:
        return any(_name_class(base) == cls.__name__ for base in subclass.__mro__)


def _name_class(cls: Any) -> str:
    return cls.__name__ if isinstance(cls, _NamedCategory) else f"{cls.__module__}.{cls.__name__}"


def _get_pattern(matcher: re.Pattern[str] | str | None) -> str | None:
    """Python's default filters hold plain strings, which must match whole."""
    return re.escape(matcher) + r"\Z" if isinstance(matcher, str) else matcher and matcher.pattern


def _list_loggers() -> dict[str, logging.Logger]:
    named_loggers = logging.root.manager.loggerDict.copy().items()
    loggers = {k: v for k, v in named_loggers if isinstance(v, logging.Logger) and k != "spits"}
    return {"": logging.root} | loggers


def _pickle_decimal_context(decimal: Any) -> bytes | None:
    """Return None for the default context, so that slots need not import the module."""
    context = decimal.getcontext().copy()
    context.clear_flags()
    return None if repr(context) == repr(decimal.Context()) else pickle.dumps(context)


def _pickle_library_settings() -> bytes:
    """Pickle the global settings of the imported libraries.

    Each library's settings are a pickle of their own, loaded only where it is imported.
    """
    settings = {}
    if numpy := sys.modules.get("numpy"):
        options = numpy.get_printoptions().items()
        settings["numpy"] = {k: v for k, v in options if isinstance(v, bool | int | str)}
    if matplotlib := sys.modules.get("matplotlib"):
        # As plain dictionaries: reading "backend" through rcParams would choose one.
        current, original = map(dict.items, (matplotlib.rcParams, matplotlib.rcParamsOrig))
        changed = (pair for pair in current if pair not in original)
        settings["matplotlib"] = {k: v for k, v in changed if k not in ("backend", "interactive")}
    return pickle.dumps({name: pickle.dumps(values) for name, values in settings.items()})


def _apply_library_settings(pickled_settings: bytes) -> None:
    settings = pickle.loads(pickled_settings) if pickled_settings else {}
    if "numpy" in settings and (numpy := sys.modules.get("numpy")):
        numpy.set_printoptions(**pickle.loads(settings["numpy"]))
    if "matplotlib" in settings and (matplotlib := sys.modules.get("matplotlib")):
        matplotlib.rcParams.update(pickle.loads(settings["matplotlib"]))
