"""Runs `python -m MODULE` in a fork of an interpreter that has already imported the common libraries.

Imports are nine tenths of a short process's CPU time. A fork is still a real process, with its own
signals, output and exit status, but it has read the environment too late for a library that is preloaded.
"""

import logging
import multiprocessing
import os
import runpy
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import wait

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preload"])
# Starting a process polls all the others, and an exit status can be read only once.
_POLLING = threading.Lock()


def _run_module(module, arguments, cwd, environment, stdout, stderr):
    for descriptor, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = [module, *arguments]
    sys.modules.pop(module, None)  # Otherwise runpy warns that a preloaded module runs twice.
    try:
        runpy.run_module(module, run_name="__main__")
    finally:
        logging.shutdown()  # A fork skips the exit handlers, and this one flushes the log.


class Fork:
    """This has the methods of `subprocess.Popen` that the tests use. Output is appended to the two files."""

    def __init__(self, command, cwd, env, stdout, stderr):
        _, _, module, *arguments = self.args = command
        self._process = _CONTEXT.Process(
            target=_run_module, args=(module, arguments, cwd, env, stdout, stderr)
        )
        with _POLLING:
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        with _POLLING:
            return self._process.exitcode

    def wait(self, timeout=None):
        if not wait([self._process.sentinel], timeout):
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)
