"""Print the Markdown reference of every `spits` command, including those from entry points."""

from importlib.metadata import entry_points

from cyclopts import App

from spits.cli.app import build_app


def propagate_default_parameter(app: App) -> None:
    """Copy `app.default_parameter` to nested commands.

    The parser inherits it, but `generate_docs` does not, and would list `--no-*` flags that the
    parser rejects.
    """
    for name in app:
        if not name.startswith("-"):
            app[name].default_parameter = app[name].default_parameter or app.default_parameter
            propagate_default_parameter(app[name])


def build_command_reference() -> str:
    app = build_app("--help")
    for group in ("spits.jobs", "spits.commands"):
        for name in entry_points(group=group).names:
            if name not in app:
                raise SystemExit(f"The command {name} failed to load; run `make install`.")
    propagate_default_parameter(app)
    _, _, body = app.generate_docs(output_format="markdown").partition("\n")
    return f"# Commands\n{body}"


if __name__ == "__main__":
    print(build_command_reference())
