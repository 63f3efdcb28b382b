import gc
import threading
import weakref
from queue import SimpleQueue

import pytest

from omnibus_services.runtime.device_threads import load_on_device_thread, select_device, start_device_thread


def test_every_device_thread_selects_the_device_and_the_first_is_the_one_that_loaded():
    selected, ran, both = [], SimpleQueue(), threading.Barrier(2, timeout=30)

    def loop():
        both.wait()
        ran.put(threading.current_thread())

    def load():
        select_device.set(lambda: selected.append(threading.current_thread()))
        for name in ("first", "second"):
            start_device_thread(loop, name)
        return threading.current_thread()

    loader = load_on_device_thread(load)
    assert {ran.get(timeout=30), ran.get(timeout=30)} == set(selected)
    assert loader in selected
    assert loader.name == "first"


def test_the_thread_does_not_keep_the_model_in_memory():
    class Model:
        def __init__(self):
            start_device_thread(lambda: (running.set(), stop.wait()), "device")

    running, stop = threading.Event(), threading.Event()
    model = weakref.ref(load_on_device_thread(Model))
    assert running.wait(30)
    gc.collect()
    stop.set()
    assert model() is None


def test_an_error_in_loading_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        load_on_device_thread(lambda: 1 / 0)
