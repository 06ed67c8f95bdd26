"""Finishing a write before the process terminates."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_TERMINATION_SIGNALS = [x for x in signal.Signals if x.name in ('SIGINT', 'SIGTERM', 'SIGHUP')]


@contextmanager
def defer_termination() -> Iterator[threading.Event]:
    """Yield an event that SIGINT, SIGTERM or SIGHUP sets, and deliver the signal after the block.

    A second signal is delivered at once. Outside the main thread, the event is never set.
    """
    event, received_signals = threading.Event(), []
    previous_handlers = {
        number: handler
        for number in _TERMINATION_SIGNALS
        if (handler := signal.getsignal(number)) not in (None, signal.SIG_IGN)
        and threading.current_thread() is threading.main_thread()
    }

    def restore_handlers() -> None:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)

    def record_signal(number: int, frame: object) -> None:
        received_signals.append(number)
        event.set()
        restore_handlers()

    for number in previous_handlers:
        signal.signal(number, record_signal)
    try:
        yield event
    finally:
        restore_handlers()
    if received_signals:
        signal.raise_signal(received_signals[0])
