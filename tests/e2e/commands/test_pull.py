from tests.support.checkpoints import tiny_diffusion
from tests.support.hub import hub
from tests.support.processes import fork_omnibus, run_omnibus


def test_what_is_pulled_is_all_that_a_start_needs(tmp_path):
    published = {"someone/sd": tiny_diffusion.saved(tiny_diffusion.stable_diffusion(), tmp_path / "sd")}
    with hub(published, tmp_path / "cache") as server:
        assert "someone/sd is on disk" in run_omnibus("pull", "someone/sd", **server.environment).stdout
        assert server.asked >= {str(path.relative_to(tmp_path / "sd")) for path in tmp_path.glob("sd/*/*")}
        assert fork_omnibus("pull", "someone/else", **server.environment).returncode == 1
    assert run_omnibus("pull", "someone/sd", **server.environment).returncode == 0  # The hub has stopped.


def test_a_stack_that_hears_gets_smart_turn_or_a_warning(tmp_path):
    (stack := tmp_path / "stack.toml").write_text(
        '[models.remote]\nsource = "http://127.0.0.1:9/v1"\n[pipelines.talker]\nthinker = "remote"\n'
    )
    (repository := tmp_path / "smart-turn").mkdir()
    (repository / "smart-turn-v3.2-cpu.onnx").write_bytes(b"weights")
    with hub({}, tmp_path / "cache") as server:
        missing = fork_omnibus("pull", stack, "--no-broker", **server.environment)
        server.repositories["pipecat-ai/smart-turn-v3"] = repository
        assert fork_omnibus("pull", stack, "--no-broker", **server.environment).returncode == 0
    assert missing.returncode == 0, missing.stderr
    assert "semantic_vad" in missing.stderr
    offline = fork_omnibus("pull", stack, "--no-broker", **server.environment)
    assert f"Smart Turn is at {tmp_path / 'cache'}" in offline.stdout
