"""`spits lambda-zip`: packages the Lambda's code, which is pure Python for any architecture."""

import io
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from spits.report import Report

_HANDLER = "spits_lambda.handler.handler"
_CONTENT = {
    "spits": [
        "__init__.py",
        "adapters/__init__.py",
        "adapters/joblib_hook.py",
        "decoding.py",
        "errors.py",
        "formats.py",
        "throughput.py",
        "units.py",
    ],
    "spits_lambda": ["**/*.py"],
    "spits_optimizer": ["**/*.py"],
}
_EXCLUDED_PREFIXES = (
    "spits_lambda/packaging.py",
    "spits_optimizer/cli.py",
    "spits_optimizer/estimate/",
    "spits_optimizer/report/",
    "spits_optimizer/service/",
    "spits_optimizer/simulator/",
)


def read_package_files(package: str, patterns: Iterable[str]) -> dict[str, bytes]:
    """Read the files of the importable `package` that match `patterns`, by archive path."""
    spec = find_spec(package)
    assert spec and spec.origin
    package_directory = Path(spec.origin).parent
    return {
        f"{package}/{file.relative_to(package_directory).as_posix()}": file.read_bytes()
        for pattern in patterns
        for file in package_directory.glob(pattern)
        if file.is_file() and "__pycache__" not in file.parts
    }


def build_zip_archive(files: Mapping[str, bytes]) -> bytes:
    import zipfile

    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name in sorted(files):
            zip_info = zipfile.ZipInfo(name)  # The default timestamp keeps the zip reproducible.
            zip_info.external_attr = 0o100644 << 16  # Lambda reads the files as another user.
            archive.writestr(zip_info, files[name], zipfile.ZIP_DEFLATED)
    return stream.getvalue()


def build_lambda_zip() -> bytes:
    files = {
        name: content
        for package, patterns in _CONTENT.items()
        for name, content in read_package_files(package, patterns).items()
        if not name.startswith(_EXCLUDED_PREFIXES)
    }
    return build_zip_archive(files)


def write_lambda_zip(
    *, output: Annotated[Path, Parameter(alias="-o")] = Path("spits-lambda.zip"), json: bool = False
) -> None:
    """Build the optimizer's zip for AWS Lambda.

    Parameters
    ----------
    output
        The file to write.
    json
        Print one JSON document.
    """
    output.parent.mkdir(parents=True, exist_ok=True)
    size_bytes = output.write_bytes(build_lambda_zip())
    document = {"output": str(output), "bytes": size_bytes, "handler": _HANDLER}
    Report(f"{output}: {size_bytes:,} bytes; the handler is {_HANDLER}", document).show(json)
