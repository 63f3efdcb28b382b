"""One worker process that serves several models, so that they share the cost of importing torch.

python -m tests.support.multi_worker NATS_URL SOURCE...
"""

import gc
import sys

import uvloop

from omnibus import Client
from omnibus_deploy import logs
from omnibus_deploy.stack.config import Stack
from omnibus_services.runtime.worker import Worker


def main(nats, *sources):
    logs.set_up(serving=True)
    client, stack, services = Client(nats), Stack.from_sources(sources), []
    stack.override({"dtype": "float32"})
    gc.disable()  # Imports make little garbage, and looking for it is slow.
    for name, entry in stack.models.items():
        family, spec = entry.resolve(name)
        services += [(name, service) for service in family.services(spec, client)]
    gc.freeze()
    gc.enable()
    uvloop.run(Worker(client, services).run())


if __name__ == "__main__":
    main(*sys.argv[1:])
