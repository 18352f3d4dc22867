"""The check of the counters, which every other test here rests on, can fail."""

import pytest

from tests.rdma.peers import TOKEN_BYTES, serve

TOKENS = 512
SIZE = TOKENS * TOKEN_BYTES


@pytest.mark.without_rdma
async def test_right_bytes_that_came_by_tcp_do_not_pass(worker_apart, wire):
    await serve(*[await worker_apart("tcp") for _ in range(2)], "req", TOKENS)
    with pytest.raises(AssertionError, match="RDMA carried at most"):
        wire.assert_rdma_carried(SIZE)


@pytest.mark.without_rdma
async def test_bytes_over_verbs_do_not_excuse_as_many_over_tcp(worker_here, wire):
    async def move(path):
        sender, receiver = [await worker_here(path) for _ in range(2)]
        sender.send(ticket := sender.ticket(tokens=TOKENS))
        await receiver.receive(ticket)
        assert receiver.holds(ticket)

    await move("verbs")
    wire.assert_rdma_carried(SIZE)
    with pytest.raises(AssertionError, match="RDMA carried at most"):
        wire.assert_rdma_carried(10 * SIZE)

    await move("tcp")
    with pytest.raises(AssertionError, match="beside RDMA's"):
        wire.assert_rdma_carried(SIZE)
