"""Handshake validation, and the session of each connected peer."""

from collections.abc import Iterator
from dataclasses import dataclass

import spits
from spits.wire.messages import (
    PYTHON_VERSION,
    CommitterInfo,
    HandshakeAccepted,
    HandshakeRejected,
    HandshakeRequest,
    SessionConfig,
    WorkerInfo,
)
from spits.wire.session import Session


@dataclass(slots=True)
class Peer:
    info: WorkerInfo | CommitterInfo
    connection_epoch: int
    session: Session
    last_seen: float


class PeerRegistry:
    def __init__(
        self, session_config: SessionConfig, tokens: Iterator[int], committer_name: str | None
    ) -> None:
        """`committer_name` is the only peer that may be the Committer. None allows any peer."""
        self.peers: dict[str, Peer] = {}
        self._session_config = session_config
        self._tokens = tokens
        self._committer_name = committer_name
        self._committer_info: CommitterInfo | None = None

    def handle_handshake(
        self, name: str, request: HandshakeRequest, now: float
    ) -> HandshakeAccepted | HandshakeRejected | None:
        """Return the response to `request`, or None if a later session has superseded it."""
        rejection = self._check_versions(request) or self._check_committer(name, request.peer_info)
        if rejection:
            return rejection
        peer = self.peers.get(name)
        if peer is None or request.connection_epoch > peer.connection_epoch:
            peer = self.peers[name] = Peer(
                request.peer_info, request.connection_epoch, Session(next(self._tokens)), now
            )
        elif request.connection_epoch < peer.connection_epoch:
            return None
        if isinstance(request.peer_info, CommitterInfo):
            self._committer_info = request.peer_info
        return HandshakeAccepted(request.connection_epoch, peer.session.token, self._session_config)

    def is_superseded(self, peer_info: CommitterInfo) -> bool:
        """Return True if a later Committer has opened the same journal."""
        return (
            self._committer_info is not None
            and peer_info.journal_epoch < self._committer_info.journal_epoch
        )

    def _check_versions(self, request: HandshakeRequest) -> HandshakeRejected | None:
        for component, peer_version, run_version in (
            ("SPITS", request.spits_version, spits.__version__),
            ("Python", request.python, PYTHON_VERSION),
        ):
            if peer_version != run_version:
                return HandshakeRejected(
                    f"The run uses {component} {run_version}, but the joining process has "
                    f"{component} {peer_version}. Join with {component} {run_version}."
                )
        if request.job_version not in (None, self._session_config.job_version):
            return HandshakeRejected(
                f"The run's job is version {self._session_config.job_version}, but the joining "
                f"process has loaded version {request.job_version}.",
                is_job_stale=True,
            )
        return None

    def _check_committer(
        self, name: str, peer_info: WorkerInfo | CommitterInfo
    ) -> HandshakeRejected | None:
        if not isinstance(peer_info, CommitterInfo):
            return None
        if self._committer_name not in (None, name):
            return HandshakeRejected(
                "The run has a Committer of its own. Start it with --remote-committer to use "
                "another."
            )
        if self._committer_info and (
            peer_info.journal_id != self._committer_info.journal_id or self.is_superseded(peer_info)
        ):
            return HandshakeRejected(
                "The run already has a Committer with another journal. Use that Committer's "
                "--dir, or stop the run and resume it to start on a new journal."
            )
        return None
