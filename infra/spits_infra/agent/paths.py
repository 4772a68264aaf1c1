"""The file system layout of an instance."""

from pathlib import Path

from spits_infra.run_spec import CloudRunSpec


class InstancePaths:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.state_directory = root / "var/lib/spits"
        self.efs_mount = root / "mnt/efs"
        self.log_file = self.state_directory / "log"
        self.stdout_file = self.state_directory / "stdout"
        self.run_spec_file = self.state_directory / "order.json"
        self.bundle_file = self.state_directory / "job.msgpack"
        self.generator_states_file = self.state_directory / "generators.pickle"
        self.log_records_file = self.state_directory / "log-records"
        self.exception_file = self.state_directory / "exception.pickle"
        """The pickled exception of a map's first failed item."""
        self.needs_new_run_marker = self.state_directory / "needs-new-run"
        """Exists if a resume would fail for the same cause."""
        self.clears_outputs_marker = self.state_directory / "clears-outputs"
        """Exists if the job overrides begin(), which is expected to reset its outputs."""
        self.launch_error_file = self.state_directory / "launch-error.txt"
        """The message of the error with which the head's launcher exited."""
        self.join_file = self.state_directory / "join.json"
        self.run_directory = self.state_directory / "run"
        """On a worker instance, the Worker's status directory."""
        self.files_root = self.state_directory / "files"
        """Corresponds to the client's `/`, so that inputs and outputs keep their relative paths."""
        self.temp_directory = self.state_directory / "tmp"

    @property
    def environment(self) -> dict[str, str]:
        """Variables that put the cache and temporary files on disk: Amazon Linux's /tmp is RAM."""
        return {
            "SPITS_CACHE": str(self.state_directory / "cache"),
            "TMPDIR": str(self.temp_directory),
        }

    def map_client_path(self, *parts: str) -> Path:
        """Return the local path for the client's absolute path `Path(*parts)`."""
        return self.files_root / Path(*parts).relative_to("/")

    def map_url(self, url: str) -> Path:
        """Return the local path for an `efs://` or `s3://` input."""
        scheme, _, path = url.partition("://")
        return (self.efs_mount if scheme == "efs" else self.state_directory / scheme) / path

    def build_path_mapping(self, run_spec: CloudRunSpec) -> dict[str, str]:
        """Map each input and output, as the job names it, to its local path."""
        client_paths = [*(manifest.path for manifest in run_spec.inputs), *run_spec.outputs]
        mapping = {path: str(self.map_client_path(run_spec.cwd, path)) for path in client_paths}
        return mapping | {url: str(self.map_url(url)) for url in run_spec.input_urls}
