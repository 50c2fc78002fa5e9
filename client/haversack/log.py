"""The lines that tell a user what Haversack does with a job.

Write such a line with `log`, which adds the rank and works without handlers. The logger
`haversack` sets its own level, so the root logger's level has no effect on it.
"""

import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from haversack.ranks import initialized_distributed

_logger = logging.getLogger("haversack")
if _logger.level == logging.NOTSET:
    _logger.setLevel(logging.INFO)
_has_bar = threading.Event()
_ERASE_LINE = "\r\x1b[2K"


def is_enabled() -> bool:
    return _logger.isEnabledFor(logging.INFO)


def log(message: object, rank: str | None = None) -> None:
    """Log at INFO. Where logging is not set up, Python would drop that, so write to stderr."""
    if not is_enabled():
        return
    if not _logger.hasHandlers():
        say(message, rank)
        return
    with on_a_new_line():
        _logger.info("%s", with_rank(message, rank))


def say(message: object, rank: str | None = None) -> None:
    """Write to stderr, however logging is set up. The script may have closed it."""
    with suppress(Exception), on_a_new_line():
        # In one write, since ranks share a terminal, and the bar may draw a frame at any moment.
        erase = _ERASE_LINE if _has_bar.is_set() else ""
        _write(f"{erase}haversack: {with_rank(message, rank)}\n")


def _write(text: str) -> None:
    stream = sys.stderr
    if stream is not sys.__stderr__:
        stream.write(text)
        stream.flush()
    elif stream is not None:
        # Text that could not be written would stay in the buffer, and change the exit status.
        stream.flush()
        os.write(stream.fileno(), text.encode(stream.encoding, "backslashreplace"))


def with_rank(message: object, rank: str | None = None) -> str:
    """Give `rank` if the script may have destroyed its process group by now."""
    rank = rank or find_rank()
    return str(message) if rank is None else f"rank {rank}: {message}"


@contextmanager
def on_a_new_line() -> Iterator[None]:
    """Keep what is written meanwhile apart from a progress bar, which leaves its line open."""
    if _has_bar.is_set():
        with suppress(AttributeError, OSError, ValueError):
            _write(_ERASE_LINE)  # Its next frame draws it again.
        yield
        return
    tqdm = getattr(sys.modules.get("tqdm"), "tqdm", None)
    if tqdm is not None and getattr(tqdm, "_instances", None):
        with tqdm.external_write_mode(file=sys.stderr):
            yield
        return
    with suppress(AttributeError, OSError, ValueError):  # The script may have replaced stderr.
        _leave_open_line()
    yield


@contextmanager
def over_a_bar() -> Iterator[None]:
    """Haversack draws a bar of its own meanwhile, on a line that it may erase."""
    with suppress(AttributeError, OSError, ValueError):
        _leave_open_line()
    _has_bar.set()
    try:
        yield
    finally:
        _has_bar.clear()


def _leave_open_line() -> None:
    """For a bar that is drawn by hand, or by another rank."""
    if sys.stderr.isatty():
        # A line's width of spaces wraps to the next line only if this one has some text.
        _write(" " * os.get_terminal_size(sys.stderr.fileno()).columns + "\r")
    elif find_rank() not in (None, "0"):
        _write("\n")


def find_rank() -> str | None:
    """`torch.multiprocessing.spawn` sets no variable, so a process group is asked too."""
    if rank := os.environ.get("RANK"):
        return rank
    distributed = initialized_distributed()
    return None if distributed is None else str(distributed.get_rank())
