"""A speech request's sampling parameters reach the sampler by name."""

from omnibus_services.engine.sampling import SamplingParams
from omnibus_services.tts.sampling_params import SpeechSamplingParams


def test_a_field_that_the_sampler_knows_is_passed_on_and_any_other_is_left_out():
    class Extended(SpeechSamplingParams):
        min_p: float = 0.5
        window: int = 7

    row = Extended(temperature=0.75, top_k=5, top_p=0.25).as_row()
    assert row.tolist() == SamplingParams(temperature=0.75, top_k=5, top_p=0.25, min_p=0.5).as_row().tolist()
