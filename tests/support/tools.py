"""Finds the programs that some tests need and the product does not."""

import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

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
def find_tool(name):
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
    if command := find_tool(name):
        return command
    return _skip_or_fail(name, in_ci)


def require_agents_python():
    """Return the interpreter of the real clients' environment, or do as `require_tool` does without it."""
    if python := shutil.which(os.environ.get("AGENTS_PYTHON", "")):
        return Path(python).absolute()
    return _skip_or_fail("the real clients' environment (AGENTS_PYTHON in docs/testing.md)", in_ci=True)


def _skip_or_fail(name, in_ci):
    if in_ci and os.environ.get("CI"):
        pytest.fail(f"needs {name}, and with CI set a missing tool is a failure", pytrace=False)
    pytest.skip(f"needs {name}, which is not installed")
