"""Parses a broker's URL, such as tls://user:password@a:4222,b:4222?ca=ca.pem."""

import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qsl, unquote, urlsplit

from omnibus.errors import SetupError, format_list

_OPTIONS = ("ca", "cert", "key", "creds", "inbox", "replicas")
# The message never quotes the URL, which may hold a password.
_MALFORMED = (
    "A broker's URL is nats://[USER:PASSWORD@]HOST[:PORT], or tls://..., with commas between several and "
    f"then ?OPTION=VALUE for any of: {format_list(_OPTIONS)}. Percent-encode the signs in a password."
)


@dataclass(frozen=True)
class BrokerUrl:
    servers: list[str]  # These have no credentials.
    settings: dict[str, Any] = field(repr=False)  # These are arguments of nats-py's `connect`.
    replicas: int | None

    @classmethod
    def parse(cls, url: str) -> Self:
        """Parse a URL. The first scheme and the first credentials apply to every server."""
        addresses, _, query = url.strip().partition("?")
        scheme = addresses.partition("://")[0] if "://" in addresses else "nats"
        try:
            options = dict(parse_qsl(query, strict_parsing=bool(query)))
            parts = [
                urlsplit("//" + address.strip().rpartition("://")[2]) for address in addresses.split(",")
            ]
            ports = [part.port or 4222 for part in parts]
            replicas = int(options["replicas"]) if "replicas" in options else None
        except ValueError:
            raise SetupError(_MALFORMED) from None
        hosts = [part.hostname or "" for part in parts]
        if (
            scheme not in ("nats", "tls")
            or options.keys() - set(_OPTIONS)
            or replicas not in (None, 1, 2, 3, 4, 5)
            or not all(hosts)
            or any(part.path.strip("/") or part.fragment for part in parts)
        ):
            raise SetupError(_MALFORMED)
        user, password = next(((part.username, part.password) for part in parts if part.username), ("", None))
        return cls(
            [
                f"{scheme}://{f'[{h}]' if ':' in h else h}:{port}"
                for h, port in zip(hosts, ports, strict=True)
            ],
            _auth_settings(unquote(user), password, options) | _tls_settings(scheme, options),
            replicas,
        )


def _auth_settings(user: str, password: str | None, options: dict[str, str]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if password is not None:
        settings = {"user": user, "password": unquote(password)}
    elif user:
        settings = {"token": user}
    if "creds" in options:
        if not Path(options["creds"]).is_file():
            raise SetupError(f"The broker's creds: there is no file {options['creds']}.")
        settings["user_credentials"] = options["creds"]
    # An inbox prefix for each user lets a broker keep users from reading each other's replies.
    if inbox := options.get("inbox") or settings.get("user"):
        settings["inbox_prefix"] = "_INBOX." + re.sub(r"[^A-Za-z0-9_-]", "_", inbox[:100])
    return settings


def _tls_settings(scheme: str, options: dict[str, str]) -> dict[str, Any]:
    files = {name: options[name] for name in ("ca", "cert", "key") if name in options}
    if scheme != "tls" and not files:
        return {}
    try:
        context = ssl.create_default_context(cafile=files.get("ca"))
        if files.keys() - {"ca"}:
            context.load_cert_chain(files.get("cert", ""), files.get("key"))
    except (OSError, ValueError) as error:
        raise SetupError(
            f"The broker's {format_list(files)} must be PEM files that can be read ({error})."
        ) from None
    return {"tls": context}
