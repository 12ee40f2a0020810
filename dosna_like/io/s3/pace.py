"""The rate at which the threads of one process send requests to one server.

Processes need no messages for it: each slows down when it is refused, so together they find the server's
limit, as TCP's senders do. botocore's adaptive mode would see only the requests that pass through its client.
"""

import random
import threading
import time

_SLOWEST, _UNLIMITED = 0.5, 2000.0  # Requests a second. A process cannot send as many as the second.


class Pace:
    """The rate halves when the server throttles, and grows with each request that it takes."""

    def __init__(self, patience: float) -> None:
        """`patience` is the seconds for which throttling is waited out."""
        self._patience, self._rate = patience, _UNLIMITED
        self._turn, self._changed = threading.Lock(), threading.Condition()
        self._sent = self._slowed = self._latest = 0.0
        self._throttled_since: float | None = None

    def wait(self) -> float:
        """Wait for a request's turn, and give the time of it."""
        if self._rate >= _UNLIMITED:
            return time.monotonic()
        spread = random.SystemRandom().uniform(0.5, 1.5)  # So that processes draw apart.
        with self._turn, self._changed:
            while (left := self._sent + spread / self._rate - time.monotonic()) > 0 and not self._is_vain():
                self._changed.wait(left)
            self._sent = time.monotonic()
            return self._sent

    def taken(self) -> None:
        if self._rate < _UNLIMITED:
            with self._changed:
                self._rate, self._throttled_since = min(_UNLIMITED, 1.05 * self._rate + 1), None
                self._changed.notify()

    def throttled(self, sent: float, first_sent: float) -> bool:
        """For a request that was sent at these times. Returns whether to send it again."""
        with self._changed:
            now = time.monotonic()
            if sent >= self._slowed:  # Those that were under way together count once.
                self._rate, self._slowed = max(_SLOWEST, self._rate / 2), now
            if self._throttled_since is None or now > self._latest + self._patience:
                self._throttled_since = now
            self._latest = now
            return now < first_sent + self._patience and not self._is_vain()

    def _is_vain(self) -> bool:
        """Whether the server has taken nothing for too long. Requests then fail without delay."""
        since = self._throttled_since
        return since is not None and time.monotonic() > since + self._patience
