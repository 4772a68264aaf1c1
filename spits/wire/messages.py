"""All messages between the roles. Tasks, results and files follow a message as its payload."""

import sys
from typing import Literal

from msgspec import Struct

import spits
from spits.error_info import ErrorInfo
from spits.id_ranges import IdRange

PROTOCOL = b"spits/2"
"""The first frame of every message. An incompatible change to this file needs a new number."""

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"

EndState = Literal["done", "failed", "interrupted"]


class _Message(Struct, frozen=True, tag=True, array_like=True):
    pass


class SocketAddress(Struct, frozen=True):
    """The endpoint on which a role listens, and the public key that authenticates it."""

    endpoint: str
    key: str


class CommitterAddress(Struct, frozen=True):
    local: SocketAddress | None = None
    """The address for the Worker that the same launcher started."""
    host: str | None = None
    """None means the Job Manager's host."""
    port: int = 0
    key: str = ""


# Worker -> Job Manager


class WorkerStateSync(_Message, frozen=True):
    """The first message of a session: all of the Worker's leases and unacknowledged results."""

    leases: dict[int, IdRange]
    undelivered: list[IdRange]


class Heartbeat(_Message, frozen=True):
    ready_slot_count: int
    """The number of slots that have completed their setup."""
    is_draining: bool = False
    rate_mean: float | None = None
    rate_stddev: float | None = None


class AttemptFailure(Struct, frozen=True):
    task_id: int | None
    """None if a slot died during a batch, but between two tasks."""
    error: ErrorInfo
    exception: bytes | None = None
    is_exception: bool = False
    """Whether the attempt raised an exception, as opposed to a crash or a timeout."""
    output: bytes = b""
    """The argument of `Job._commit_failure`."""
    task_repr: str | None = None


class LeaseFinished(_Message, frozen=True):
    """Ends a lease. Its first `completed_count` tasks have results, and the rest are released."""

    lease_id: int
    completed_count: int = 0
    seconds: float = 0.0
    size_bytes: int = 0
    """The encoded size of the completed tasks and their results."""
    failure: AttemptFailure | None = None
    is_partial: bool = False
    """Whether the lease continues with its remaining tasks."""


class LeaseTruncated(_Message, frozen=True):
    """Releases the tasks of a running lease from `stop_id` on."""

    lease_id: int
    stop_id: int


class WorkerExit(_Message, frozen=True):
    """The Worker is exiting, for a reason that is not attributed to its tasks."""

    error: ErrorInfo | None = None


# Job Manager -> Worker


class HeartbeatAck(_Message, frozen=True):
    """The response to each heartbeat of a Worker or the Committer."""

    committer: CommitterAddress | None
    coalescing_delay: float = 0.0
    """Seconds for which a Worker with queued leases may buffer messages, to send them together."""


class AssignLease(_Message, frozen=True):
    """Payload: the tasks."""

    lease_id: int
    id_range: IdRange
    seconds: float = 0.1
    """Twice the lease's target duration. After this long, the slot starts none of its other tasks.
    """


class RevokeLease(_Message, frozen=True):
    """Requests that the Worker release this lease if it has not started (work stealing)."""

    lease_id: int


class CancelLease(_Message, frozen=True):
    """The results of this lease are no longer needed."""

    lease_id: int


# Committer <-> Job Manager


class ResultsDurable(_Message, frozen=True):
    """The results of these tasks have been synced to the journal."""

    id_ranges: list[IdRange]


class CommitterHeartbeat(_Message, frozen=True):
    address: CommitterAddress
    is_replayed: bool = False
    durable_count: int = 0
    committed_count: int = 0
    units: float = 0.0
    task_id_limit: int | None = None
    """Backpressure: if set, read no task with this id or a higher one from the source."""


class JobEnded(_Message, frozen=True):
    """Payload: the value of finish(), if it was called."""

    is_finished: bool
    error: ErrorInfo | None = None
    result_fields: bytes = b"{}"
    """The result fields of `RunStatus`, as a JSON object."""
    is_machine_fault: bool = False
    """Whether `error` is caused by the host, as a full disk is, and not by the job."""


class TasksFailed(_Message, frozen=True):
    """These tasks have failed permanently."""

    task_ids: list[int]
    output: bytes = b""
    """`AttemptFailure.output` of each task's last attempt."""


class TaskCount(_Message, frozen=True):
    task_count: int
    is_complete: bool = True
    """False if the source failed after `task_count` tasks, so that finish() must not be called."""


class LogRecords(_Message, frozen=True):
    """Log records sent from a slot, through its Worker and the Committer, to the launcher."""

    records: list[bytes]


SessionMessage = (
    WorkerStateSync
    | LogRecords
    | Heartbeat
    | LeaseFinished
    | LeaseTruncated
    | WorkerExit
    | HeartbeatAck
    | AssignLease
    | RevokeLease
    | CancelLease
    | ResultsDurable
    | CommitterHeartbeat
    | JobEnded
    | TasksFailed
    | TaskCount
)


# Sessions with the Job Manager


class WorkerInfo(_Message, frozen=True):
    host: str
    pid: int
    slots: int
    price: float | None = None


class CommitterInfo(_Message, frozen=True):
    journal_id: str
    journal_epoch: int
    """Incremented each time the journal is opened. It is the Committer's fencing token."""


class HandshakeRequest(_Message, frozen=True):
    connection_epoch: int
    """Incremented for each new session that the sender requests."""
    peer_info: WorkerInfo | CommitterInfo
    job_version: str | None = None
    python: str = PYTHON_VERSION
    spits_version: str = spits.__version__


class SessionConfig(Struct, frozen=True):
    """Configuration that is constant during one attempt of a run: its first start, or a resume."""

    attempt_id: int
    job_version: str
    task_timeout: float | None = None
    allow_failures: int = 0
    ordered: bool = False
    commits_past_failures: bool = False
    """Whether ordered commits continue past any number of failed tasks."""


class HandshakeAccepted(_Message, frozen=True):
    connection_epoch: int
    token: int
    session_config: SessionConfig


class SequencedMessage(_Message, frozen=True):
    token: int
    sequence_number: int
    body: SessionMessage


class SessionReset(_Message, frozen=True):
    """The session with this token has ended. The peer must repeat the handshake."""

    token: int


class HandshakeRejected(_Message, frozen=True):
    reason: str
    is_job_stale: bool = False
    """Whether the peer would be accepted after reloading the job."""


class StopCommand(_Message, frozen=True):
    state: EndState
    """After `interrupted`, roles that joined from outside the launcher wait for a resume."""
    reason: str = ""


# Worker <-> Committer


class SharedMemoryRef(Struct, frozen=True, array_like=True):
    """The location of large buffers that are in a shared-memory block instead of in frames."""

    block_index: int
    sizes: list[int]


class FileChange(Struct, frozen=True, kw_only=True):
    """A file that a task wrote on a host that does not share it. The journal stores these."""

    kind: Literal["append", "create", "directory", "extend", "link", "replace"]
    """`replace` was truncated by `open`, and `create` written in an unknown way. `extend` is the
    part from `offset` on of a file that its slot keeps open."""
    path: bytes
    blob: str
    size: int
    checksum: int = 0
    offset: int = 0
    mode: int = 0o644
    link_target: bytes = b""


class BlobChunk(_Message, frozen=True):
    """From a slot to the Committer. Payload: the bytes."""

    blob: str
    offset: int


class BlobChunkStored(_Message, frozen=True):
    chunk: BlobChunk


class ResultsMessage(_Message, frozen=True):
    """Payload: the tasks, their results, and the results' large buffers."""

    key: int
    job_version: str
    id_range: IdRange
    units: list[float] | None = None
    """The unit count of each task. None means one unit per task."""
    shared_memory: SharedMemoryRef | None = None
    files: list[FileChange] | None = None
    """The files that the last task wrote."""


class ResultsAck(_Message, frozen=True):
    keys: list[int]


class AckBarrierRequest(_Message, frozen=True):
    barrier_id: int


class AckBarrierResponse(_Message, frozen=True):
    """Follows the `ResultsAck` of every result that was received before the request.

    A result that was sent before the request and is still unacknowledged was therefore lost.
    """

    barrier_id: int


# Fetching the job from the Job Manager


class DirectoryProbe(Struct, frozen=True, array_like=True):
    """Asks whether the Job Manager's `path`, or else its parent, is the Worker's directory."""

    path: bytes
    marker: bytes = b""
    """A file that the Worker has created there."""
    inode: int = 0
    """The inode of the Worker's directory, if the Worker cannot write in it."""


class FetchRequest(_Message, frozen=True):
    digest: str | None = None
    """The digest of an input file. None requests the result of `probes`, or else the bundle."""
    offset: int = 0
    probes: tuple[DirectoryProbe, ...] = ()


class FetchResponse(_Message, frozen=True):
    """Payload: the bytes."""

    request: FetchRequest


# Supervisor <-> slot


class SlotStarted(_Message, frozen=True):
    pass


class WorkspacePlan(Struct, frozen=True):
    unshared_paths: list[bytes]
    """The unshared ones of: the working directory, the mounts below it, and the outputs."""
    directories: list[bytes]
    file_sizes: dict[bytes, int]
    has_private_mount: bool = False


class SetUpSlot(_Message, frozen=True):
    """Payload: the bundle."""

    input_copies: dict[str, str]
    is_launcher_host: bool
    authentication_key: bytes
    workspace: WorkspacePlan | None = None
    workspace_root: bytes = b""
    client_key: tuple[str, str] | None = None
    """With a workspace: the public and secret key with which the slot uploads files."""


class CommitterMoved(_Message, frozen=True):
    address: SocketAddress


class SlotReady(_Message, frozen=True):
    error: ErrorInfo | None = None


class RunBatch(_Message, frozen=True):
    """Payload: the tasks. After `deadline`, on the monotonic clock, only the first may start."""

    id_range: IdRange
    deadline: float
    block_index: int | None = None


class BatchResult(_Message, frozen=True):
    """Payload: as for `ResultsMessage`."""

    completed_count: int
    seconds: float = 0.0
    size_bytes: int = 0
    units: list[float] | None = None
    failure: AttemptFailure | None = None
    is_partial: bool = False
    shared_memory: SharedMemoryRef | None = None
    files: list[FileChange] | None = None
    is_last: bool = False
    """Whether the slot has reached `max_tasks_per_slot`, and must be replaced."""


Message = (
    HandshakeRequest
    | HandshakeAccepted
    | SequencedMessage
    | SessionReset
    | HandshakeRejected
    | StopCommand
    | ResultsMessage
    | ResultsAck
    | AckBarrierRequest
    | AckBarrierResponse
    | FetchRequest
    | FetchResponse
    | SlotStarted
    | SetUpSlot
    | SlotReady
    | RunBatch
    | BatchResult
    | BlobChunk
    | BlobChunkStored
    | CommitterMoved
    | LogRecords
)
