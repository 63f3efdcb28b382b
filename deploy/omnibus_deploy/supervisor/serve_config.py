"""Holds the settings of `omnibus serve` that are not a stack's."""

from dataclasses import dataclass
from pathlib import Path

from omnibus_deploy.logs import LogFormat, LogLevel
from omnibus_gateway.policy import Policy

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class ServeConfig:
    host: str
    port: int
    nats_port: int
    nats_url: str | None  # If this is set, use that broker and start none.
    namespace: str
    data_dir: Path
    policy: Policy
    log_format: LogFormat
    log_level: LogLevel
    wyoming: tuple[str, int] | None = None  # This is the host and the port, if that server is wanted.

    @property
    def broker_url(self) -> str:
        return self.nats_url or f"nats://{LOOPBACK}:{self.nats_port}"

    @property
    def broker_log(self) -> Path:
        return self.data_dir / "nats.log"

    @property
    def stack_file(self) -> Path:
        """Return where the gateway and the Wyoming server read the stack, with the flags applied."""
        return self.data_dir / f"stack-{self.port}.toml"
