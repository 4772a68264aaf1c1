"""Connects to a Dask or Ray cluster by URL, and wraps it as an executor."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from typing import Any

from spits.error_info import capture_error
from spits.errors import UsageError
from spits.packages import build_missing_package_error
from spits.settings import MAX_SLOTS
from spits.task_resources import ResourceRequirements

_CONNECT_TIMEOUT_SECONDS = 10
_MAX_RAY_CONNECT_ATTEMPTS = 5


class _ClusterExecutor(Executor):
    def __init__(self, submit: Callable[..., Future[Any]], slot_count: float) -> None:
        self.submit = submit  # type: ignore[method-assign]
        self._max_workers = min(int(slot_count), MAX_SLOTS)


@contextlib.contextmanager
def connect_cluster(url: str, requirements: ResourceRequirements) -> Iterator[Executor]:
    scheme, _, address = url.rstrip("/").partition("://")
    module_name, connect = {"dask": ("distributed", _connect_dask), "ray": ("ray", _connect_ray)}[
        scheme
    ]
    try:
        library = importlib.import_module(module_name)
    except ImportError:
        package = {"dask": "dask[distributed]", "ray": "ray[client]"}[scheme]
        raise build_missing_package_error(url, package, extra=scheme) from None
    with contextlib.ExitStack() as cleanup:
        try:
            cluster = connect(library, address, requirements, cleanup)
        except (OSError, RuntimeError, ValueError) as error:
            raise UsageError(f"Cannot use {url}. {capture_error(error).summary}") from None
        yield cluster


def _connect_dask(
    distributed: Any,
    address: str,
    requirements: ResourceRequirements,
    cleanup: contextlib.ExitStack,
) -> _ClusterExecutor:
    client = distributed.Client(
        f"tcp://{address}", timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False
    )
    cleanup.enter_context(client)
    thread_count = sum(client.nthreads().values())
    return _ClusterExecutor(
        client.get_executor(pure=False).submit, thread_count // requirements.cores
    )


def _open_ray_session(ray: Any, url: str) -> Any:
    """Retry, because the server that Ray forks for a client sometimes crashes (ray#63202)."""
    for _ in range(_MAX_RAY_CONNECT_ATTEMPTS - 1):
        with contextlib.suppress(ConnectionAbortedError):
            return ray.init(url)
    return ray.init(url)


def _connect_ray(
    ray: Any, address: str, requirements: ResourceRequirements, cleanup: contextlib.ExitStack
) -> _ClusterExecutor:
    cleanup.enter_context(_open_ray_session(ray, f"ray://{address}"))
    required_amounts = {
        "CPU": requirements.cores,
        "GPU": requirements.min_gpu_count,
        "memory": requirements.memory,
    }
    options = {
        "num_cpus": requirements.cores,
        "num_gpus": requirements.min_gpu_count,
        "memory": requirements.memory or None,
    }
    # SPITS counts and retries crashes itself. By default Ray also exits after each GPU task.
    remote_call = ray.remote(max_retries=0, max_calls=0, **options)(
        lambda function, request: function(request)
    )
    available_amounts = ray.cluster_resources()
    slot_count = min(
        available_amounts.get(name, 0) // amount
        for name, amount in required_amounts.items()
        if amount
    )
    return _ClusterExecutor(
        lambda function, request: remote_call.remote(function, request).future(), slot_count
    )
