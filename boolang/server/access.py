"""Who may call the server: the hosts that it goes by, other sites' pages, and the key."""

import ipaddress
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass

from ..common.errors import OptionError
from .refusals import Refusal

ANY = "*"

_HOST = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[\w.-]+))(?::[0-9]+)?", re.ASCII)
_ORIGIN = re.compile(rf"[a-z][a-z0-9+.-]*://{_HOST.pattern}", re.ASCII)
_USUAL_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")  # a browser leaves it out
_NEEDS_NO_KEY = re.compile(r"/|/health|/static/[\w.-]+")


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    hosts: tuple[str, ...] = ()
    origins: tuple[str, ...] = ()

    @classmethod
    def of(cls, api_key: str | None, hosts: tuple[str, ...], origins: tuple[str, ...]) -> "Access":
        """From the flags, as they were typed."""
        if api_key is not None and not (api_key.isascii() and api_key.split() == [api_key]):
            raise OptionError("api-key must be ASCII text with no spaces, and not empty")
        return cls(api_key, tuple(map(_typed_host, hosts)), tuple(map(_typed_origin, origins)))

    def is_open(self, address: str) -> bool:
        """Whether strangers could call: from other machines, or from any page in a browser."""
        is_reachable = not is_loopback(address) or ANY in (*self.hosts, *self.origins)
        return is_reachable and self.api_key is None

    def check_host(self, headers: Mapping[str, str], loopback_only: bool) -> None:
        """Keep out a page in the user's browser whose name has been made to point here.

        Other machines call by names that the server cannot know, so for them a key does that job.
        """
        name = _host_name(headers.get("host", ""))
        is_left_to_key = self.api_key is not None and not (loopback_only or self.hosts)
        if is_left_to_key or ANY in self.hosts or name in self.hosts:
            return
        if name and (is_loopback(name) or (not loopback_only and _address(name))):
            return
        message = (
            "the Host header is not a name that this server goes by: "
            f"boolang serve --allow-host {name or 'NAME':.80} adds it"
        )
        raise Refusal(message, status=403, code="host_not_allowed")

    def check_origin(self, headers: Mapping[str, str]) -> None:
        host, origin = headers.get("host", ""), headers.get("origin")
        # A proxy may rewrite Host, but then the browser still vouches for its own page.
        if origin is None or headers.get("sec-fetch-site") == "same-origin" or ANY in self.origins:
            return
        if origin not in (f"http://{host}", f"https://{host}", *self.origins):
            shown = origin if _ORIGIN.fullmatch(origin) else "ORIGIN"
            message = (
                "cross-origin calls are not allowed: "
                f"boolang serve --allow-origin {shown:.80} lets that site's pages in"
            )
            raise Refusal(message, status=403, code="cross_origin")

    def check_key(self, headers: Mapping[str, str], path: str) -> None:
        if self.api_key is None or _NEEDS_NO_KEY.fullmatch(path):
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        is_right = secrets.compare_digest(key.strip().encode(), self.api_key.encode())
        if scheme.lower() != "bearer" or not is_right:
            message = "the API key is missing or wrong: send it as Authorization: Bearer KEY"
            raise Refusal(message, status=401, code="invalid_api_key")


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host == "localhost"


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _host_name(host: str) -> str | None:
    match = _HOST.fullmatch(host.lower())
    return (match["ipv6"] or match["name"]) if match else None


def _typed_host(typed: str) -> str:
    name = ANY if typed == ANY else _host_name(typed.split("://")[-1].partition("/")[0])
    if name is None:
        raise OptionError(
            f"allow-host takes a name such as host.docker.internal, not {typed!r:.60}"
        )
    return name


def _typed_origin(typed: str) -> str:
    origin = _USUAL_PORT.sub(r"\1\2", typed.lower().rstrip("/"))
    if origin != ANY and not _ORIGIN.fullmatch(origin):
        raise OptionError(
            f"allow-origin takes a scheme and a host, such as http://localhost:3000, "
            f"not {typed!r:.60}"
        )
    return origin
