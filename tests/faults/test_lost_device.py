import subprocess
import sys


def test_a_lost_device_ends_the_process():
    program = """
import torch
from omnibus_services.engine.loading.device import guard_device
def job():
    raise torch.AcceleratorError("CUDA error: unspecified launch failure")
    yield
try:
    next(guard_device(job(), ""))
except Exception:
    pass
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 1
    assert "The device is lost" in result.stderr
