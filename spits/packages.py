"""The error for a third-party package that is not installed. Any package may import this."""

import sys

from spits.errors import UsageError

_MAX_PYTHON = {"segyio": (3, 14), "ray[client]": (3, 14)}
"""The latest Python that each package has a build for, as in the markers of pyproject.toml."""


def build_missing_package_error(
    feature: str, package: str, *, extra: str | None = None
) -> UsageError:
    """Return an error with the command that installs `package`, which `feature` needs.

    `extra` is the extra of SPITS that includes `package`, unless it is a required dependency.
    """
    running_python = sys.version_info[:2]
    max_python = _MAX_PYTHON.get(package, running_python)
    if running_python <= max_python:
        return UsageError(f"{feature} needs a package: pip install '{package}'")
    running, supported = ("{}.{}".format(*version) for version in (running_python, max_python))
    environment = f".venv-{supported}"
    requirement = f"'.[{extra}]'" if extra else "."
    return UsageError(
        f"{feature} needs {package}, which has no build for Python {running}. To install SPITS on "
        f"Python {supported}, run this in a checkout of SPITS (`pip install uv` provides uv):\n\n"
        f"    uv venv --allow-existing --python {supported} {environment} && "
        f". {environment}/bin/activate && uv pip install {requirement}"
    )
