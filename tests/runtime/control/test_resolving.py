"""A name that has been looked up once can be dialled while its name server is down."""

import socket
import threading

import pytest

from akv.backends import addresses, resolve


@pytest.mark.parametrize("trouble", ["fails", "stalls"])
async def test_the_last_answer_stands_until_there_is_a_new_one(monkeypatch, trouble):
    usual, answers, over = socket.getaddrinfo, ["127.0.0.1", None, "::1"], threading.Event()

    def look_up(host, port, *, flags, **options):
        if flags or (host := answers.pop(0)):
            return usual(host, port, flags=socket.AI_NUMERICHOST, **options)
        if trouble == "stalls":
            over.wait()
        raise socket.gaierror(socket.EAI_AGAIN, "the name server is down")

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(addresses, "_last_answers", {})
    assert await resolve("peer.test", 1) == [(socket.AF_INET, ("127.0.0.1", 1))]
    try:
        assert await resolve("peer.test", 2) == [(socket.AF_INET, ("127.0.0.1", 2))]
    finally:
        over.set()
    monkeypatch.setattr(addresses, "_PATIENCE", 60)
    assert await resolve("peer.test", 3) == [(socket.AF_INET6, ("::1", 3, 0, 0))]
