"""The piper-tts library, as the reference implementation of Piper."""

import json

import onnxruntime
import piper

from omnibus_services.spec import ModelSpec
from omnibus_services.tts.piper.files import fetch


def fetch_voice_files(source):
    (files,) = fetch(ModelSpec("piper", str(source))).values()
    return files


def open_reference_session(graph):
    """Open a graph as it is written, since optimising it costs more than a few runs of it do."""
    onnxruntime.set_seed(0)  # Piper's graphs draw their own noise.
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(graph, options)


def load_library_voice(source):
    files = fetch_voice_files(source)
    config = piper.PiperConfig.from_dict(json.loads(files.config.read_bytes()))
    return piper.PiperVoice(open_reference_session(files.graph), config)
