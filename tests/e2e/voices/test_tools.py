"""The command line and the Node example."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from safetensors.numpy import save_file

from omnibus import Client
from omnibus.voice_store import VoiceStore
from tests.support.bucket import info
from tests.support.processes import ROOT, clean_environment, fork_omnibus
from tests.support.recordings import hum, saved
from tests.support.sound import read_wav, samples_of
from tests.support.tools import require_tool


@pytest.fixture
def voices(site, tmp_path):
    site.worker("voices")
    return lambda *arguments: fork_omnibus("voices", *arguments, cwd=tmp_path, OMNIBUS_NATS=site.nats)


async def read_uploads(site):
    async with Client(site.nats) as client:
        uploads = (await client.voices("list"))["uploaded_voices"]
        return [await client.voices("get", name=upload["name"]) for upload in uploads]


async def test_a_backup_restores_whole(site, voices, tmp_path):
    (tmp_path / "me.wav").write_bytes(saved(hum(20, 48_000), 48_000))
    (tmp_path / "e.json").write_text(json.dumps([0.1, 1e-9, 3]), encoding="utf-16")
    for upload in (
        ["Zoë: 1?", "me.wav", "--ref-text", "Hum.", "--description", "low"],
        ["builtin", "e.json"],
    ):
        assert voices("add", *upload, "--consent", "signed").stderr == f"Added {upload[0]}.\n"
    assert voices("list").stdout == "builtin\tuploaded embedding\ndefault\nZoë: 1?\tuploaded sample\n"
    before = await read_uploads(site)
    assert before[0]["speaker_embedding"] == [0.1, 1e-9, 3]
    assert voices("export", "backup.zip").returncode == 0
    assert [voices("remove", name).returncode for name in ("builtin", "zoë: 1?", "builtin")] == [0, 0, 1]

    site.stand_in("mimic")  # It would refuse both that name and that length in a new upload.
    assert voices("import", "backup.zip").returncode == 0
    assert await read_uploads(site) == before
    assert "is no backup" in voices("import", "me.wav").stderr

    async with Client(site.nats) as client:
        await client.broker.jetstream().purge_stream(
            "KV_omnibus-voices", subject="$KV.omnibus-voices.chunk.YnVpbHRpbg.>"
        )
    damaged = voices("export", "rest.zip")
    assert damaged.returncode == 1
    assert "Skipped builtin" in damaged.stderr
    assert "1 of 2" in damaged.stderr
    assert "would lack: builtin." in voices("export", "backup.zip").stderr


def test_an_export_replaces_a_file_only_if_nothing_is_lost_or_it_is_told_to(voices, tmp_path):
    (tmp_path / "e.json").write_text("[1]")
    (backup := tmp_path / "backup.zip").touch()
    for name in ("Ann", "ANN", "Bob"):
        voices("add", name, "e.json", "--consent", "signed")
        assert voices("export", backup).returncode == 0
    good = backup.read_bytes()
    for name, lacking in (("ann", "ANN."), ("bob", "ANN, Bob.")):
        voices("remove", name)
        refused = voices("export", backup)
        assert (refused.returncode, backup.read_bytes()) == (1, good)
        assert f"lack: {lacking}" in refused.stderr
        assert "--force" in refused.stderr
    backup.write_bytes(good[:-30])
    assert (voices("export", backup).returncode, backup.read_bytes()) == (1, good[:-30])
    assert voices("export", backup, "--force").stderr == f"Wrote 0 of 0 voices to {backup}.\n"
    assert voices("export", backup / "x").stderr.endswith("Not a directory.\n")
    assert [path.name for path in tmp_path.glob("backup*")] == ["backup.zip"]


async def test_a_stored_voice_with_a_hidden_name_lists_speaks_exports_imports_and_deletes(site, voices):
    name, stored = "\u202eAnn\u200b", {"embedding_source": "direct", "embedding_dim": 4}
    site.stand_in("mimic")
    async with Client(site.nats) as client:
        data = np.array([1, 2, 3, 4], "<f8").tobytes()
        await VoiceStore(client.broker, "omnibus").put(info(name).model_copy(update=stored), data)
        assert "\\u202eAnn\\u200b\tuploaded" in voices("list").stdout
        for command in (["export", "backup.zip"], ["remove", name], ["import", "backup.zip"]):
            assert voices(*command).returncode == 0
        assert list(await samples_of(client.speak("mimic", "a", voice=name))) == [1, 2, 3, 4]


async def test_vllm_omnis_uploads_are_imported_and_a_bad_one_is_reported(site, voices, tmp_path):
    (folder := tmp_path / "speakers").mkdir()
    header = {
        "name": "Ann",
        "consent": "c1",
        "created_at": "1700000000",
        "sample_rate": "16000",
        "ref_text": "Hum.",
    }
    save_file({"audio": hum().ravel()}, folder / "ann_1.safetensors", header | {"embedding_source": "audio"})
    save_file(
        {"speaker_embedding": np.ones(8, np.float32)}, folder / "bob.safetensors", header | {"name": "Bob"}
    )
    long = {"audio": hum(29, 96_000).ravel()}
    save_file(long, folder / "cy.safetensors", header | {"name": "Cy", "sample_rate": "96000"})
    (folder / "cut.safetensors").write_bytes(b"junk")
    result = voices("import", folder)
    assert result.returncode == 1
    assert "Skipped cut.safetensors" in result.stderr
    assert "3 of 4" in result.stderr
    ann, bob, _ = await read_uploads(site)
    assert (ann["created_at"], ann["ref_text"], bob["speaker_embedding"]) == (1_700_000_000, "Hum.", [1] * 8)
    np.testing.assert_array_equal(read_wav(ann["audio_sample"])[0], hum().ravel())


@pytest.mark.real_weights
@pytest.mark.slow
async def test_the_node_example_uploads_5_mb_and_streams_speech(site, voices, tmp_path):
    require_tool("npm", in_ci=False)
    require_tool("node", in_ci=False)
    site.worker("piper")
    sample = saved(hum(27, 48_000, channels=2), 48_000)
    (tmp_path / "sample.wav").write_bytes(sample)
    shutil.copy(ROOT / "examples" / "voice.mjs", tmp_path)
    settings = {
        "cwd": tmp_path,
        "env": clean_environment(OMNIBUS_NATS=site.nats),
        "check": True,
        "timeout": 120,
    }
    subprocess.run(
        ["npm", "install", "--silent", "--no-audit", "--prefix", ".", "nats@2", "@msgpack/msgpack@3"],
        **settings,
    )
    subprocess.run(["node", "voice.mjs", "sample.wav", "hello.pcm"], **settings)
    assert len(sample) > 5_000_000
    assert [voice["audio_sample"] for voice in await read_uploads(site)] == [sample]
    assert np.fromfile(tmp_path / "hello.pcm", "<i2").max() > 3000
