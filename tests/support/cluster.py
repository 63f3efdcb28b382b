"""Three brokers on loopback, from the configuration that we ship."""

import json

from omnibus_deploy.supervisor.nats_server import find_nats_server
from tests.support.processes import ROOT, Site, free_port, wait_until

PASSWORDS = {"stack": "1stack", "app": "2app", "editor": "3editor", "route": "4route"}
SECRETS = {f"{user.upper()}_PASSWORD": json.dumps(password) for user, password in PASSWORDS.items()}


class Cluster(Site):
    def start_brokers(self, *_):
        self.addresses = [f"127.0.0.1:{free_port()}" for _ in range(3)]
        routes = [f"127.0.0.1:{free_port()}" for _ in range(3)]
        self.monitor_ports = [free_port() for _ in range(3)]
        self.nats = self.url("stack")
        self.brokers = [
            self.spawn(
                [
                    find_nats_server(),
                    "-c",
                    ROOT / "deploy" / "nats" / "cluster.conf",
                    "-m",
                    self.monitor_ports[number],
                ],
                "Server is ready",
                **SECRETS,
                NODE_NAME=f"node{number}",
                CLIENT_ADDRESS=json.dumps(self.addresses[number]),
                CLUSTER_ADDRESS=json.dumps(routes[number]),
                STORE_DIR=json.dumps(str(self.folder / f"store{number}")),
                ROUTES=json.dumps([f"nats://route:{PASSWORDS['route']}@{route}" for route in routes]),
            )
            for number in range(3)
        ]
        for broker in self.brokers:
            broker.ready()
        wait_until(lambda: any("metadata leader" in broker.output for broker in self.brokers))

    def url(self, user, node=None):
        """Return the URL of all nodes, or of one node, from which a client learns of the others."""
        addresses = self.addresses if node is None else [self.addresses[node]]
        return f"nats://{user}:{PASSWORDS[user]}@{','.join(addresses)}"
