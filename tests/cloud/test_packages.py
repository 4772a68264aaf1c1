import json
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from msgspec.structs import replace
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from spits import UsageError
from spits.bundling.builder import build_bundle
from spits_apps.pi import Pi
from spits_infra.client.packages import (
    _AGENT_DEPENDENCIES,
    _resolve_pins,
    build_requirements_files,
    build_spits_wheel,
)

IMPORT_ALL_SCRIPT = """
import json, sys
preloaded = set(sys.modules)
import spits.cli.main, spits.committer.process, spits.launch.attempt, spits.worker.slot_main
import spits.adapters.commands.job, spits_infra.agent.head, spits_infra.agent.worker
import spits_infra.agent.launcher
print(json.dumps([name for name in sys.modules if name not in preloaded and "." not in name]))
"""

REBUILD_WHEEL_SCRIPT = """
from spits_infra.client import packages
with open("../second.whl", "wb") as file:
    file.write(packages.build_spits_wheel()[1])
print(packages.__file__)
"""


def build_requirement_lines(tmp_path, imports, requirements=None, has_custom_setup=False):
    """Return the lines of each requirements file of a job that imports the modules `imports`."""
    bundle = replace(build_bundle(Pi(), None)[0], imports=imports, sources=[])
    requirements_path = None
    if requirements is not None:
        requirements_path = tmp_path / "requirements.txt"
        requirements_path.write_bytes(requirements.encode())
    files = build_requirements_files(bundle, requirements_path, has_custom_setup)
    return {name: content.decode().splitlines() for name, content in files.items()}


@pytest.mark.long
def test_agent_dependencies_cover_imports_of_agent_and_roles(sandbox):
    distributions_by_module = metadata.packages_distributions()
    modules = json.loads(sandbox.start_python("-c", IMPORT_ALL_SCRIPT).assert_exit_status().out)
    imported = {
        canonicalize_name(distributions_by_module[module][0])
        for module in modules
        if module in distributions_by_module
    }
    declared = {canonicalize_name(Requirement(line).name) for line in metadata.requires("spits")}
    installed = _resolve_pins(map(Requirement, _AGENT_DEPENDENCIES))
    assert "pyzmq" in imported and imported & declared <= set(installed)


def test_each_role_installs_its_imports_in_client_versions(tmp_path):
    minimal = build_requirement_lines(tmp_path, ["math", "spits"])
    assert minimal["head.txt"] == minimal["worker.txt"] == []
    ncrs = build_requirement_lines(tmp_path, ["spits_apps.ncrs.job"])
    assert set(ncrs["head.txt"]) - set(ncrs["worker.txt"]) == {"matplotlib"}
    assert f"numba=={metadata.version('numba')}" in ncrs["constraints.txt"]
    # This app imports SciPy only through spits.confidence_intervals.
    assert "scipy" in build_requirement_lines(tmp_path, ["spits_apps.datacenter.jobs"])["head.txt"]
    assert "matplotlib" in build_requirement_lines(tmp_path, ["matplotlib.pyplot"])["worker.txt"]


def test_undeclared_package_is_never_installed(tmp_path):
    with pytest.raises(UsageError, match="imports hypothesis, which it does not declare"):
        build_requirement_lines(tmp_path, ["hypothesis.strategies"])
    lines = build_requirement_lines(tmp_path, ["hypothesis"], has_custom_setup=True)
    assert lines["worker.txt"] == []


@pytest.mark.long
def test_requirements_file_with_bom_comments_hashes_and_local_paths(tmp_path):
    text = (
        "\ufeff# mine\r\n\r\nHypothesis >=6  # why\r\nSPITS\r\nnumpy<1 \\\r\n --hash=sha256:00\r\n"
    )
    lines = build_requirement_lines(tmp_path, ["hypothesis"], text)
    assert [line.split()[0] for line in lines["worker.txt"]] == ["Hypothesis", "numpy<1"]
    assert f"hypothesis=={metadata.version('hypothesis')}" in lines["constraints.txt"]
    assert not [line for line in lines["constraints.txt"] if line.startswith("numpy")]
    for line in ("-e .", "-r other.txt", "./wheels/a.whl", "a @ file:///home/a"):
        with pytest.raises(UsageError, match="not a package that an instance can install"):
            build_requirement_lines(tmp_path, [], line)


def test_wheel_contains_data_files_and_rebuilds_identically_when_installed(sandbox):
    Path("first.whl").write_bytes(build_spits_wheel()[1])
    with zipfile.ZipFile("first.whl") as wheel:
        wheel.extractall("site")
    assert Path("site/spits_infra/aws/templates/boot.sh").exists()
    assert not list(Path().rglob("*.pyc"))
    command = sandbox.start_python("-c", REBUILD_WHEEL_SCRIPT, cwd="site").assert_exit_status()
    assert Path("site").absolute() in Path(command.out).parents
    assert Path("second.whl").read_bytes() == Path("first.whl").read_bytes()
