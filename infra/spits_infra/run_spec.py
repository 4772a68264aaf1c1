"""The documents that the client and the instances exchange through the bucket, and their keys."""

import os
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct, field

from spits.bundling.inputs import InputFile, InputManifest
from spits.formats import Upgrade
from spits.settings import RunSettings
from spits.store.documents import decode_document
from spits.store.status import RunStatus
from spits.task_resources import ResourceRequirements

RUN_SPEC_UPGRADES: list[Upgrade] = []
HEAD_STATUS_UPGRADES: list[Upgrade] = []
DEFAULT_FILE_MODE = 0o644
"""The permission bits of a new file on an instance."""

_MAX_KEY_BYTES = 1024

POLL_SECONDS = float(os.environ.get("SPITS_POLL_SECONDS") or 5)
"""Every interval and timeout of the agents and of the client's monitor is a multiple of this."""

InstanceRole = Literal["head", "worker"]


class CloudRunSpec(Struct, frozen=True, kw_only=True):
    """The specification of one attempt of a run: its first start, or a resume."""

    run_id: str = field(name="run")
    attempt: int = 1
    job_name: str = field(name="job")
    created_at: float = field(name="created")
    """The Unix time of the first attempt."""
    client_host: str = field(name="host")
    cwd: str
    """The client's working directory."""
    script_path: str | None = field(name="script")
    """The file whose inline metadata (PEP 723) may list the job's dependencies."""
    python_version: str = field(name="python")
    settings: RunSettings
    requirements: ResourceRequirements = field(name="needs")
    inputs: list[InputManifest]
    input_urls: list[str] = field(name="urls")
    outputs: list[str]
    fleet_settings: dict[str, Any] = field(name="fleet")
    """The keys and values of fleet.toml."""
    directories: list[bytes] = []
    """The client's directories under `cwd` and `outputs`, which the head creates for the job."""
    registration_json: str = field(default="", name="registration")
    """The optimizer's `RunRegistration`."""
    format: int = len(RUN_SPEC_UPGRADES) + 1

    @property
    def keys(self) -> ObjectKeys:
        return ObjectKeys(self.run_id, self.attempt)


class OutputFile(InputFile, frozen=True):
    mode: int = DEFAULT_FILE_MODE


class HeadStatus(Struct, frozen=True, kw_only=True):
    """What the head publishes about an attempt: periodically, and finally with `is_saved`."""

    run_status: RunStatus = field(name="status")
    """It has a result or an error only if `is_saved`. The paths in those are the client's."""
    is_saved: bool = field(default=False, name="saved")
    """True if the attempt has ended and all its results are in the bucket."""
    exit_status: int = 1
    files_root: str = field(default="", name="root")
    """The directory on the head that corresponds to the client's `/`."""
    outputs: list[OutputFile] = []
    """Their names, like all the names below, are relative to `files_root`."""
    empty_directories: list[bytes] = field(default_factory=list, name="empty_folders")
    """The empty directories that the job created."""
    links: list[tuple[bytes, bytes]] = []
    """The name and target of each symbolic link that does not resolve to a file."""
    appended_files: list[bytes] = []
    """The outputs that the job appended to. They lack the earlier content of the client's files."""
    needs_new_run: bool = False
    """True if the cause of the failure, such as bad input, would also fail a resume."""
    format: int = len(HEAD_STATUS_UPGRADES) + 1


@dataclass(frozen=True)
class ObjectKeys:
    """The bucket keys of one attempt. IAM policies and boot.sh depend on their prefixes."""

    run_id: str
    attempt: int

    @property
    def run_spec(self) -> str:
        return f"start/{self.run_id}/order-{self.attempt:05}.json"

    @property
    def join_credentials(self) -> str:
        return f"join/{self.run_id}/{self.attempt}.json"

    @property
    def head_status(self) -> str:
        return f"results/{self.run_id}/report-{self.attempt:05}.json"

    @property
    def run_directory_prefix(self) -> str:
        return f"results/{self.run_id}/folder/"

    def get_boot_file_key(self, name: str = "") -> str:
        """Return the key of a file that instances fetch at boot; by default, their prefix."""
        return f"start/{self.run_id}/{self.attempt}/{name}"

    def get_artifact_key(self, name: str) -> str:
        """Return the key of a file that describes the attempt, such as `failed.jsonl`."""
        return f"results/{self.run_id}/{self.attempt:05}-{name}"

    def get_log_records_key(self, chunk_index: int) -> str:
        return self.get_artifact_key(f"log-records/{chunk_index:08}")

    def get_output_key(self, file: OutputFile) -> str:
        """Return a key with the file's path, or with its digest if that exceeds S3's key length."""
        key = f"results/{self.run_id}/outputs/{file.name.decode(errors='backslashreplace')}"
        if len(key.encode()) <= _MAX_KEY_BYTES:
            return key
        return f"results/{self.run_id}/outputs-by-digest/{file.digest}"

    def get_log_key(self, role: str = "", instance_id: str = "") -> str:
        """Return the key of an instance's log; without `instance_id`, the prefix of the role's."""
        prefix = f"logs/{self.run_id}/{self.attempt}-{role}"
        return f"{prefix}-{instance_id}.log" if instance_id else prefix


def get_staged_input_key(file: InputFile) -> str:
    return f"staged/{file.digest}"


def decode_cloud_document[Document: (CloudRunSpec, HeadStatus)](
    document_type: type[Document], content: bytes
) -> Document:
    """Decode the JSON in `content`, upgrading it first if its format is older."""
    upgrades = RUN_SPEC_UPGRADES if document_type is CloudRunSpec else HEAD_STATUS_UPGRADES
    return decode_document(content, document_type, "The run in the bucket", upgrades)
