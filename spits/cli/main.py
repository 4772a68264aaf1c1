"""The entry point of `spits`, which converts exceptions to messages and exit statuses."""

import gc
import io
import os
import sys
from collections.abc import Sequence

from cyclopts import CycloptsError, UnknownOptionError

from spits.cli.app import build_app
from spits.cli.foreground import INTERRUPTED_EXIT_STATUS
from spits.errors import SpitsError, UsageError
from spits.logs import log_to_stderr


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    log_to_stderr()
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app = build_app(arguments[0] if arguments else "--help")
        gc.freeze()  # These objects live until the exit, which is faster if it skips them.
        return app(arguments, exit_on_error=False, print_error=False) or 0
    except CycloptsError as error:
        return _report_error(UsageError(_format_parser_error(error, arguments)))
    except SpitsError as error:
        return _report_error(error)
    except KeyboardInterrupt:
        return INTERRUPTED_EXIT_STATUS
    except BrokenPipeError:  # As under `| head`. Python's flush at exit would raise it again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        message = f"{error.filename}: {error.strerror}." if error.filename else f"{error}."
        return _report_error(UsageError(message))


def _format_parser_error(error: CycloptsError, arguments: list[str]) -> str:
    error.verbose = False
    job_command = arguments[arguments.index("--") + 1 :] if "--" in arguments else arguments
    lacks_separator = job_command[:1] == ["run"] and "--" not in job_command
    if isinstance(error, UnknownOptionError) and lacks_separator:
        message = str(error).partition(" Did you mean")[0]  # That would suggest a run option.
        return f"{message} A job's own options go after --, which follows its file."
    return str(error)


def _report_error(error: SpitsError) -> int:
    print(error, file=sys.stderr)
    return error.exit_status
