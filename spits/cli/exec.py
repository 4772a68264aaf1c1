"""`spits exec`."""

import os
from typing import Annotated

from cyclopts import Parameter

from spits.job import Job, declare_paths
from spits.paths import Input


def build_exec_job(
    *command: str,
    each: Annotated[str, Parameter(allow_leading_hyphen=True, metavar="LIST")] = "-",
    output: Annotated[str | None, Parameter(alias="-o", metavar="DIR")] = None,
    keep_folders: bool = False,
    null: bool = False,
    input: Annotated[list[str] | None, Parameter(metavar="PATH")] = None,
    task_cores: int = 1,
    task_memory: Annotated[str | None, Parameter(metavar="SIZE")] = None,
    task_gpus: int = 0,
) -> Job:
    """Run a command for each line of a list, without a shell.

    Parameters
    ----------
    command
        After `--`. In it, {} is the item, {in} the item as a local file, {stem} its name
        without directory and extension, and {out} the output path. GNU parallel's {.}, {/},
        {//}, {/.} and {#} work too. {literal:TEXT} passes {TEXT} unchanged.
    each
        A file of items, `-` for standard input, or an s3:// prefix.
    output
        The directory or s3:// prefix that receives the files written to {out}.
    keep_folders
        Reproduce the items' directory structure in the output.
    null
        The items end in NUL bytes, as from find -print0.
    input
        One or more other files that the command uses, to transfer to other machines.
    task_cores
        The number of cores that one command uses.
    task_memory
        The memory that one command needs, such as 4GB.
    task_gpus
        The number of GPUs that one command uses exclusively.
    """
    from spits.adapters.commands.items import read_items
    from spits.adapters.commands.job import Exec

    job = Exec(read_items(each, null), command, output, input or (), keep_folders)
    job.task_cores, job.task_memory, job.task_gpus = task_cores, task_memory, task_gpus
    if os.path.isfile(each) and not each.startswith("/dev/"):
        declare_paths(job, [Input(each).absolute()])
    return job
