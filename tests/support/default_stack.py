"""Starts the stack that `./run` starts, on its published weights."""

from omnibus_deploy.stack.config import Stack
from tests.support.processes import free_port


def serve_default_stack(site):
    """Download the models first, and then start with no hub to reach, which must work."""
    for name, entry in Stack.load("default").models.items():
        family, spec = entry.resolve(name)
        family.fetch(spec)
    return site.serve(HF_ENDPOINT=f"http://127.0.0.1:{free_port()}")
