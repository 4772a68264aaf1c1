"""`spits run`."""

import re
from collections.abc import Sequence
from pathlib import Path

from cyclopts import App, Parameter

from spits.cli.job_commands import LoadedJob, build_job_factory
from spits.job import Job
from spits.paths import Input


def load_job_argument(job: str, /, *job_options: str) -> LoadedJob:
    """Run the job in a Python file, or a PY-PITS job binary.

    Parameters
    ----------
    job
        FILE.py, or FILE.py:Class if it has several jobs; or a job binary, FILE.so.
    job_options
        After `--`: the parameters of the job's constructor, which `-- --help` lists; or the
        binary's arguments.
    """
    # Import the runtime before the job's directory is on sys.path, where it could shadow modules.
    import spits.launch.attempt  # noqa: F401
    from spits.bundling.job_file import import_job_class

    # The examples of PY-PITS are built without a file extension.
    if re.search(r"\.(so(\.\d+)*|dylib)$", job) or _is_elf_file(Path(job)):
        from spits.adapters.binaries.job import Binary

        return LoadedJob(Binary(Input(job), job_options))
    job_class, job_file = import_job_class(job)
    return LoadedJob(_construct_job(job_class, job, job_options), job_file)


def _is_elf_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def _construct_job(job_class: type[Job], target: str, arguments: Sequence[str]) -> Job:
    parser = App(
        name=f"spits run {target} --",
        default_command=build_job_factory(job_class),
        default_parameter=Parameter(consume_multiple=True),
        version_flags=(),
        result_action="return_value",
        suppress_keyboard_interrupt=False,
    )
    job: Job | None = parser(arguments, exit_on_error=False, print_error=False)
    if job is None:  # The parser printed the help.
        raise SystemExit(0)
    return job
