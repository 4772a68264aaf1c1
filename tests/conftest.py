import logging
import os

import pytest
from hypothesis import settings

from tests.processes import Sandbox

# No test may reach AWS: one that omits the mock connects to a closed loopback port.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    no_proxy="127.0.0.1,localhost",
)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process compiles the sources again
settings.register_profile("quick", derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def restore_logger():
    """Restore the "spits" logger, which a command called in this process reconfigures."""
    logger = logging.getLogger("spits")
    handlers, propagate, level = logger.handlers[:], logger.propagate, logger.level
    yield
    logger.handlers, logger.propagate = handlers, propagate
    logger.setLevel(level)


@pytest.fixture
def sandbox(tmp_path, monkeypatch):
    """Isolate the working, cache and temporary directories, and fail the test on any leak."""
    sandbox = Sandbox(tmp_path, monkeypatch)
    try:
        yield sandbox
        sandbox.assert_no_leaks()
    finally:
        sandbox.kill_all()


@pytest.fixture(scope="session")
def aws_server():
    pytest.importorskip("moto")
    from tests.optimizer.aws_mock import AwsMock

    server = AwsMock()
    yield server
    server.close()


@pytest.fixture
def aws(aws_server, monkeypatch):
    """Point this process and its children at an empty mock AWS account on loopback."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", aws_server.url)
    aws_server.reset()
    return aws_server
