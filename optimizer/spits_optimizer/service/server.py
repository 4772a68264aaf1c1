"""Runs the reconcile loop and the HTTP server, which listens on loopback."""

import logging
import os
import secrets
import socket

import uvicorn

from spits.errors import UsageError
from spits_optimizer.reconcile.reconciler import Reconciler
from spits_optimizer.service.app import create_app
from spits_optimizer.service.reconcile_loop import ReconcileLoop

_log = logging.getLogger("spits")


def run_service(reconciler: Reconciler, run_name: str, port: int) -> None:
    """Serve until interrupted.

    The first iteration runs before the server starts, so that a configuration error is fatal.
    """
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        cause = os.strerror(error.errno or 0) if isinstance(error, OSError) else "No such port"
        raise UsageError(f"Cannot listen on port {port}: {cause}; give another --port.") from None
    with listener:
        loop = ReconcileLoop(reconciler)
        reconciler.validate_config()
        loop.run_iteration()
        token = os.environ.get("SPITS_TOKEN")
        if not token:
            token = secrets.token_urlsafe(24)
            _log.info("The token for /pause and /resume is %s", token)
        _log.info("Serving on http://127.0.0.1:%d (see /docs).", listener.getsockname()[1])
        config = uvicorn.Config(create_app(loop, run_name, token), log_level="warning")
        loop.start()
        try:
            uvicorn.Server(config).run([listener])
        finally:
            loop.stop()
            if loop.last_entry and loop.last_entry.cost_per_hour and not reconciler.fleet.dry_run:
                _log.warning(
                    "The instances are still running. Their run lease expires within 10 minutes "
                    "unless an optimizer renews it; instances = 0 terminates the workers now."
                )
