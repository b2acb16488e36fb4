"""Keeps web pages away from a server that trusts whoever can reach it.

A browser lets any page send a request to this machine, and marks the request with the page's
`Origin`. A page that has pointed its own name at this machine (DNS rebinding) can even read the
reply, and its requests have that name as their `Host`.
"""

import ipaddress
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from dllm_fast.serving.errors import ApiError


@dataclass(frozen=True)
class Access:
    """Who may call the server."""

    key: str | None = None
    loopback: bool = True  # whether the server listens on a loopback address
    origins: Collection[str] = ()  # of the pages that may call; "*" stands for every page
    hosts: Collection[str] = ()  # the server's names besides the loopback ones

    def refusal(self, headers: Mapping[str, str]) -> ApiError | None:
        """Return the error for a request whose `Host` or `Origin` isn't allowed, or else None."""
        host = re.sub(r":\d*\Z", "", headers.get("host", "localhost").lower())
        if self.loopback and not (_is_loopback(host) or host in self.hosts):
            message = (
                f"this server answers to localhost, and the request is for the host {host!r:.80}; "
                "have your proxy send Host: localhost, or give the server --allow-host"
            )
            return ApiError(message, status=403, code="host_not_allowed")
        origin, guarded = headers.get("origin"), self.loopback or self.key is None
        if guarded and origin is not None and {origin, "*"}.isdisjoint(self.origins):
            message = f"pages of {origin!r:.80} may not call this server; give it --allow-origin"
            return ApiError(message, status=403, code="origin_not_allowed")
        return None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.removesuffix(".").rpartition(".")[2] == "localhost"
