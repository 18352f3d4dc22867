"""Bugs to plant, which show that the checks can fail. Each takes a function like `setattr`."""

from typing import NamedTuple

import akv
from akv.copy import receiver, sender, signals
from akv.protocol import messages
from akv.protocol.gateways import Gateways
from akv.protocol.messages import WriteResult
from akv.protocol.receiver import records
from akv.protocol.receiver.budget import QuarantineBudget
from akv.protocol.receiver.grants import Grants
from akv.protocol.receiver.receives import Receives
from akv.protocol.receiver.sessions import ReceiverSession
from akv.protocol.request import Request
from akv.protocol.sender import records as sender_records
from akv.protocol.sender import sends
from akv.protocol.sender.writes import Writes
from akv.protocol.slots import SlotLender
from akv.protocol.states import GrantEvent, WriteState
from tests.simulation import transport

SHARED, STREAM, NETWORK = ("shared", "network"), ("stream",), ("network",)
EXPORTED = "exported", "network"


class Bug(NamedTuple):
    plant: object
    symptom: str
    paths: tuple | None  # those on which it matters, if not on all


BUGS = {}


def bug(symptom, paths=None):
    def register(plant):
        BUGS[plant.__name__] = Bug(plant, symptom, paths)

    return register


def around(patch, owner, name):
    """Replace a method with the decorated function, which gets the original first."""
    usual = getattr(owner, name)
    return lambda new: patch(owner, name, lambda *args, **named: new(usual, *args, **named))


def ignore_engines_on_settled_grants(patch):
    @around(patch, Grants, "_copy_ended")
    def once(usual, self, grant, placed):
        if grant.placed is None:
            usual(self, grant, placed)

    @around(patch, Grants, "on_placed")
    def unless_gone(usual, self, event):
        if event.job in self._grants:
            usual(self, event)


# Releasing memory with no evidence.


@bug("after its release")
def free_on_timeout(patch):
    patch(Request, "add_accessor", lambda *_: None)
    patch(Request, "drop_accessor", lambda *_: None)


@bug("after its release", NETWORK)
def trust_an_error_status(patch):
    @around(patch, sender.SendEngine, "_break")
    def over(usual, self, connection, *args, **named):
        while connection.raised and connection.writes:
            for job, _ in connection.writes.pop().chunks:
                job.started = job.written
                if job.stopped and job in connection.jobs:
                    self._end_if_over(job)
        usual(self, connection, *args, **named)

    patch(transport._Writer, "close", lambda _: None)  # so that only the harm to memory shows it


@bug("after its release|given again", NETWORK)
def trust_the_writers_revocation(patch):
    @around(patch, Grants, "on_report")
    def credulous(usual, self, sender, number, result, *rest):
        usual(
            self,
            sender,
            number,
            WriteResult.STOPPED if result is WriteResult.REVOKED else result,
            *rest,
        )


@bug("after its release", EXPORTED)
def trust_a_rotation_on_any_path(patch):
    patch(records.Grant, "revocable", True)


@bug("after its release|given again", NETWORK)
def trust_a_rotation_before_it_is_over(patch):
    @around(patch, Grants, "_revoke")
    def hasty(usual, self, grant):
        usual(self, grant)
        if grant.placed is not None:
            self._inlet_closed(grant)


@bug("after its release", EXPORTED)
def take_silence_for_death(patch):
    @around(patch, ReceiverSession, "_closing")
    def presume(usual, self, failure, *, recoverable):
        usual(self, failure, recoverable=recoverable)
        self._report_from(0, WriteResult.REVOKED)


@bug("after its release", NETWORK)
def revoke_alone_on_any_path(patch):
    @around(patch, Grants, "abandon")
    def at_once(usual, self, grant):
        usual(self, grant)
        grant.revoked = True
        self._writer_stopped(grant, GrantEvent.WRITER_REPORTED)


@bug("after its release")
def settle_a_grant_before_its_engine_has_ended_it(patch):
    @around(patch, Grants, "abandon")
    def presume(usual, self, grant):
        usual(self, grant)
        if grant.claim.closed and grant.placed is None:
            self._copy_ended(grant, grant.portion.start)

    ignore_engines_on_settled_grants(patch)


@bug("after its release")
def settle_a_write_before_its_engine_has_ended_it(patch):
    @around(patch, Writes, "_stop")
    def presume(usual, self, write, patience):
        usual(self, write, patience)
        if write.machine.state is WriteState.STOPPING:
            self.on_gathered(write.id)

    @around(patch, Writes, "on_gathered")
    def once(usual, self, job):
        if self._writes[job].machine.state is not WriteState.SLOTS_ONLY:
            usual(self, job)


@bug("a source was read after its release", NETWORK)
def free_the_source_of_a_write_in_place_when_it_is_stopped(patch):
    @around(patch, sender.SendEngine, "_stop")
    def gathered(usual, self, job):
        if not job.stopped and job.written < job.started and job.order.own is None:
            self._emit(sender.Gathered(job.order.job))
        usual(self, job)


@bug("given again|after its release", NETWORK)
def grant_again_before_the_old_grant_is_settled(patch):
    @around(patch, Grants, "drop")
    def impatient(usual, self, connection):
        for grant in list(connection.grants.values()):
            if not (grant.staged or grant.claim.closed):
                grant.revoked = True
                self.abandon(grant)
                self._writer_stopped(grant, GrantEvent.WRITER_REPORTED)
        usual(self, connection)


# Slots and signals.


@bug("wrong bytes")
def free_a_slot_before_its_scatter(patch):
    @around(patch, receiver.ReceiveEngine, "_job_of")
    def early(usual, self, connection, filled, chunk):
        if filled.slot is not None and connection.socket.on_send:
            connection.socket.on_send(signals.encode(signals.Free(filled.loan, filled.slot)))
        return usual(self, connection, filled, chunk)


@bug("not filled|wrong bytes")
def accept_a_signal_of_an_old_loan(patch):
    @around(patch, sender.SendEngine, "_read_free_signals")
    def credulous(usual, self, connection):
        frees = map(signals.decode_free, connection.socket.arrived)
        renamed = [signals.encode(signals.Free(connection.theirs.number, f.slot)) for f in frees]
        connection.socket.arrived.clear()
        connection.socket.arrived.extend(renamed)
        usual(self, connection)


@bug("after its release", STREAM)
def store_the_chunk_of_a_settled_grant(patch):
    @around(patch, receiver.ReceiveEngine, "_locate")
    def anyway(usual, self, connection, frame):
        filled = signals.decode_filled(frame)
        if (blocks := usual(self, connection, frame)) is None and filled.slot is not None:
            first, last = filled.chunks[0], filled.chunks[-1]
            size = last.offset + last.size - first.offset
            return [receiver.Block.at(self._slot_of(filled) + first.offset, size)]
        return blocks


@bug("a slot was touched after its release", NETWORK)
def take_back_a_loan_with_its_first_grant(patch):
    @around(patch, SlotLender, "release")
    def whole(usual, self, connection, holder):
        if lent := self._lent.get(connection):
            lent.holders = {holder: None}
            return usual(self, connection, holder)
        return 0


@bug("a source was read after its release", NETWORK)
def reuse_a_send_slot_before_its_write_is_done(patch):
    @around(patch, sender.SendEngine, "_write")
    def early(usual, self, connection, sources, destinations, filled, write):
        if write.own_slot is not None:
            connection.ours.free.append(write.own_slot)
        usual(self, connection, sources, destinations, filled, write._replace(own_slot=None))


# Right bytes or an error.


@bug("wrong (bytes|payload)")
def ignore_the_attempt(patch):
    patch(sends, "id_of", lambda ticket: (ticket.key, 0))
    patch(sender_records.IncomingClaim, "ticket_id", property(lambda claim: (claim.message.key, 0)))


@bug("without its writer's report")
def succeed_without_the_report(patch):
    @around(patch, Grants, "_copy_ended")
    def presume(usual, self, grant, placed):
        if placed == grant.portion.size > grant.portion.start and not grant.claim.receive.checked:
            grant.result = WriteResult.DONE
            self._writer_stopped(grant, GrantEvent.WRITER_REPORTED)
        usual(self, grant, placed)


@bug("wrong bytes", NETWORK)
def succeed_before_the_last_chunk(patch):
    @around(patch, Grants, "on_report")
    def presume(usual, self, sender, number, result, *rest):
        usual(self, sender, number, result, *rest)
        grant = sender.grants.get(number)
        if grant and result is WriteResult.DONE and not grant.claim.receive.checked:
            self._copy_ended(grant, grant.portion.size)

    ignore_engines_on_settled_grants(patch)


@bug("wrong bytes")
def grant_again_from_too_far_on(patch):
    @around(patch, Grants, "_settle")
    def generous(usual, self, grant, event):
        if grant.placed < grant.portion.size:
            grant.placed += 1
        usual(self, grant, event)


@bug("wrong bytes")
def ignore_a_checksum(patch):
    @around(patch, Grants, "on_checksum")
    def equal(usual, self, job, checksum, error):
        usual(self, job, self._grants[job].checksum, error)


@bug("wrong bytes in a layer")
def announce_a_layer_at_its_first_chunk(patch):
    @around(patch, Grants, "on_placed")
    def next_one(usual, self, event):
        usual(self, receiver.LayersPlaced(event.job, event.layer + 1))


@bug("wrong bytes in a layer")
def announce_a_layer_before_its_checksum(patch):
    @around(patch, Grants, "follow")
    def unchecked(usual, self, grant):
        receive = grant.claim.receive
        checked, receive.checked = receive.checked, False
        usual(self, grant)
        receive.checked = checked


@bug("before the device had finished", SHARED)
def grant_early_before_the_device_has_finished(patch):
    @around(patch, Receives, "announce")
    def hasty(usual, self, claim, sender):
        ready, claim.receive.ready = claim.receive.ready, True
        usual(self, claim, sender)
        claim.receive.ready = ready


# Everything comes back, and costs others only time.


@bug("over budget")
def forget_the_budget(patch):
    patch(QuarantineBudget, "fits_pages", lambda *_: True)
    patch(QuarantineBudget, "could_fit", lambda *_: True)


@bug("over budget")
def lend_slots_past_the_budget(patch):
    patch(QuarantineBudget, "room_for_slots", lambda *_: 4)


@bug("still held")
def never_rotate(patch):
    patch(Gateways, "close_retired", lambda _: None)


@bug("still held", NETWORK)
def never_stop_waiting_for_a_report(patch):
    patch(Grants, "_revoke", lambda *_: None)


@bug("still held|no fault touched", EXPORTED)
def drop_a_report(patch):
    @around(patch, sender_records.Session, "post")
    def forgetful(usual, self, message):
        if not (
            isinstance(message, messages.ReportMessage) and message.result is WriteResult.REVOKED
        ):
            usual(self, message)


@bug("no fault touched", SHARED)
def never_look_for_a_small_job(patch):
    @around(patch, receiver.ReceiveEngine, "post")
    def blind(usual, self, order):
        return not isinstance(order, receiver.ReadSignals) and usual(self, order)


@bug("no fault touched")
def fail_what_was_revoked(patch):
    @around(patch, Receives, "_on_settled")
    def give_up(usual, self, grant):
        if grant.placed < grant.portion.size and grant.portion in grant.claim.portions:
            self._fail_claim(grant.claim, messages.Failure.of(akv.TransportError, "it was revoked"))
        usual(self, grant)


@bug("waiter slept on")
def wake_nobody_for_a_layer(patch):
    @around(patch, Grants, "on_placed")
    def quietly(usual, self, event):
        self._grants[event.job].claim.receive.layer_awaited = False
        usual(self, event)
