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
