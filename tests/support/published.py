"""Finds published files that some tests need, and that this repository may not hold."""

import os
from pathlib import Path

import pytest

from omnibus.errors import SetupError
from omnibus_services.hub import hub_file
from tests.support.processes import ROOT

# A machine that cannot reach the hub keeps its copies here.
COPIES = Path(os.environ.get("TEST_DATA", ROOT.parent / "shared" / "data"))


def published_file(repository, filename, copy):
    """Return the local copy of a hub file, or else download it. Skip the test if neither works."""
    if (COPIES / copy).exists():
        return COPIES / copy
    try:
        return hub_file(repository, filename)
    except SetupError:
        pytest.skip(f"needs {filename} from {repository}, or a copy at $TEST_DATA/{copy}")


def published_copy(copy):
    """Return a file or folder that cannot be downloaded as it is. Skip the test without it."""
    if not (COPIES / copy).exists():
        pytest.skip(f"needs $TEST_DATA/{copy}")
    return COPIES / copy
