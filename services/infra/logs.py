"""Sets up a process's log, as plain lines or JSON. No prompt, answer or key is ever put in it."""

import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime

_request: ContextVar[tuple[str, int]] = ContextVar("request", default=("", 0))


@contextmanager
def about_request(request_id: str, trace_id: int) -> Iterator[None]:
    """Adds a request's ids to whatever is logged within.

    It keeps no reset token, since a generator may be closed by another task than began it.
    """
    before = _request.get()
    _request.set((request_id, trace_id))
    try:
        yield
    finally:
        _request.set(before)


class JsonLines(logging.Formatter):
    """Formats each record as a JSON line, with any `fields` from `extra` beside its message."""

    def format(self, record: logging.LogRecord) -> str:
        request_id, trace_id = _request.get()
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": os.getpid(),
            "message": record.getMessage(),
            "request_id": request_id,
            "trace_id": f"{trace_id:032x}" if trace_id else "",
            "exception": self.formatException(record.exc_info) if record.exc_info else "",
            **getattr(record, "fields", {}),
        }
        return json.dumps({name: value for name, value in line.items() if value not in ("", None)})


def tell(message: str, level: int = logging.INFO) -> None:
    """Prints a line for whoever runs the command, or logs it if the log is JSON."""
    if any(isinstance(handler.formatter, JsonLines) for handler in logging.root.handlers):
        logging.getLogger("shoal").log(level, "%s", message)
    else:
        print(message, file=sys.stderr)


def log_in_json() -> None:
    """Switches the log to JSON, and turns on the line for each request."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines())
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    os.environ["RAY_DISABLE_WORKER_LOG_PREFIX"] = "1"  # for the actors' lines, which Ray passes on
    logging.getLogger("shoal").setLevel(logging.INFO)
