"""Logs as text or JSON lines, with the request's id and without what callers sent."""

import json
import logging
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from enum import StrEnum
from logging.handlers import QueueHandler, QueueListener
from queue import Full, Queue

from omnibus.protocol.request_ids import request_id

_PACKAGES = ("omnibus", "omnibus_gateway", "omnibus_services", "omnibus_deploy")


class LogFormat(StrEnum):
    text = "text"
    json = "json"


class LogLevel(StrEnum):
    debug = "debug"
    info = "info"
    warning = "warning"


class _Formatter(logging.Formatter):
    def __init__(self, log_format: LogFormat, debug: bool) -> None:
        super().__init__()
        self._json = log_format is LogFormat.json
        self._debug = debug

    def format(self, record: logging.LogRecord) -> str:
        if preformatted := getattr(record, "line", ""):  # A child process has formatted this line.
            return preformatted
        current_id = request_id.get()
        fields = getattr(record, "fields", {}) | ({"request_id": current_id} if current_id else {})
        error = record.exc_info and record.exc_info[1]
        trace = (
            "".join(traceback.format_exception(error) if self._debug else _redacted_traceback(error, set()))
            if error
            else ""
        )
        if self._json:
            timestamp = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
            line = {
                "time": timestamp,
                "level": record.levelname.lower(),
                "logger": record.name,
                "pid": record.process,
            }
            return json.dumps(
                line | {"message": record.getMessage()} | fields | ({"trace": trace} if trace else {})
            )
        line_text = " ".join([record.getMessage(), *(f"{key}={value}" for key, value in fields.items())])
        return f"{line_text}\n{trace}".rstrip()


def _redacted_traceback(error: BaseException, seen: set[int]) -> Iterator[str]:
    """Format a traceback without the exceptions' messages, which may quote a request."""
    seen.add(id(error))
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for earlier in (error.__cause__ or error.__context__, *members):
        if earlier and id(earlier) not in seen:
            yield from _redacted_traceback(earlier, seen)
    yield "Traceback (most recent call last):\n"
    yield from traceback.format_tb(error.__traceback__)
    yield f"{type(error).__name__} (its message shows with --log-level debug)\n"


class _NonBlockingHandler(QueueHandler):
    """Drop lines when nobody reads the log, so that logging never blocks a request."""

    def __init__(self) -> None:
        self._lines: Queue[logging.LogRecord] = Queue(10_000)
        super().__init__(self._lines)
        QueueListener(self._lines, logging.StreamHandler(sys.stderr)).start()

    def enqueue(self, record: logging.LogRecord) -> None:
        with suppress(Full):
            super().enqueue(record)

    def flush(self) -> None:
        deadline = time.monotonic() + 1
        while self._lines.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.005)


def set_up(
    log_format: LogFormat = LogFormat.text, level: LogLevel = LogLevel.info, serving: bool = False
) -> None:
    handler = _NonBlockingHandler() if serving else logging.StreamHandler()
    handler.setFormatter(_Formatter(log_format, level is LogLevel.debug))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(serving)
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(level.upper())
