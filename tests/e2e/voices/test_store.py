import asyncio
import json
import random
import re
import secrets
import signal
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omnibus import Client, OmnibusError, voice_store
from omnibus.protocol.requests.voices import fold_name
from omnibus.voice_store import VoiceStore
from tests.support.bucket import info, values
from tests.support.fuzzing import SETTINGS
from tests.support.processes import Site, wait_until

ABC_SHA256 = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"


@pytest.fixture
async def store(site):
    async with Client(site.nats) as client:
        store = VoiceStore(client.broker, "omnibus")
        store.jetstream, store.broker = client.broker.jetstream(), client.broker
        yield store


async def test_format_version_1_opens(store):
    """The keys and values are literals, since every later release must be able to read them."""
    bucket = await store.jetstream.create_key_value(bucket="omnibus-voices")
    manifest = info("Zoë").model_dump(exclude_none=True) | {"version": 1, "generation": "1-ab", "chunks": 2}
    manifest["sha256"] = ABC_SHA256
    for key, value in {
        "chunk.em_Dqw.1-ab.0": b"ab",
        "chunk.em_Dqw.1-ab.1": b"c",
        "voice.em_Dqw": json.dumps(manifest).encode(),
    }.items():
        await bucket.put(key, value)
    await store.sweep()
    found, data = await store.read("ZOË")
    assert (found.info, data) == (info("Zoë"), b"abc")

    await bucket.put("chunk.em_Dqw.1-ab.1", b"x")
    with pytest.raises(OmnibusError, match="damaged"):
        await store.read("Zoë")
    await bucket.put("voice.em_Dqw", json.dumps(manifest | {"version": 2}).encode())
    with pytest.raises(OmnibusError, match="does not know"):
        await store.read("Zoë")


async def test_an_interrupted_overwrite_leaves_the_old_voice_and_its_chunks_are_swept(store, monkeypatch):
    await store.put(info("a"), b"old")

    async def die(*_):
        raise asyncio.CancelledError

    with monkeypatch.context() as patch, pytest.raises(asyncio.CancelledError):
        patch.setattr(VoiceStore, "_swap", die)
        await store.put(info("a"), bytes(2_000_000))
    await store.sweep()
    # The orphans are too young to be told from a write in progress.
    assert await values(store.broker) == 2 + 4
    monkeypatch.setattr(voice_store, "ORPHAN_SECONDS", -5)
    await store.sweep()
    assert (await values(store.broker), (await store.read("a"))[1]) == (2, b"old")


async def test_voices_and_deletions_survive_a_killed_broker(site, store):
    for name in ("kept", "deleted", "replaced", "replaced"):
        await store.put(info(name), data := name.encode() * 200_000 + bytes([await store.holds_at_least(3)]))
    await store.remove("deleted")
    site.broker.kill()
    site.broker.start()
    await asyncio.to_thread(wait_until, lambda: store.broker.outages and store.broker.connected)
    assert [manifest.name for manifest in await store.manifests()] == ["kept", "replaced"]
    assert (await store.read("replaced"))[1] == data
    assert await store.holds_at_least(2)
    assert not await store.holds_at_least(3)


async def test_nothing_is_purged_deleted_or_watched_and_an_existing_bucket_keeps_no_old_values(store):
    """Under faults a cluster loses voices to the first two, and a watch can end before its first entry."""
    asked = []

    async def note(message):
        asked.append(message.subject)

    await store.broker.subscribe("$JS.API.>", note)
    await store.jetstream.create_key_value(bucket="omnibus-voices")
    for data in (bytes(600_000), b"new"):
        await store.put(info("a"), data)
    assert [manifest.name for manifest in await store.manifests()] == ["a"]
    assert (await store.jetstream.stream_info("KV_omnibus-voices")).state.bytes < 2000
    assert asked
    assert [subject for subject in asked if re.search("PURGE|DELETE|CONSUMER", subject)] == []

    await store.jetstream.delete_stream("KV_omnibus-voices")
    for name in "bcdefg":
        await store.put(info(name), b"x")
    assert [manifest.name for manifest in await store.manifests()] == list("bcdefg")


async def test_a_service_that_thaws_does_not_undo_a_later_upload(site, store):
    def upload(value):
        return {"name": "a", "consent": "y", "speaker_embedding": [value], "created_at": 1}

    frozen = site.worker("voices")
    frozen.signal(signal.SIGSTOP)
    async with Client(site.nats) as client:
        async with client.run("voices", "add", upload(1)):
            await client.broker.jetstream().account_info()  # The round trip shows that the request has left.
        await store.put(info("a"), b"later")
        frozen.signal(signal.SIGCONT)
        await asyncio.to_thread(wait_until, lambda: "outcome=" in frozen.output)
    assert (await store.read("a"))[1] == b"later"


async def test_many_overwrites_survive_a_killed_broker_and_leave_no_old_value(site, store):
    """This fills over ten blocks on disk, which nats-server 2.9 reads back in the wrong order.

    Later versions bring back some deleted values, which the service must remove.
    """
    site.worker("voices")
    rng, expected = random.Random(0), {}
    for outages in (1, 2, 3):
        for name in rng.choices(["often"] * 20 + list("abcdefghijklmnopqrst"), k=70):
            expected[name] = rng.randbytes(8) + bytes(670_000)
            await store.put(info(name), expected[name])
        site.broker.kill()
        site.broker.start()
        await asyncio.to_thread(
            wait_until, lambda n=outages: store.broker.outages == n and store.broker.connected
        )
        assert [name for name, data in expected.items() if (await store.read(name) or "  ")[1] != data] == []
    async with asyncio.timeout(20):
        while await values(store.broker) != 3 * len(expected):
            await asyncio.sleep(0.1)


async def test_a_sweep_removes_the_old_values_under_a_manifest_and_under_a_deletion(store):
    await store.put(info("a"), b"kept")
    prefix = "$KV.omnibus-voices."
    manifest = (await store.jetstream.get_last_msg("KV_omnibus-voices", f"{prefix}voice.YQ")).data
    await store.jetstream.publish(f"{prefix}voice.YQ", manifest)
    for key in ("voice.Yg", f"chunk.Yg.{int(time.time())}-ab.0"):
        await store.jetstream.publish(prefix + key, manifest)
        await store.jetstream.publish(prefix + key, headers={"KV-Operation": "PURGE"})
    assert await values(store.broker) == 5
    await store.sweep()
    assert (await values(store.broker), (await store.read("a"))[1], await store.read("b")) == (
        2,
        b"kept",
        None,
    )


async def test_a_sweep_frees_the_disk_space_of_deleted_voices(site, store, monkeypatch):
    await store.put(info("kept"), b"kept")
    for name in map(str, range(60)):
        await store.put(info(name), bytes(1_000_000))
        await store.remove(name)
    monkeypatch.setattr(voice_store, "ORPHAN_SECONDS", -5)
    await store.sweep()
    # The first file holds a voice, and the last one is still being written. Each has up to 8 MiB.
    assert sum(file.stat().st_size for file in site.folder.rglob("*.blk")) <= 2 * 8 * 2**20
    site.broker.kill()
    site.broker.start()
    await asyncio.to_thread(wait_until, lambda: store.broker.outages and store.broker.connected)
    assert [manifest.name for manifest in await store.manifests()] == ["kept"]
    assert (await store.read("kept"))[1] == b"kept"


@pytest.mark.parametrize("first_use", ["prepare", "put", "remove"])
async def test_a_bucket_with_a_history_of_1_is_migrated_whole(site, store, first_use):
    """Early releases made their bucket like this, and deleted a voice with a plain marker."""
    bucket = await store.jetstream.create_key_value(bucket="omnibus-voices", history=1)
    for name, token in {"a": "YQ", "b": "Yg", "c": "Yw"}.items():
        manifest = info(name).model_dump(exclude_none=True) | {
            "version": 1,
            "generation": "1-ab",
            "chunks": 1,
        }
        await bucket.put(f"chunk.{token}.1-ab.0", b"abc")
        await bucket.update(f"voice.{token}", json.dumps(manifest | {"sha256": ABC_SHA256}).encode(), 0)
    await bucket.delete("voice.Yw")
    await store.jetstream.purge_stream("KV_omnibus-voices", subject="$KV.omnibus-voices.chunk.Yw.1-ab.*")

    arguments = {"prepare": (), "put": (info("b"), b"new"), "remove": ("b",)}
    await getattr(store, first_use)(*arguments[first_use])
    site.broker.kill()
    site.broker.start()
    await asyncio.to_thread(wait_until, lambda: store.broker.outages and store.broker.connected)
    assert (await bucket.status()).history == 64
    found = {manifest.name: (await store.read(manifest.name))[1] for manifest in await store.manifests()}
    assert found == {"a": b"abc"} | {"prepare": {"b": b"abc"}, "put": {"b": b"new"}, "remove": {}}[first_use]


names = st.sampled_from(["Ann", " ann", "Zoë", "ZOE\u0308", "a.b", "*", ">", "声", "x" * 100])
changes = st.lists(st.tuples(names, st.none() | st.integers(1, 9000)), min_size=1, max_size=8)


def test_the_voice_store_is_a_dictionary_and_keeps_nothing_else(tmp_path):
    async def check(url, changes):
        async with Client(url, namespace := secrets.token_hex(8)) as client:
            writer, reader, expected = (
                VoiceStore(client.broker, namespace),
                VoiceStore(client.broker, namespace),
                {},
            )
            await writer.prepare()
            for number, (name, size) in enumerate(changes):
                if size:
                    expected[fold_name(name)] = (name, data := bytes([number]) * size)
                    await writer.put(info(name), data)
                else:
                    assert await writer.remove(name) == bool(expected.pop(fold_name(name), None))
                found = [await reader.read(manifest.name) for manifest in await reader.manifests()]
                assert {
                    fold_name(manifest.name): (manifest.name, data) for manifest, data in found
                } == expected
            assert await values(client.broker, "chunk.>", namespace) == sum(
                manifest.chunks for manifest, _ in found
            )

    with Site(tmp_path, "max_payload: 4096") as site:  # A voice then has several chunks.

        @settings(SETTINGS, max_examples=25)
        @given(changes)
        def run(changes):
            asyncio.run(check(site.nats, changes))

        run()
