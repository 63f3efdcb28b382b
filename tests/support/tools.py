"""Finds the programs that some tests need and the product does not."""

import os
import shutil
import subprocess
from functools import cache

import pytest

# Each program has its alternatives: the command, and arguments with which it fails unless it is usable.
# Without the Compose plugin, some `docker` clients answer `compose --help` or `compose version` with 0.
_PROGRAMS = {
    "Compose": [("docker-compose", "-f - config --services"), ("docker compose", "-f - config --services")],
    "Chromium": [("chromium", "--version"), ("google-chrome", "--version")],
    "openssl": [("openssl", "req -help")],
}
_COMPOSE_FILE = "services: {probe: {image: none}}"


@cache
def _find(name):
    for command, probe in _PROGRAMS.get(name, [(name, "--version")]):
        program, *subcommand = command.split()
        if path := shutil.which(program):
            result = subprocess.run(
                [path, *subcommand, *probe.split()], input=_COMPOSE_FILE, capture_output=True, text=True
            )
            if result.returncode == 0 and (name != "Compose" or result.stdout.strip() == "probe"):
                return [path, *subcommand]
    return None


def require_tool(name, in_ci=True):
    """Return the program's command, or skip the test. With CI set, fail unless `in_ci` is false."""
    if command := _find(name):
        return command
    if in_ci and os.environ.get("CI"):
        pytest.fail(f"needs {name}, and with CI set a missing tool is a failure", pytrace=False)
    pytest.skip(f"needs {name}, which is not installed")
