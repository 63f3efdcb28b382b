"""Helps each family's `library.py`, which runs its checkpoint in a reference implementation.

`run_library.py` imports them in that implementation's environment. Each has a `speaker(folder)`, which
returns a function from a batch of our requests to their audio, and the implementation's name.
"""

import importlib.machinery
import sys
import types
from unittest.mock import MagicMock

import numpy as np
import soundfile
import transformers  # noqa: F401 (it looks for some libraries, and must not find their stand-ins)


def check_layout(network, saved):
    """Most loaders leave a missing tensor random, and pass over one that they have no place for."""
    ours, theirs = (
        {name: tuple(tensor.shape) for name, tensor in state.items()} for state in (saved, network)
    )
    assert ours == theirs, set(ours.items()) ^ set(theirs.items())


class _Anything(type):
    def __getitem__(cls, _):
        return cls

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return MagicMock()


class _Unused(types.ModuleType):
    __path__ = ()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        is_class = name[0].isupper() and not name.isupper()
        return _Anything(name, (), {}) if is_class else MagicMock()


def do_without(*packages):
    """Stub out packages that a reference imports only for code that is not run here."""

    class Finder:
        def find_spec(self, name, *_):
            if any(f"{name}.".startswith(f"{package}.") for package in packages):
                return importlib.machinery.ModuleSpec(name, self, is_package=True)

        def create_module(self, spec):
            return _Unused(spec.name)

        def exec_module(self, module):
            pass

    sys.meta_path.insert(0, Finder())


def plain_torchaudio():
    """Its compiled part is for an older torch, and resampling and filter banks need none of it."""
    sys.modules["torchaudio._extension"] = MagicMock(_IS_TORCHAUDIO_EXT_AVAILABLE=False)


def sample_of(request):
    return soundfile.read(request["ref_audio"], dtype="float32")[0]


def one_by_one(speak):
    return lambda batch: [np.asarray(speak(request), np.float32).ravel() for request in batch]


def mlx_weights(model, path):
    """Return the weights in float32, under MLX's names."""
    import mlx.core as mx

    return [(name, tensor.astype(mx.float32)) for name, tensor in model.sanitize(mx.load(str(path))).items()]
