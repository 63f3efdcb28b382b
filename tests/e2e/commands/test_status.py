import os
import pty
import signal
import subprocess
import threading
from contextlib import suppress

from tests.support.processes import (
    OMNIBUS,
    clean_environment,
    wait_until,
)


def drain(screen, lines):
    """Read to the end, because a command blocks when its terminal's buffer is full."""
    with open(screen, errors="replace") as file, suppress(OSError):  # noqa: PTH123 (Linux ends a pty with EIO.)
        for line in file:
            lines.append(line)


def test_status_follows_the_workers_on_a_terminal(site):
    site.stand_in("tone", "--name", "early")
    screen, terminal = pty.openpty()
    environment = clean_environment(TERM="xterm", COLUMNS="120")
    command = [*OMNIBUS, "status", "--nats", site.nats]
    status = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=terminal, env=environment)
    os.close(terminal)
    lines = []
    threading.Thread(target=drain, args=(screen, lines), daemon=True).start()

    def wait_for_row(name):
        return wait_until(lambda: next((line for line in lines if name in line), None))

    try:
        wait_for_row("early")
        site.stand_in("tone", "--name", "latecomer")
        assert "0/64" in wait_for_row("latecomer")
        status.send_signal(signal.SIGINT)
        assert status.wait(20) == 0
    finally:
        status.kill()
        status.wait()
