"""The versions of the installed packages that a job imports, which all Workers must share."""

import os
import sys
from collections.abc import Iterable, Mapping

from spits.errors import UsageError


def find_package_versions(module_names: Iterable[str]) -> dict[str, str]:
    """Return the version of each distribution that provides one of the top-level modules."""
    names = set(module_names) - sys.stdlib_module_names - {"__main__"}
    if not names:
        return {}
    from importlib import metadata

    versions = {name: version for name in sorted(names) if (version := _find_version(name))}
    # The full index is slow, and is needed only for a name such as "sklearn".
    unmatched = [name for name in names - versions.keys() if _is_installed(name)]
    owners = metadata.packages_distributions() if unmatched else {}
    for owner in (owner for name in unmatched for owner in owners.get(name, ())):
        versions[owner] = _find_version(owner) or ""
    return versions


def list_version_changes(expected_versions: Mapping[str, str]) -> list[tuple[str, str, str]]:
    """Return the name, expected and installed version of each package that differs here.

    One that is missing is no difference: the job may not need it here, and else its import fails.
    """
    installed = {name: _find_version(name) for name in expected_versions}
    return [
        (name, expected_versions[name], version)
        for name, version in installed.items()
        if version and version != expected_versions[name]
    ]


def validate_package_versions(expected_versions: Mapping[str, str]) -> None:
    if changes := list_version_changes(expected_versions):
        differences = "; ".join(f"{name} {old}, not {new}" for name, old, new in changes)
        requirements = " ".join(f"{name}=={old}" for name, old, _ in changes)
        raise UsageError(
            f"The run uses other package versions than {os.uname().nodename} has: {differences}. "
            f"Install those of the run there: pip install {requirements}"
        )


def _find_version(distribution_name: str) -> str | None:
    """Return the installed version of a distribution.

    A local label, as in "2.9+cpu", names a build for one kind of host and is dropped.
    """
    from importlib import metadata

    try:
        return metadata.version(distribution_name).partition("+")[0]
    except metadata.PackageNotFoundError:
        return None


def _is_installed(module_name: str) -> bool:
    return any(finder.find_spec(module_name, None) for finder in sys.meta_path)
