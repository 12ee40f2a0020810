"""Worker threads."""

import threading

from dosna_like.base.threads import for_each


def test_all_is_done_and_no_thread_stays_when_the_system_refuses_more(monkeypatch):
    start, started, done = threading.Thread.start, [], []

    def start_two(thread):
        if len(started) == 2:
            raise RuntimeError("can't start new thread")
        started.append(thread)
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_two)
    for_each(done.append, range(100), 8)
    assert sorted(done) == [*range(100)] and not any(thread.is_alive() for thread in started)
