"""`spits worker` and `spits committer`: roles that join a run, from this host or another."""

import contextlib
import logging
import math
import os
import socket
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from spits.cli.foreground import INTERRUPTED_EXIT_STATUS, install_interrupt_handlers
from spits.errors import JobFailed, UsageError
from spits.units import format_count, parse_duration

if TYPE_CHECKING:
    from spits.wire.credentials import JoinCredentials

_Address = Annotated[str | None, Parameter(metavar="HOST[:PORT]")]
_ReconnectTimeout = Annotated[str, Parameter(name="--patience", metavar="DURATION")]
_log = logging.getLogger("spits")


def join_as_worker(
    *,
    join: Path,
    slots: int | None = None,
    price: Annotated[float | None, Parameter(metavar="USD_PER_HOUR")] = None,
    dir: Path | None = None,
    manager: _Address = None,
    reconnect_timeout: _ReconnectTimeout = "10m",
) -> int:
    """Join a run as a Worker. On SIGTERM, it finishes its running tasks and exits.

    Parameters
    ----------
    join
        The join.json from the run directory, or a copy of it.
    slots
        The number of concurrent tasks; by default as many as the resources allow.
    price
        This machine's hourly price, used to report units per dollar.
    dir
        The directory for this Worker's status.json; by default under workers/ beside join.json.
    manager
        The Job Manager's address, if it differs from the one in join.json.
    reconnect_timeout
        How long to try to reconnect to a run that is unreachable or was interrupted.
    """
    from spits.settings import MAX_SLOTS, validate_count
    from spits.worker.host_resources import allocate_slots
    from spits.worker.supervisor import WorkerConfig, run_worker

    validate_count("slots", slots, 1, MAX_SLOTS)
    if price is not None and not 0 < price < math.inf:
        raise UsageError(f"price must be more than zero, not {price}.")
    timeout_seconds = _parse_reconnect_timeout(reconnect_timeout)
    if (credentials := _read_credentials(join, manager)) is None:
        return 0
    name = _generate_role_name()
    if dir is None and os.access(join.parent, os.W_OK):
        dir = join.parent / "workers" / name
    config = WorkerConfig(
        name=name,
        manager_address=credentials.manager_address,
        manager_host=credentials.host,
        client_key=credentials.client_key,
        slots=allocate_slots(credentials.requirements, slots),
        restricts_gpus=bool(credentials.requirements.gpus),
        interpreter=credentials.interpreter,
        price=price,
        reconnect_timeout=timeout_seconds,
        status_directory=str(dir.absolute()) if dir else None,
    )
    _log.info(
        "%s is joining %s:%d with %s.",
        name,
        credentials.host,
        credentials.port,
        format_count(len(config.slots), "slot"),
    )
    exit_info = run_worker(config)
    if exit_info.error:
        raise exit_info.error.to_exception()
    _log.info("%s", exit_info.reason)
    return INTERRUPTED_EXIT_STATUS if exit_info.is_interrupted else 0


def join_as_committer(
    *,
    join: Path,
    dir: Path,
    listen: _Address = None,
    manager: _Address = None,
    reconnect_timeout: _ReconnectTimeout = "10m",
) -> int:
    """Be the Committer of a run started with --remote-committer, and write its outputs here.

    Parameters
    ----------
    join
        The join.json from the run directory, or a copy of it.
    dir
        The directory for the journal. Use the same one for all attempts of a run.
    listen
        The address at which Workers on other machines deliver results.
    manager
        The Job Manager's address, if it differs from the one in join.json.
    reconnect_timeout
        How long to try to reconnect to a run that is unreachable or was interrupted.
    """
    from spits.committer.process import RESTART_EXIT_STATUS
    from spits.committer.server import CommitterConfig
    from spits.processes import ChildProcess
    from spits.wire.hosts import LOOPBACK, get_advertised_host, is_loopback, parse_host_and_port

    timeout_seconds = _parse_reconnect_timeout(reconnect_timeout)
    if (credentials := _read_credentials(join, manager)) is None:
        return 0
    if listen is None and not is_loopback(credentials.host):
        raise UsageError(
            f"The run listens on {credentials.host}, so its Workers must reach this Committer "
            "over the network. Give --listen with an address of this machine."
        )
    host, port = parse_host_and_port(listen or LOOPBACK)
    install_interrupt_handlers()
    while True:
        config = CommitterConfig(
            name=_generate_role_name(),
            run_id=credentials.run_id,
            manager_address=credentials.manager_address,
            client_key=credentials.client_key,
            run_directory=str(dir.absolute()),
            file_directory=str(dir.absolute()),
            listen=(host, port),
            host=get_advertised_host(host),
            reconnect_timeout=timeout_seconds,
        )
        child = ChildProcess("spits.committer.process", config, flags=credentials.interpreter.flags)
        child.stop(deadline=math.inf)
        if (exit_status := child.poll() or 0) < 0:
            raise JobFailed(f"The Committer {child.describe_exit()} Start it again to continue.")
        if exit_status != RESTART_EXIT_STATUS:
            return exit_status


def _read_credentials(join: Path, manager: str | None) -> JoinCredentials | None:
    """Read join.json, or return None if it is in the directory of a finished run."""
    import msgspec

    from spits.store.status import read_status
    from spits.wire.credentials import read_join_credentials
    from spits.wire.hosts import parse_host_and_port

    credentials = read_join_credentials(join)
    with contextlib.suppress(UsageError, OSError):
        if (join.parent / "run.json").exists() and read_status(join.parent).state == "done":
            _log.info("The run is already done.")
            return None
    if manager is None:
        return credentials
    host, port = parse_host_and_port(manager)
    return msgspec.structs.replace(credentials, host=host, port=port or credentials.port)


def _parse_reconnect_timeout(text: str) -> float:
    if (seconds := parse_duration(text)) < 2:
        raise UsageError(
            f"--patience must be at least 2s (twice the heartbeat interval); got {text}."
        )
    return seconds


def _generate_role_name() -> str:
    return f"{socket.gethostname()[:100]}-{os.getpid()}-{os.urandom(2).hex()}"
