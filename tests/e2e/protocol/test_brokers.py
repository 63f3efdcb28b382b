"""Reaching brokers: the shipped cluster and its roles, TLS, and credentials files."""

import asyncio
import base64
import json
import os
import signal
import subprocess
from contextlib import contextmanager

import nkeys
import pytest

import nats
from omnibus import Client, OmnibusError
from tests.support.cluster import Cluster
from tests.support.processes import Site, free_port, in_parallel, wait_until
from tests.support.sound import samples_of
from tests.support.tools import require_tool

VOICE = {"name": "ann", "consent": "given", "speaker_embedding": [1, 2, 3, 4]}


@contextmanager
def start_cluster(folder):
    with Cluster(folder) as cluster:
        in_parallel(
            lambda: cluster.worker("voices"), lambda: cluster.stand_in("mimic", nats=cluster.url("stack", 0))
        )
        yield cluster


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with start_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def own_cluster(tmp_path):
    with start_cluster(tmp_path) as cluster:
        yield cluster


async def test_an_editor_changes_voices_and_an_app_only_uses_them(cluster):
    async with Client(cluster.url("editor", 1)) as editor, Client(cluster.url("app", 2)) as app:
        await editor.voices("add", **VOICE)
        assert list(await samples_of(app.speak("mimic", "a", voice="ann"))) == [1, 2, 3, 4]
        assert "ann" in (await app.voices("list"))["voices"]
        assert "mimic" in [card.name for card in await app.discover(1)]
        for operation in ("add", "get", "remove"):
            with pytest.raises(OmnibusError, match=f"omnibus.run.voices.{operation}") as refused:
                await app.voices(operation, **VOICE | {"speaker_embedding": [0] * 4})
            assert refused.value.code == "forbidden"
        assert (await editor.voices("get", name="ann"))["speaker_embedding"] == [1, 2, 3, 4]
        await editor.voices("remove", name="ann")


@pytest.mark.parametrize("user", ["app", "editor"])
async def test_a_user_reaches_neither_the_messages_of_others_nor_the_store(cluster, user):
    refusals, overheard = [], []

    async def note(what):
        (refusals if isinstance(what, Exception) else overheard).append(what)

    connection = await nats.connect(cluster.url(user, 0), error_cb=note)
    other = {"app": "editor", "editor": "app"}[user]
    listening = [
        ">",
        "_INBOX.>",
        "_INBOX.*.*",
        f"_INBOX.{other}.>",
        "_INBOX.stack.>",
        "omnibus.>",
        "omnibus.job.*",
        "$KV.>",
    ]
    writing = [
        "$KV.omnibus-voices.voice.YW5u",
        "$JS.API.STREAM.PURGE.KV_omnibus-voices",
        "omnibus.queue.tts.mimic",
    ]
    writing += ["$JS.API.STREAM.MSG.GET.KV_omnibus-voices", f"_INBOX.{other}.x", "omnibus.metrics"]
    for subject in listening:
        await connection.subscribe(subject, cb=note)
    await connection.subscribe("omnibus.run.tts.mimic", queue="omnibus", cb=note)
    for subject in writing:
        await connection.publish(subject, b"{}")
    await asyncio.to_thread(wait_until, lambda: len(refusals) == len(listening) + len(writing) + 1)
    async with Client(cluster.url(other, 0)) as client:
        await samples_of(client.speak("mimic", "a"))
    await connection.close()
    assert overheard == []


async def test_a_wrong_password_is_reported_but_not_quoted(cluster):
    with pytest.raises(OmnibusError, match="Authorization Violation") as refused:
        await Client(cluster.nats.replace("1stack", "guess")).__aenter__()
    assert "guess" not in refused.value.message


async def test_voices_are_on_every_node_and_a_client_gets_past_a_frozen_and_a_missing_one(own_cluster):
    cluster = own_cluster
    async with Client(cluster.nats) as client:
        await client.voices("add", **VOICE | {"name": "kept"})
        assert (await client.broker.jetstream().stream_info("KV_omnibus-voices")).config.num_replicas == 3
    cluster.brokers[1].signal(signal.SIGSTOP)
    url = f"{cluster.url('stack', 1)},127.0.0.1:{free_port()},{cluster.addresses[2]}"
    for _ in range(3):
        async with Client(url) as client:
            assert list(await samples_of(client.speak("mimic", "a", voice="kept"))) == [1, 2, 3, 4]


async def test_tls_checks_the_broker_and_shows_it_a_certificate(tmp_path):
    for name in ("broker", "client", "stranger"):
        subject = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", f"{name}.key"]
        subprocess.run(
            [*require_tool("openssl"), "req", "-x509", *key, *subject, "-out", f"{name}.pem"],
            cwd=tmp_path,
            check=True,
        )
    files = {"cert_file": "broker.pem", "key_file": "broker.key", "ca_file": "client.pem"}
    config = "tls: " + json.dumps(
        {key: str(tmp_path / name) for key, name in files.items()} | {"verify": True}
    )
    with Site(tmp_path, config) as site:
        tls, own = site.nats.replace("nats:", "tls:"), f"cert={tmp_path}/client.pem&key={tmp_path}/client.key"
        site.stand_in("tone", nats=(url := f"{tls}?ca={tmp_path}/broker.pem&{own}"))
        async with Client(url) as client:
            assert len(await samples_of(client.speak("tone", "a"))) == 4000
        for bad in (site.nats, f"{tls}?ca={tmp_path}/stranger.pem&{own}", f"{tls}?ca={tmp_path}/broker.pem"):
            with pytest.raises(OmnibusError, match="Cannot connect"):
                await Client(bad).__aenter__()


def sign_jwt(issuer, subject, claims):
    def encode(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    body = {
        "iat": 1,
        "iss": issuer.public_key.decode(),
        "sub": subject.public_key.decode(),
        "nats": claims | {"version": 2},
    }
    text = b".".join(
        encode(json.dumps(part).encode()) for part in ({"typ": "JWT", "alg": "ed25519-nkey"}, body)
    )
    return (text + b"." + encode(issuer.sign(text))).decode()


async def test_a_credentials_file_lets_a_user_in(tmp_path):
    kinds = (nkeys.PREFIX_BYTE_OPERATOR, nkeys.PREFIX_BYTE_ACCOUNT, nkeys.PREFIX_BYTE_USER)
    operator, account, user = (nkeys.from_seed(nkeys.encode_seed(os.urandom(32), kind)) for kind in kinds)
    unlimited = {"subs": -1, "data": -1, "payload": -1}
    accounts = {
        account.public_key.decode(): sign_jwt(
            operator, account, {"type": "account", "limits": unlimited | {"conn": -1}}
        )
    }
    config = f"operator: {sign_jwt(operator, operator, {'type': 'operator'})}\nresolver: MEMORY\n"
    (tmp_path / "user.creds").write_text(
        f"-----BEGIN NATS USER JWT-----\n{sign_jwt(account, user, {'type': 'user'} | unlimited)}\n"
        "------END NATS USER JWT------\n"
        f"-----BEGIN USER NKEY SEED-----\n{user.seed.decode()}\n------END USER NKEY SEED------\n"
    )
    with Site(tmp_path, config + f"resolver_preload: {json.dumps(accounts)}", jetstream=False) as site:
        async with Client(f"{site.nats}?creds={tmp_path}/user.creds&inbox=ann") as client:
            assert (await client.discover(), client.broker.new_inbox()[:11]) == ([], "_INBOX.ann.")
        with pytest.raises(OmnibusError, match="Authorization"):
            await Client(site.nats).__aenter__()
