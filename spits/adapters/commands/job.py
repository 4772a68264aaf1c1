"""The job behind `spits exec`."""

import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import msgspec

from spits.adapters.commands.items import create_remote_store, is_url
from spits.adapters.commands.output_writer import OutputFiles, OutputWriter
from spits.adapters.commands.placeholders import get_basename, get_item_value, strip_extension
from spits.adapters.commands.subprocess_runner import run_command
from spits.adapters.commands.template import CommandTemplate
from spits.bundling.cache import lock_cache_entry
from spits.error_info import capture_error
from spits.errors import FailureWithOutputError, JobFailed, UsageError
from spits.job import Job, count, declare_paths
from spits.paths import Input, Output, is_in_workspace, locate

ExecTask = str | tuple[int, str]
"""An item, or its 1-based number and the item if the command has {#}."""

ExecResult = tuple[bytes, bytes, OutputFiles] | bytes | None
"""A command's stdout, stderr and output files; or, if it has only stdout, that or None."""


class Exec(Job):
    """Runs a command for each item, and prints the commands' output in the order of the items."""

    ordered = True
    _commits_past_failures = True
    _state_directory: Path | None = None

    def __init__(
        self,
        items: Sequence[str],
        command: Sequence[str],
        output: str | None,
        inputs: Sequence[str],
        keep_directories: bool,
    ) -> None:
        self._template = template = CommandTemplate(command)
        self._cwd = os.getcwd()
        # Compressed, because every slot receives a copy.
        self._compressed_items = zlib.compress(os.fsencode("\0".join(items)), 1)
        self._base_directory = _find_common_directory(items) if keep_directories else None
        if ("out" in template.placeholder_names) != (output is not None):
            raise UsageError(
                "{out} and --output must be used together: the files that the command writes to "
                "{out} are published in --output."
            )
        if template.shell_script_placeholders or template.interpreter_script_placeholders:
            for task in self.tasks():
                template.validate_values(self._get_item_values(task))
        self._output_writer = None
        if output is not None:
            self._output_writer = OutputWriter(self._declare_output(output), items)
            self._reject_name_collisions(self._output_writer)
        self._delivered_paths = list(dict.fromkeys([*inputs, *template.list_local_programs()]))
        self._executable_inputs = [str(Path(self._cwd, path)) for path in self._delivered_paths]
        reads_items = "in" in template.placeholder_names
        input_items = items if reads_items else ()
        local_items = [item for item in input_items if not is_url(item)]
        input_paths = (*self._delivered_paths, *local_items)
        declare_paths(self, (Input(self._cwd, path) for path in input_paths))
        self.unit = "bytes" if reads_items else "tasks"
        self.urls_read = sorted({url.rpartition("/")[0] for url in filter(is_url, input_items)})
        self.urls_written = [output] if output and is_url(output) else []

    def tasks(self) -> Sequence[ExecTask]:
        joined_items = os.fsdecode(zlib.decompress(self._compressed_items))
        items = joined_items.split("\0") if joined_items else []
        return list(enumerate(items, 1)) if "#" in self._template.placeholder_names else items

    def setup_worker(self) -> None:
        local_paths = {word: self._locate_path(word) for word in self._delivered_paths}
        replacements = {word: str(path) for word, path in local_paths.items()}
        template = self._template.replace_words(replacements)
        program = self._template.words[0]
        program_path = local_paths.get(program)
        if program_path and (
            program_path != Path(self._cwd, program) or is_in_workspace(program_path)
        ):
            program_path.chmod(0o700)  # delivery does not preserve the file mode
        if "{" not in program and not shutil.which(template.words[0]):
            raise UsageError(f"{program}: no such command, or it is not executable.")
        self._template = template
        self._environment = dict(os.environb)
        self._remote_store = create_remote_store() if self.urls_read or self.urls_written else None
        self._scratch_directory = None
        if self._output_writer:
            self._scratch_directory = self._output_writer.find_scratch_directory()
        if self._scratch_directory is None and (self._output_writer or self.urls_read):
            with lock_cache_entry("scratch") as cache_directory:
                self._scratch_directory = cache_directory

    def work(self, task: ExecTask) -> ExecResult:
        if self._scratch_directory is None:
            stdout, stderr, output_files = self._run_attempt(task, None)
        else:
            with tempfile.TemporaryDirectory(
                dir=self._scratch_directory, ignore_cleanup_errors=True
            ) as attempt_directory:
                stdout, stderr, output_files = self._run_attempt(task, Path(attempt_directory))
        return (stdout, stderr, output_files) if stderr or output_files else stdout or None

    def begin(self) -> None:
        if self._output_writer:
            self._output_writer.open(self._state_directory)

    def commit(self, task: ExecTask, result: ExecResult) -> None:
        if not isinstance(result, tuple):
            result = (result or b"", b"", {})
        stdout, stderr, output_files = result
        _write_streams(stdout, stderr)
        if self._output_writer:
            self._output_writer.commit_outputs(_format_task(task), output_files)

    def finish(self) -> None:
        if self._output_writer:
            self._output_writer.close()

    def _set_state_directory(self, directory: str | None) -> None:
        self._state_directory = Path(directory).absolute() if directory else None

    def _commit_failure(self, output: bytes) -> None:
        _write_streams(*msgspec.msgpack.decode(output))

    def _get_task_ids_by_input(self) -> dict[str, list[int]]:
        readers: dict[str, list[int]] = {}
        if "in" in self._template.placeholder_names:
            for index, task in enumerate(self.tasks()):
                readers.setdefault(str(Path(self._cwd, _get_item(task))), []).append(index)
        return readers

    def _get_item_values(self, task: ExecTask) -> dict[str, str]:
        """Return the values of the command's placeholders, except {in} and {out}."""
        item = _get_item(task)
        values = {"": item}
        for name in self._template.placeholder_names - {"", "#", "in", "out"}:
            values[name] = get_item_value(name, item)
        if isinstance(task, tuple):
            values["#"] = str(task[0])
        return values

    def _run_attempt(
        self, task: ExecTask, attempt_directory: Path | None
    ) -> tuple[bytes, bytes, OutputFiles]:
        """Fetch the item if the command has {in}, run the command, and publish its outputs."""
        item = _get_item(task)
        values = self._get_item_values(task)
        if "in" in self._template.placeholder_names:
            if is_url(item) and self._remote_store and attempt_directory:
                input_path = attempt_directory / "in" / get_basename(item)
                self._remote_store.download_file(item, input_path)
            else:
                input_path = self._locate_path(item)
            values["in"] = str(input_path)
            input_paths = (input_path, *input_path.rglob("*"))
            count(sum(path.stat().st_size for path in input_paths if path.is_file()))
        if self._output_writer and attempt_directory:
            output_path = attempt_directory / "out" / self._get_output_name(item)
            directory = output_path if self._template.is_output_directory else output_path.parent
            directory.mkdir(parents=True)
            values["out"] = str(output_path)
        command = self._template.fill_placeholders(values)
        stdout, stderr, error_message = run_command(command, self._environment)
        output_files: OutputFiles = {}
        if error_message is None and self._output_writer and attempt_directory:
            try:
                output_files = self._output_writer.publish_outputs(
                    attempt_directory / "out", self._remote_store, _format_task(task)
                )
            except Exception as error:
                error_message = capture_error(error, "The output cannot be published").summary
        if error_message is not None:
            output = msgspec.msgpack.encode((stdout, stderr)) if stdout or stderr else b""
            raise FailureWithOutputError(error_message, output)
        return stdout, stderr, output_files

    def _get_output_name(self, item: str) -> Path:
        """Return the value of {out}, relative to the output location."""
        if self._base_directory is None:
            name = get_basename(item)
        else:
            name = os.path.relpath(os.path.join(self._cwd, item), self._base_directory)
        if self._template.is_output_directory:
            return Path(name).parent
        return Path(strip_extension(name) if self._template.has_output_suffix else name)

    def _reject_name_collisions(self, output_writer: OutputWriter) -> None:
        """Reject, before any command runs, the name collisions that the arguments predict."""
        template = self._template
        owners: dict[Path, str] = {}
        for task in self.tasks():
            item, owner = _get_item(task), _format_task(task)
            name = self._get_output_name(item)
            if not template.is_output_directory and name.name in ("", ".."):
                raise UsageError(f"The item {item!r} has no basename to name its output after.")
            suffix = template.fill_output_suffix(self._get_item_values(task))
            if suffix is not None:
                name = Path(f"{name}{suffix}")
            elif template.is_output_directory:
                if "stem" not in template.placeholder_names or "#" in template.placeholder_names:
                    return
                name /= strip_extension(get_basename(item))
            elif not template.has_output_suffix:
                output_writer.raise_if_overwrites_input(str(name))
            if (first_owner := owners.setdefault(name, owner)) != owner:
                raise UsageError(
                    f"The items {first_owner} and {owner} would both write {name}. Rename one, "
                    "number the outputs as in {out}/{#}-{/}, or, if the items are in different "
                    "directories, pass --keep-folders."
                )

    def _declare_output(self, output: str) -> Path | str:
        if is_url(output):
            return output.rstrip("/")
        path = Output(output).expanduser().absolute()
        if path.exists() and not path.is_dir():
            raise UsageError(f"--output: {output} is not a directory.")
        declare_paths(self, [path])
        return path

    def _locate_path(self, path: str) -> Path:
        return locate(os.path.join(self._cwd, path))


def _get_item(task: ExecTask) -> str:
    return task if isinstance(task, str) else task[1]


def _format_task(task: ExecTask) -> str:
    """Return the text that identifies a task as the owner of its outputs, also in errors."""
    return repr(task) if isinstance(task, str) else f"{task[1]!r} (number {task[0]})"


def _write_streams(stdout: bytes, stderr: bytes) -> None:
    """Write without a buffer, which would be flushed again at exit after a broken pipe."""
    for stream, content in ((sys.stdout, stdout), (sys.stderr, stderr)):
        remaining = memoryview(content)
        try:
            while remaining:
                remaining = remaining[os.write(stream.fileno(), remaining) :]
        except BrokenPipeError:
            raise JobFailed(f"The pipe on {stream.name} was closed by its reader.") from None


def _find_common_directory(items: Sequence[str]) -> str:
    directories = [os.path.dirname(os.path.abspath(item)) for item in items]
    return os.path.commonpath(directories) if directories else "/"
