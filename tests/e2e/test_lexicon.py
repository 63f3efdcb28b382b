"""A stack file's lexicon reaches its speech workers."""

import pytest

from tests.support.processes import fork_omnibus, sync_http

pytestmark = pytest.mark.real_weights


def write_stack(folder, entries):
    (folder / "stack.toml").write_text(f"[models.piper]\n\n[lexicon]\n{entries}\n", "utf-8")
    return str(folder / "stack.toml")


def test_an_entry_sounds_as_its_mark_does(site, tmp_path):
    stack = site.serve(write_stack(tmp_path, 'nginx = "engine X"\nLead = "/lɛd/"'))

    def speak(text):
        reply = sync_http.post(f"{stack.url}/v1/audio/speech", json={"input": text, "seed": 1})
        return reply.raise_for_status().content

    assert speak("Start NGINX now.") == speak("Start engine X now.")
    assert speak("Lead on.") == speak("[Lead](/lɛd/) on.") != speak("lead on.")


@pytest.mark.parametrize(
    ("entry", "said"),
    [('Node.js = "node"', "in quotes"), ('a = " "', "1 to 200"), ('snow = "/sn☃/"', "[lexicon] snow")],
)
def test_a_bad_entry_stops_the_worker_with_one_line(tmp_path, entry, said):
    done = fork_omnibus("worker", "piper", "--stack", write_stack(tmp_path, entry))
    assert (done.returncode, done.stderr.count("\n")) == (1, 1), done.stderr
    assert said in done.stderr


def test_a_worker_serves_and_warns_if_the_named_stack_is_not_on_its_machine(site):
    worker = site.worker("piper", "--defaults-from", "/absent/stack.toml")
    assert "neither its defaults nor its lexicon" in worker.output
