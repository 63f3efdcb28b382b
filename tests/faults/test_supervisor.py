import asyncio
import json

import psutil

from omnibus_deploy import logs
from omnibus_deploy.supervisor.process import Supervisor
from tests.support.processes import OMNIBUS, clean_environment, wait_until


async def test_a_frozen_worker_is_replaced_and_json_lines_stay_json(site, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("omnibus_deploy.supervisor.process.FROZEN_SECONDS", 6)
    supervisor = Supervisor(clean_environment(), logs.LogFormat.json)
    worker = supervisor.start(
        "voices", [*OMNIBUS, "worker", "voices", "--nats", site.nats, "--log-format", "json"]
    )
    worker.restarts = True

    def serving():
        lines = [json.loads(record.line) for record in caplog.records if hasattr(record, "line")]
        return [line["pid"] for line in lines if line["process"] == "voices" and "Serving" in line["message"]]

    try:
        (first,) = await asyncio.to_thread(wait_until, serving)
        await asyncio.sleep(8)
        assert "frozen" not in caplog.text
        psutil.Process(first).suspend()
        await asyncio.to_thread(wait_until, lambda: len(serving()) == 2)
    finally:
        await supervisor.stop([worker])
        supervisor.kill_all()
