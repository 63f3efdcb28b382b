"""Every use that the tests make of the engine's private attributes."""

import numpy as np
import torch

from omnibus_services.engine.kvcache.prefix_cache import PrefixCache
from omnibus_services.engine.runner.sequence import SequenceInputs, SequenceState


def core_of(engine):
    """Return the `Engine` within a chat model's or a speech model's engine."""
    return engine._engine


def forget_prefixes(engine):
    """Empty the prefix cache, and hand out the pages from the first again."""
    core = core_of(engine)
    core._prefix_cache = PrefixCache(core._cache, core.size.pages)


def record_logits(engine):
    """Return a dictionary that has, by slot, the logits of a chat's latest step before any mask."""
    sampler, latest = core_of(engine)._model.sampler, {}
    penalise = sampler._penalise

    def record(logits, slots, *rest):
        latest.update(zip(slots.tolist(), logits.to("cpu", copy=True), strict=True))
        return penalise(logits, slots, *rest)

    sampler._penalise = record
    return latest


def blank_sequences(engine, lengths):
    """Return sequences of padding inputs that are ready for a decode step after `lengths` positions."""
    core, sequences = core_of(engine), []
    own = {"step", "uniform", "normal"}
    steps = {name: [np.asarray(v)] for name, v in core._model.decode_padding.items() if name not in own}
    for slot, length in enumerate(lengths):
        inputs = SequenceInputs(range(length), None, steps, history=0, num_steps=1)
        sequences.append(sequence := SequenceState(slot, inputs, torch.Generator(), length=length))
        assert core.reserve(sequence, length + 1)
        core._decode_runner.begin(sequence)
    return sequences


def run_blank_passes(engine, lengths):
    """Run a prefill and a decode step without reading their results, and return the step's output."""
    core, sequences = core_of(engine), blank_sequences(engine, lengths)
    spans = [sequence.span(1)._replace(start=0, stop=min(sequence.length, 20)) for sequence in sequences]
    padding = core._model.prefill_padding
    core._prefill_runner(
        spans, [{n: torch.stack([t] * span.stop) for n, t in padding.items()} for span in spans]
    )
    return core._decode_runner(sequences)
