"""A slot's handling of the files that its tasks write, before their results are reported."""

import gc
import os
from contextlib import AbstractContextManager
from pathlib import Path

from spits.task_files.collector import FileCollector
from spits.task_files.uploader import FileUploader
from spits.task_files.workspace import Workspace
from spits.task_files.write_tracker import WriteTracker
from spits.wire.messages import FileChange


class SlotFiles:
    """It has a workspace, a collector and an uploader only on a host that needs delivery."""

    def __init__(self, tracker: WriteTracker, is_durable: bool) -> None:
        self.workspace: Workspace | None = None
        self.collector: FileCollector | None = None
        self.uploader: FileUploader | None = None
        self._tracker = tracker
        self._is_durable = is_durable

    @property
    def may_hold_data(self) -> bool:
        """Whether a finished task may have output that is not yet flushed or delivered."""
        has_unscanned_tasks = self.collector is not None and self.collector.has_unscanned_tasks
        return has_unscanned_tasks or self._tracker.has_writes

    def protect_files(self, launcher_paths: list[bytes]) -> AbstractContextManager[None]:
        """Keep the job's imports from truncating the files that the launcher has open."""
        paths = [Path(os.fsdecode(path)) for path in launcher_paths]
        if self.workspace:
            paths += [self.workspace.map_path(path) for path in paths]
        return self._tracker.protect_files(map(str, paths))

    def finish_setup(self) -> None:
        if self.collector:
            self.collector.collect_changes(keep_files=True)

    def finish_batch(self, has_results: bool, has_failed: bool) -> list[FileChange] | None:
        """Flush what the batch's tasks wrote, or upload it and return its list."""
        if not (self.collector and self.uploader):
            if self._tracker.has_writes:
                self._tracker.flush_files(sync=self._is_durable)
                self._tracker.take_opened_paths()
            return None
        if has_failed and not (has_results and self.collector.has_unscanned_tasks):
            self.collector.discard_task_files()
        if has_results and self.collector.has_unscanned_tasks:
            self.collector.collect_changes()
        if not (has_results and self.collector.has_changes):
            return None
        try:
            return self.uploader.upload_files(self.collector.take_changes())
        finally:
            self.collector.remove_delivered_files()

    def close(self) -> None:
        """Finalize the files that the job held, after the job has been released."""
        if self._tracker.has_writes:
            gc.collect()
            self._tracker.flush_files(sync=self._is_durable)
        if self.uploader:
            self.uploader.close()
