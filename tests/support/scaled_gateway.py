"""Runs the real gateway with lower limits, so that a test reaches them quickly."""

import json
import os
import resource
import sys
from importlib import import_module
from unittest.mock import patch

from omnibus_deploy.cli.app import main
from tests.support import processes


def scaled_gateway(site, *arguments, open_files=None, **limits):
    """`limits` replaces constants, and `open_files` is the soft and the hard limit of the process."""
    with patch.object(processes, "OMNIBUS", [sys.executable, "-m", "tests.support.scaled_gateway"]):
        return site.gateway(*arguments, LIMITS=json.dumps([limits, open_files]))


_MODULES = {
    "HEADER_SECONDS": "omnibus_gateway.connections",
    "BODY_SECONDS": "omnibus_gateway.middleware.connection_limits",
    "IDLE_SECONDS": "omnibus_gateway.realtime.session",
    "MAX_BUFFER_BYTES": "omnibus_gateway.realtime.listener",
    "ROOM_SECONDS": "omnibus_gateway.realtime.listener",
    "MAX_AUDIO_BYTES": "omnibus_gateway.dispatch.whole_replies",
    "MAX_CHAT_AUDIO_BYTES": "omnibus_gateway.dispatch.whole_replies",
    "STALL_SECONDS": "omnibus.protocol.wire",
}

if __name__ == "__main__":
    limits, open_files = json.loads(os.environ["LIMITS"])
    for name, value in limits.items():
        setattr(import_module(_MODULES[name]), name, value)
    if open_files:
        resource.setrlimit(resource.RLIMIT_NOFILE, open_files)
    main()
