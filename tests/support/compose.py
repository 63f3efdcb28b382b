"""Reads docker-compose.yml through Compose's own client, which needs no engine for that."""

import os
import subprocess

import yaml

from tests.support.processes import ROOT, clean_environment
from tests.support.tools import require_tool


def compose(overlay=None, profile="", **variables):
    """Return the services as Compose resolves them, or its error."""
    files = ["-f", "docker-compose.yml", *(["-f", f"deploy/compose/{overlay}.yml"] if overlay else [])]
    command = [
        *require_tool("Compose"),
        "--env-file",
        os.devnull,
        *files,
        "--profile",
        profile,
        "config",
    ]
    result = subprocess.run(
        command, cwd=ROOT, env=clean_environment(**variables), capture_output=True, text=True
    )
    return yaml.safe_load(result.stdout)["services"] if result.stdout else result.stderr
