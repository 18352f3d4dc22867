from akv.protocol.messages import ReportMessage, WriteResult
from akv.protocol.reliable import ReliableChannel


def test_a_burst_in_one_direction_is_acknowledged_with_no_wait_and_a_few_messages_are_not():
    def exchange(count):
        speaker, listener, heard = ReliableChannel(), ReliableChannel(), []
        for number in range(count):
            speaker.post(ReportMessage(number, WriteResult.DONE))
        while batches := speaker.batches("s", 0, insist=False):
            for batch in batches:
                heard += listener.accept(batch, 0)
            for batch in listener.batches("s", 0, insist=False):
                speaker.accept(batch, 0)
        return len(heard), speaker.backlog

    assert exchange(4096) == (4096, 0)
    assert exchange(10) == (10, 10)
