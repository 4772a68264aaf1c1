"""Logging set-up for commands. As a library, SPITS only writes to the "spits" logger."""

import logging
import sys


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # The progress bar replaces sys.stderr, so the stream is looked up for each record.
        print(self.format(record), file=sys.stderr, flush=True)


def log_to_stderr() -> None:
    logger = logging.getLogger("spits")
    logger.handlers = [_StderrHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
