"""What instances install: the requirements of each role, pinned versions, and SPITS's own wheel."""

import base64
import hashlib
import logging
import re
import tomllib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from spits.bundling.bundle import Bundle
from spits.bundling.sources import list_imports
from spits.decoding import read_text
from spits.errors import UsageError
from spits_lambda.packaging import build_zip_archive, read_package_files

_AGENT_DEPENDENCIES = (
    "boto3",
    "cloudpickle",
    "cyclopts",
    "msgspec",
    "psutil",
    "pyzmq",
    "rich",
    "zlib-ng",
)
_INDEX_OPTIONS = ("-i", "--index-url", "--extra-index-url", "--only-binary", "--no-binary")
_LINUX_MARKERS = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}
_WHEEL_PACKAGES = ("spits", "spits_apps", "spits_infra", "spits_lambda", "spits_optimizer")
_WHEEL_METADATA = "Wheel-Version: 1.0\nGenerator: spits\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
_log = logging.getLogger("spits")


def build_requirements_files(
    bundle: Bundle,
    requirements_path: Path | None,
    has_custom_setup: bool,
    script_path: str | None = None,
) -> dict[str, bytes]:
    """Return the requirements and constraints files of the instances, by file name.

    `has_custom_setup` means that `image` or `setup` may provide packages, so an undeclared import
    causes only a warning.
    """
    declared_lines, declared = _read_declared_requirements(requirements_path, script_path)
    distributions_by_module = metadata.packages_distributions()

    def get_distributions(modules: Iterable[str]) -> set[str]:
        return {
            canonicalize_name(name)
            for module in modules
            for name in distributions_by_module.get(module, ())
        }

    # Only SPITS's own dependencies are installed without a declaration: any other name may belong
    # to an unrelated project on PyPI.
    spits_dependencies = set(_resolve_pins([Requirement("spits")])) - {"spits"}
    job_modules, app_modules = _find_imported_modules(bundle)
    job_distributions = get_distributions(job_modules)
    imported_distributions = job_distributions | get_distributions(app_modules)
    head_packages = (imported_distributions & spits_dependencies) - set(_AGENT_DEPENDENCIES)
    worker_packages = set(head_packages)
    if "matplotlib" not in job_distributions:
        worker_packages.discard("matplotlib")  # the apps plot only in finish(), on the head
    pins = _resolve_pins([*map(Requirement, (*_AGENT_DEPENDENCIES, *head_packages)), *declared])

    installed = {"spits", *pins, *(canonicalize_name(requirement.name) for requirement in declared)}
    undeclared = set()
    for module in job_modules:
        providers = get_distributions([module])
        if providers and providers.isdisjoint(installed):
            undeclared.add(min(providers))
    if undeclared:
        message = f"The job imports {', '.join(sorted(undeclared))}, which it does not declare"
        if not (declared_lines or requirements_path or has_custom_setup):
            raise UsageError(
                f"{message}, so the instances would lack it. List the job's packages in a file set "
                'as requirements = "requirements.txt", or in a `# /// script` block of the job.'
            )
        _log.warning("%s as a requirement.", message)

    lines_by_file = {
        "agent.txt": _AGENT_DEPENDENCIES,
        "head.txt": [*declared_lines, *sorted(head_packages)],
        "worker.txt": [*declared_lines, *sorted(worker_packages)],
        "constraints.txt": [f"{name}=={pin}" for name, pin in sorted(pins.items()) if pin],
    }
    return {
        file_name: "".join(f"{line}\n" for line in lines).encode()
        for file_name, lines in lines_by_file.items()
    }


def build_spits_wheel() -> tuple[str, bytes]:
    """Return the file name and content of a wheel of the running SPITS, which is on no index."""
    distribution = metadata.distribution("spits")
    stem = f"spits-{distribution.version}"
    files: dict[str, bytes] = {}
    for package in _WHEEL_PACKAGES:
        files |= read_package_files(package, ["**/*"])
    for name in ("METADATA", "entry_points.txt"):
        files[f"{stem}.dist-info/{name}"] = (distribution.read_text(name) or "").encode()
    files[f"{stem}.dist-info/WHEEL"] = _WHEEL_METADATA.encode()
    record_name = f"{stem}.dist-info/RECORD"
    record_lines = [
        f"{name},sha256={_compute_record_digest(content)},{len(content)}\n"
        for name, content in sorted(files.items())
    ]
    files[record_name] = "".join([*record_lines, f"{record_name},,\n"]).encode()
    return f"{stem}-py3-none-any.whl", build_zip_archive(files)


def _compute_record_digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")


def _read_declared_requirements(
    requirements_path: Path | None, script_path: str | None
) -> tuple[list[str], list[Requirement]]:
    """Return the lines to install from, index options included, and the parsed requirements."""
    entries = []
    if requirements_path:
        text = read_text(requirements_path)
        entries += [(str(requirements_path), line) for line in _iter_logical_lines(text)]
    if script_path and Path(script_path).is_file():
        entries += [(script_path, line) for line in _read_inline_dependencies(Path(script_path))]
    lines, requirements = [], []
    for source_path, line in entries:
        if re.split(r"[ =]", line)[0] in _INDEX_OPTIONS:
            lines.append(line)
            continue
        try:
            requirement = Requirement(re.split(r"\s+--hash", line)[0])
        except InvalidRequirement:
            requirement = None
        if requirement is None or (requirement.url or "").startswith("file:"):
            raise UsageError(
                f"{source_path}: {line[:100]!r} is not a package that an instance can install. "
                "Specify a name, optionally with a version or a URL."
            )
        if canonicalize_name(requirement.name) != "spits":
            lines.append(line)
            requirements.append(requirement)
    return lines, requirements


def _iter_logical_lines(text: str) -> Iterator[str]:
    """Yield the nonblank lines of a requirements file, joined at continuations, less comments."""
    for line in text.replace("\\\n", " ").splitlines():
        if line := re.sub(r"(^|\s)#.*", "", line).strip():
            yield line


def _read_inline_dependencies(script_path: Path) -> list[str]:
    """Return the dependencies in the script's inline metadata (PEP 723)."""
    source = script_path.read_text(encoding="utf-8-sig", errors="replace")
    if not (block := re.search(r"^# /// script\s*\n((?:#.*\n)*?)# ///\s*$", source, re.MULTILINE)):
        return []
    try:
        dependencies = tomllib.loads(re.sub(r"(?m)^# ?", "", block[1])).get("dependencies", [])
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{script_path}: its `# /// script` block is not TOML: {error}.") from None
    if not (isinstance(dependencies, list) and all(isinstance(line, str) for line in dependencies)):
        raise UsageError(f"{script_path}: dependencies must be a list of strings.")
    return dependencies


def _find_imported_modules(bundle: Bundle) -> tuple[set[str], set[str]]:
    """Return the top-level modules that the job's code imports, and those that its apps import."""
    sources_by_module = defaultdict(list)
    for root in bundle.sources:
        for file_name, source in root.files.items():
            sources_by_module[file_name.partition("/")[0].removesuffix(".py")].append(source)
    pending = list(bundle.imports)
    if bundle.job_file:
        pending.append(Path(bundle.job_file.path).stem)
    job_modules, app_modules, visited = set[str](), set[str](), set[str]()
    while pending:
        top_level, _, submodule = pending.pop().partition(".")
        app = submodule.partition(".")[0] if top_level == "spits_apps" else ""
        scope = f"{top_level}.{app}"
        if scope in visited:
            continue
        visited.add(scope)
        if app:
            app_files = read_package_files(top_level, [f"{app}.py", f"{app}/**/*.py"])
            imports = list_imports(app_files.values())
            # Modules that the apps share with the optimizer, such as spits.confidence_intervals.
            names = {module.split(".")[1] for module in imports if module.startswith("spits.")}
            shared_files = read_package_files("spits", [f"{name}.py" for name in sorted(names)])
            imports |= list_imports(shared_files.values())
            app_modules |= {module.partition(".")[0] for module in imports}
            pending += [module for module in imports if module.startswith(top_level)]
        elif top_level in sources_by_module:
            pending += list_imports(sources_by_module[top_level])
        else:
            job_modules.add(top_level)
    return job_modules, app_modules


def _resolve_pins(requirements: Iterable[Requirement]) -> dict[str, str | None]:
    """Map each transitive dependency to its version on the client, so that pickles are compatible.

    The version is None if the package is not from an index, or the job requires another version.
    """
    pins: dict[str, str | None] = {}
    pending, visited = list(requirements), set[str]()
    while pending:
        requirement = pending.pop()
        if str(requirement) in visited:
            continue
        visited.add(str(requirement))
        name = canonicalize_name(requirement.name)
        try:
            installed = metadata.distribution(name)
        except metadata.PackageNotFoundError:
            continue
        if requirement.url or not requirement.specifier.contains(
            installed.version, prereleases=True
        ):
            pins[name] = None
            continue
        is_from_index = not installed.read_text("direct_url.json")
        has_conflict = name in pins and pins[name] is None
        can_pin = is_from_index and not has_conflict
        pins[name] = Version(installed.version).public if can_pin else None
        environments = [{**_LINUX_MARKERS, "extra": extra} for extra in ("", *requirement.extras)]
        for dependency in map(Requirement, installed.requires or ()):
            if dependency.marker is None or any(map(dependency.marker.evaluate, environments)):
                pending.append(dependency)
    return pins
