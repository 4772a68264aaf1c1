"""A client of EC2's instance metadata service, version 2 (IMDSv2)."""

import contextlib
import time
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

_RETRY_DELAYS_SECONDS = (0.2, 1, 3)


class InstanceMetadataClient:
    def __init__(self, base_url: str) -> None:
        self._base_url = base_url
        self._opener = build_opener(ProxyHandler({}))

    def get_item(self, name: str) -> str:
        """Return the item `name`, or "" if it does not exist, as for a notice not yet issued."""
        # The service throttles requests, and an agent that fails powers its instance off.
        for delay_seconds in _RETRY_DELAYS_SECONDS:
            with contextlib.suppress(OSError):
                return self._request_item(name)
            time.sleep(delay_seconds)
        return self._request_item(name)

    def _request_item(self, name: str) -> str:
        ttl_header = {"X-aws-ec2-metadata-token-ttl-seconds": "60"}
        token_header = {
            "X-aws-ec2-metadata-token": self._send_request("PUT", "api/token", ttl_header)
        }
        try:
            return self._send_request("GET", f"meta-data/{name}", token_header)
        except HTTPError as error:
            if error.code == 404:
                return ""
            raise

    def _send_request(self, method: str, path: str, headers: dict[str, str]) -> str:
        request = Request(f"{self._base_url}/latest/{path}", headers=headers, method=method)
        with self._opener.open(request, timeout=10) as response:
            return str(response.read(), "utf-8")
