"""Keeps a polling loop from logging the same error in every iteration."""

import logging
from collections import deque


class RepeatedMessageFilter(logging.Filter):
    """Drops a record that repeats one of the last `history_size` messages (None: any)."""

    def __init__(self, history_size: int | None = 1) -> None:
        super().__init__()
        self._messages: deque[str] = deque(maxlen=history_size)

    def filter(self, record: logging.LogRecord) -> bool:
        message = record.getMessage()
        if message in self._messages:
            return False
        self._messages.append(message)
        return True

    def clear_history(self) -> None:
        """Call this after a success, so that a recurrence of the error is logged."""
        self._messages.clear()


def create_filtered_logger(log_filter: logging.Filter) -> logging.Logger:
    """Return a private logger that passes the records that `log_filter` accepts to "spits"."""
    logger = logging.Logger("spits")  # not registered, so the filter affects no other caller
    logger.parent = logging.getLogger("spits")
    logger.addFilter(log_filter)
    return logger
