"""Transfers the bundle and the input files from the Job Manager to other roles."""

import os
import threading
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from spits.bundling.bundle import Bundle
from spits.bundling.cache import get_cache_root, lock_cache_entry
from spits.bundling.fingerprint import compute_fingerprint
from spits.bundling.input_changes import InputChangeDetector
from spits.bundling.inputs import InputFile, InputManifest, compute_file_digest
from spits.bundling.package_versions import validate_package_versions
from spits.errors import SpitsError
from spits.task_files.sharing import answer_probes, plan_workspace
from spits.wire.credentials import KeyPair
from spits.wire.messages import (
    DirectoryProbe,
    FetchRequest,
    FetchResponse,
    HandshakeRejected,
    SocketAddress,
    WorkspacePlan,
)
from spits.wire.sockets import ClientSocket, Frames, Poller

_CHUNK_BYTES = 2**19
_MAX_PENDING_REQUESTS = 8
_FIRST_RETRY_SECONDS = 5.0


class FileServer:
    """Serves the bundle, and only the files that it lists."""

    def __init__(self, bundle: Bundle, has_remote_committer: bool = False) -> None:
        self.has_remote_committer = has_remote_committer
        self._foreign_outputs = bundle.outputs if has_remote_committer else []
        directory = Path(os.fsdecode(bundle.working_directory))
        self._bundle = msgspec.msgpack.encode(bundle)
        self._paths = {
            file.digest: file.resolve_path(directory / manifest.path)
            for manifest in bundle.inputs
            for file in manifest.files
        }

    def answer_request(
        self, request: FetchRequest
    ) -> tuple[FetchResponse | HandshakeRejected, Frames]:
        if request.probes:
            return FetchResponse(request), [answer_probes(request.probes, self._foreign_outputs)]
        if request.digest is None:
            return FetchResponse(request), [self._bundle]
        if request.digest not in self._paths:
            return HandshakeRejected("The run has no such input."), ()
        try:
            with self._paths[request.digest].open("rb") as file:
                file.seek(request.offset)
                return FetchResponse(request), [file.read(_CHUNK_BYTES)]
        except OSError as error:
            return HandshakeRejected(
                f"The Job Manager cannot read {error.filename}: {error.strerror}."
            ), ()


class FetchedJob(msgspec.Struct, frozen=True):
    encoded: memoryview
    bundle: Bundle
    input_copies: dict[str, str]
    """The path of the cached copy of each input that this host lacks or has in another version."""
    change_detector: InputChangeDetector
    workspace: WorkspacePlan | None = None
    """None if the slots can write their files in place."""


def fetch_job(
    manager_address: SocketAddress,
    client_key: KeyPair,
    cancelled: threading.Event,
    is_launcher_host: bool = False,
    plans_workspace: bool = False,
) -> FetchedJob:
    """Download the bundle and any missing inputs. It retries until `cancelled` is set."""
    client = _FileClient(ClientSocket(manager_address, client_key), cancelled)

    def query_manager(probes: tuple[DirectoryProbe, ...] = ()) -> Any:
        [(_, response)] = client.iter_responses([FetchRequest(probes=probes)])
        return response

    try:
        bundle = msgspec.msgpack.decode(encoded := query_manager(), type=Bundle)
        if not is_launcher_host:
            validate_package_versions(bundle.package_versions)
        outputs = None if is_launcher_host else list(map(Path, bundle.outputs))
        copies = {
            manifest.path: str(_download_input(manifest, client))
            for manifest in bundle.inputs
            if not manifest.exists_unchanged(bundle.working_directory, outputs)
        }
        workspace = plan_workspace(bundle, query_manager) if plans_workspace else None
    except OSError as error:
        raise SpitsError(
            f"Cannot keep the job's inputs in {get_cache_root()}: {error.strerror}. "
            "Set SPITS_CACHE to another directory."
        ) from None
    finally:
        client.close()
    if workspace and not (workspace.unshared_paths or copies):
        workspace = None
    change_detector = InputChangeDetector(bundle.inputs, copies, bundle.working_directory)
    return FetchedJob(encoded, bundle, copies, change_detector, workspace)


class _FileClient:
    def __init__(self, socket: ClientSocket, cancelled: threading.Event) -> None:
        self._socket = socket
        self._poller = Poller(socket)
        self._cancelled = cancelled

    def iter_responses(
        self, requests: Iterable[FetchRequest]
    ) -> Iterator[tuple[FetchRequest, memoryview]]:
        """Yield each request with its response, once, in any order."""
        requests, pending = iter(requests), set[FetchRequest]()
        last_activity_time, retry_seconds = time.monotonic(), _FIRST_RETRY_SECONDS
        while True:
            for request in islice(requests, _MAX_PENDING_REQUESTS - len(pending)):
                pending.add(request)
                self._socket.send_message(request)
            if not pending:
                return
            if self._cancelled.is_set():
                raise SpitsError("The run ended while its job was being fetched.")
            if time.monotonic() - last_activity_time > retry_seconds:
                last_activity_time, retry_seconds = time.monotonic(), min(2 * retry_seconds, 60)
                for request in pending:
                    self._socket.send_message(request)
            self._poller.wait(0.1)
            for message, payload in self._socket.receive_messages():
                last_activity_time = time.monotonic()
                if isinstance(message, HandshakeRejected):
                    raise SpitsError(message.reason)
                if isinstance(message, FetchResponse) and message.request in pending:
                    pending.remove(message.request)
                    yield message.request, payload[0]

    def close(self) -> None:
        self._poller.close()
        self._socket.close()


def _download_input(manifest: InputManifest, client: _FileClient) -> Path:
    content_digest = compute_fingerprint([(file.name, file.digest) for file in manifest.files])
    with lock_cache_entry(f"input-{content_digest}") as directory:
        root = directory / Path(manifest.path).resolve().name
        if not manifest.files:
            root.mkdir(exist_ok=True)
        for file in manifest.list_missing_files(root, is_verified=True):
            partial_path = directory.parent / "partial"
            try:
                _download_file(file, partial_path, client)
                if compute_file_digest(partial_path) != file.digest:
                    original = file.resolve_path(Path(manifest.path))
                    raise SpitsError(f"The input {original} has changed since the run started.")
                os.utime(partial_path, ns=(file.mtime_ns, file.mtime_ns))
                file.resolve_path(root).parent.mkdir(parents=True, exist_ok=True)
                partial_path.replace(file.resolve_path(root))
            finally:
                partial_path.unlink(missing_ok=True)
    return root


def _download_file(file: InputFile, path: Path, client: _FileClient) -> None:
    requests = (FetchRequest(file.digest, offset) for offset in range(0, file.size, _CHUNK_BYTES))
    with path.open("wb") as copy:
        for request, data in client.iter_responses(requests):
            copy.seek(request.offset)
            copy.write(data)
        copy.flush()
        os.fsync(copy.fileno())  # Later only size and mtime are checked, even after a power loss.
