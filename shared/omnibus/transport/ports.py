"""Opens a listening socket, with a plain message when the port is unavailable."""

import errno
import socket

from omnibus.errors import SetupError


def listen(host: str, port: int, flag: str, host_flag: str = "--host") -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SetupError(
                f"Port {port} is in use. Stop what holds it, or choose another with {flag}."
            ) from None
        raise SetupError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Check {host_flag} and {flag}."
        ) from None
