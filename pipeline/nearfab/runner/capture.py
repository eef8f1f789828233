"""Keeps libraries' and tools' chatter off the terminal."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from logging.handlers import BufferingHandler
from typing import IO, Any


@contextmanager
def output_to(file: IO[bytes]) -> Iterator[None]:
    """Send everything printed, by Python, C++ or a child, and nearfab's own log, to `file`."""
    logger, handler = logging.getLogger("nearfab"), logging.StreamHandler(sys.__stderr__)
    handler.setFormatter(logging.Formatter("%(asctime)s %(name)s: %(message)s"))
    with ExitStack() as stack:
        _flush()
        for descriptor in (1, 2):
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            os.dup2(file.fileno(), descriptor)
        stack.callback(_flush)
        # In a notebook these are not the descriptors above.
        stack.enter_context(redirect_stdout(sys.__stdout__))
        stack.enter_context(redirect_stderr(sys.__stderr__))
        logger.addHandler(handler)
        stack.callback(logger.removeHandler, handler)
        yield


@contextmanager
def collected_warnings(figures: dict[str, Any]) -> Iterator[None]:
    """Adds the warnings that nearfab logs meanwhile to a stage's figures."""
    logger, handler = logging.getLogger("nearfab"), BufferingHandler(sys.maxsize)
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        if handler.buffer:
            told = [*figures.get("warnings", ()), *(each.getMessage() for each in handler.buffer)]
            figures["warnings"] = list(dict.fromkeys(told))


def _flush() -> None:
    for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
        with suppress(OSError):
            stream.flush()
