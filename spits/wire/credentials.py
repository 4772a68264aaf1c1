"""CURVE key pairs, and the credentials with which a Worker or Committer joins a run."""

from pathlib import Path

import msgspec
import zmq
from msgspec import Struct
from zmq.utils import z85

from spits.errors import UsageError
from spits.processes import InterpreterOptions
from spits.task_resources import ResourceRequirements
from spits.wire.messages import SocketAddress


class KeyPair(Struct, frozen=True, forbid_unknown_fields=True):
    public: str
    secret: str

    def __post_init__(self) -> None:
        validate_key(self.public)
        validate_key(self.secret)

    def __repr__(self) -> str:
        return f"KeyPair({self.public!r})"


def generate_key_pair() -> KeyPair:
    public, secret = zmq.curve_keypair()
    return KeyPair(public.decode(), secret.decode())


def validate_key(key: str) -> None:
    if len(key) != 40 or not set(key.encode()) <= set(z85.Z85CHARS):
        raise ValueError("a key must be 40 characters of Z85")


_STORED_KEYS = {"run_id": "run", "client_key": "member", "requirements": "needs"}


class JoinCredentials(Struct, frozen=True, forbid_unknown_fields=True, rename=_STORED_KEYS):
    """The content of join.json, which grants code execution on every host of the run."""

    run_id: str
    host: str
    port: int
    manager_key: str
    client_key: KeyPair
    requirements: ResourceRequirements = ResourceRequirements()
    interpreter: InterpreterOptions = InterpreterOptions()

    def __post_init__(self) -> None:
        validate_key(self.manager_key)

    @property
    def manager_address(self) -> SocketAddress:
        return build_tcp_address(self.host, self.port, self.manager_key)


def read_join_credentials(path: Path) -> JoinCredentials:
    try:
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=JoinCredentials)
    except OSError as error:
        raise UsageError(
            f"{path}: {error.strerror}. Pass the join.json from the run directory."
        ) from None
    except ValueError as error:
        raise UsageError(f"{path} is not a run's join.json: {error}.") from None


def build_tcp_address(host: str, port: int | str, public_key: str) -> SocketAddress:
    return SocketAddress(
        f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}", public_key
    )
