"""Stubs of the programs with which an instance downloads and installs its software.

They write only inside the instance's directory. Usage: python program_stubs.py PROGRAM ARGUMENT...
"""

import os
import sys
from pathlib import Path


def run_aws(*arguments):
    from urllib.request import Request, urlopen

    *_, source, target = arguments
    url = (source if source.startswith("s3:") else target).removeprefix("s3:/")
    headers = {
        "Authorization": f"AWS4-HMAC-SHA256 Credential={os.environ['AWS_ACCESS_KEY_ID']}/1/"
        "us-east-1/s3/aws4_request",
        "Content-Type": "text/plain",
    }
    content, method = (sys.stdin.buffer.read(), "PUT") if source == "-" else (None, "GET")
    request = Request(os.environ["AWS_ENDPOINT_URL"] + url, content, headers, method=method)
    with urlopen(request) as response:
        if content is None:
            Path(target).write_bytes(response.read())


def run_mount(*arguments):
    Path(arguments[-1]).rmdir()
    Path(arguments[-1]).symlink_to(Path(os.environ["TEST_EFS"], arguments[-2].partition(".")[0]))


def run_dnf(*_):
    pass


def run_uv(*arguments):
    """Symlink only the requested packages, so that importing any other one fails."""
    if arguments[0] == "venv":
        import venv

        assert arguments[-2] == "{}.{}".format(*sys.version_info)
        return venv.create(arguments[-1], symlinks=True)
    [site_packages] = Path(os.environ["VIRTUAL_ENV"]).glob("lib/*/site-packages")
    if "--no-deps" in arguments:
        import zipfile

        return zipfile.ZipFile(arguments[-1]).extractall(site_packages)
    from importlib import metadata

    from packaging.requirements import Requirement

    pending = [*map(Requirement, Path(arguments[-3]).read_text().splitlines())]
    visited = set()
    while pending:
        if (name := pending.pop().name) not in visited:
            visited.add(name)
            try:
                distribution = metadata.distribution(name)
            except metadata.PackageNotFoundError:
                sys.exit(f"error: {name} was not found in the package registry")
            record_lines = distribution.read_text("RECORD").split()
            top_level_names = {line.split("/")[0].split(",")[0] for line in record_lines}
            for top_level_name in top_level_names - {"..", "__pycache__"}:
                if not (site_packages / top_level_name).is_symlink():
                    (site_packages / top_level_name).symlink_to(
                        distribution.locate_file(top_level_name)
                    )
            for dependency in map(Requirement, distribution.requires or ()):
                if not dependency.marker or dependency.marker.evaluate({"extra": ""}):
                    pending.append(dependency)
    return None


if __name__ == "__main__":
    globals()[f"run_{sys.argv[1]}"](*sys.argv[2:])
