import asyncio
import json

import psutil

from omnibus_deploy import logs
from omnibus_deploy.supervisor.process import Supervisor
from tests.support.processes import OMNIBUS, clean_environment, wait_until


async def test_only_a_frozen_worker_is_replaced_and_json_lines_stay_json(site, monkeypatch, caplog):
    monkeypatch.setattr("omnibus_deploy.supervisor.process.FROZEN_SECONDS", 6)
    supervisor = Supervisor(clean_environment(), logs.LogFormat.json)
    command = [*OMNIBUS, "worker", "voices", "--nats", site.nats, "--log-format", "json"]
    workers = [supervisor.start(name, command) for name in ("healthy worker", "stopped worker")]
    for worker in workers:
        worker.restarts = True

    def started_pids(name):
        lines = [json.loads(record.line) for record in caplog.records if hasattr(record, "line")]
        return [line["pid"] for line in lines if line["process"] == name and "Serving" in line["message"]]

    try:
        await asyncio.to_thread(wait_until, lambda: started_pids("healthy worker"))
        (stopped,) = await asyncio.to_thread(wait_until, lambda: started_pids("stopped worker"))
        psutil.Process(stopped).suspend()
        await asyncio.sleep(8)  # By now the healthy worker would have been taken for frozen too.
        await asyncio.to_thread(wait_until, lambda: len(started_pids("stopped worker")) == 2)
        assert [message for message in caplog.messages if "frozen" in message] == [
            "The stopped worker has been frozen for 6 s; killing it."
        ]
    finally:
        await supervisor.stop(workers)
        await supervisor.close()
