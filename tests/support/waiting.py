"""Waits for what another thread or process does. The limit only ends a test that would hang."""

import time

PATIENCE = 180


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
