"""Defines the access policy: API keys, and the allowed origins, hosts and media sources."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from omnibus.errors import SetupError

_DOMAIN = r"((\*\.)?[a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?"
# Browser extensions and desktop apps have schemes of their own. Any page can send `null`, so it is no value.
_ORIGIN = rf"\*|[a-z][a-z0-9+.-]*://{_DOMAIN}|file://"
_HOST = r"\*|(\*\.)?[a-z0-9_.-]+"


@dataclass(frozen=True)
class Policy:
    keys: tuple[str, ...] = field(default=(), repr=False)
    requests_per_key: int | None = None
    origins: tuple[str, ...] = ()
    media_domains: tuple[str, ...] = ()
    media_folder: Path | None = None
    hosts: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not all(re.fullmatch(r"[!-~]+", key) for key in self.keys):
            raise SetupError(
                "--api-key takes ASCII letters, digits and signs. Make one: openssl rand -hex 24"
            )
        if self.requests_per_key and not self.keys:
            raise SetupError("--max-requests-per-key counts by key. Give --api-key too.")
        for flag, values, pattern, example in (
            ("--allowed-origins", self.origins, _ORIGIN, "https://app.example.com, or *"),
            ("--allowed-hosts", self.hosts, _HOST, "speech.example.com or *.example.com, with no port"),
            (
                "--allowed-media-domains",
                self.media_domains,
                _DOMAIN,
                "example.com, *.example.com or host:8080",
            ),
        ):
            for value in values:
                if not re.fullmatch(pattern, value):
                    raise SetupError(f"{flag} takes values such as {example}; not {value!r}.")
        if self.media_folder and not self.media_folder.is_dir():
            raise SetupError(f"--allowed-local-media-path: there is no folder {self.media_folder}.")
