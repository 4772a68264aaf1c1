"""Starting `spits exec` from tests, and reading its output files."""

from pathlib import Path


def start_exec(sandbox, items, *command, options=(), workers=2):
    Path("list").write_text("".join(f"{item}\n" for item in items))
    common_options = ("--each", "list", "--dir", "run", "--workers", workers)
    return sandbox.start_spits("exec", *common_options, *options, "--", *command)


def build_shell_command(script, *arguments):
    """Return a command that runs `script` with `arguments`, or with the item as $1."""
    return ("sh", "-c", script, "sh", *(arguments or ["{}"]))


def read_tree(directory):
    """Return the text of each file under `directory`, by relative path."""
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_text() for path in paths}
