"""The layer that the engines' adapters share."""

import ast
import pickle  # noqa: TID251 - it is how vLLM carries orders and reports
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import akv
from akv.integrations import common
from akv.integrations.common import Content, Report, Weights
from akv.runtime.control.keys import generate
from tests.support.caches import SCOPE, Kv


@contextmanager
def started(kv, **options):
    worker = common.Worker(kv.cache, SCOPE, common.Options.load({"transport": "tcp"} | options))
    worker.start()
    try:
        yield worker
    finally:
        worker.stop()


def ticket_of(worker, tokens, key="r"):
    return akv.Ticket(key, source=worker.runtime.sources, tokens=tokens)


def released(worker, *names):
    assert all(worker.wait(name, 30) for name in names)
    return {report.name: report for report in worker.poll() if report.released}


def test_a_batch_takes_one_call_and_a_refused_order_spoils_no_other(monkeypatch):
    source, destination = Kv(), Kv()
    source.fill([3, 4], 12)
    with started(source) as prefill, started(destination) as decode:
        ticket, calls, call = ticket_of(prefill, 12), [], prefill.runtime.call
        monkeypatch.setattr(prefill.runtime, "call", lambda f: calls.append(f) or call(f))
        bad = common.Send("bad", ticket_of(prefill, 12, "other"), [3, 10**6])
        prefill.submit([bad, common.Send("good", ticket, [3, 4], aux=7)])
        (refusal,) = prefill.poll()
        assert (refusal.name, refusal.released, len(calls)) == ("bad", True, 1)
        assert isinstance(refusal.error, akv.PageError)

        decode.submit([common.Expect(ticket), common.Receive("r", ticket, [9, 1])])
        report = released(decode, "r")["r"]
        assert (report.error, report.tokens, report.aux) == (None, 12, 7)
        assert released(prefill, "good")["good"].bytes == report.bytes > 0
        assert prefill.poll() == decode.poll() == []
    assert destination.holds([9, 1], 12)


def test_a_stream_is_fed_by_orders():
    source, destination = Kv(), Kv()
    source.fill([3, 4], 12)
    with started(source) as prefill, started(destination) as decode:
        ticket = ticket_of(prefill, 12)
        prefill.submit([common.Open("s", ticket), common.Feed("s", [3], tokens=8)])
        assert not prefill.is_claimed("s")
        decode.submit([common.Receive("r", ticket, [9, 1])])
        while not prefill.is_claimed("s"):
            time.sleep(0.001)
        assert not decode.wait("r", 0)
        prefill.submit([common.Finish("s", [3, 4], aux="last")])
        assert released(decode, "r")["r"].aux == "last"
    assert destination.holds([9, 1], 12)


def test_a_bad_feed_ends_its_stream_with_the_cause():
    with started(Kv()) as worker:
        worker.submit([common.Open("s", ticket_of(worker, 12)), common.Feed("s", [10**6], 8)])
        assert isinstance(released(worker, "s")["s"].error, akv.PageError)
        worker.submit([common.Finish("s", [1, 2]), common.Cancel("s")])
        assert worker.poll() == []


def test_the_name_of_an_open_order_is_not_taken_again():
    with started(Kv()) as worker:
        worker.submit([common.Send("s", ticket_of(worker, 1), [0])])
        with pytest.raises(ValueError, match="still open"):
            worker.submit([common.Send("s", ticket_of(worker, 1, "other"), [1])])
        assert worker.poll() == []


def test_a_failure_is_reported_before_a_late_release(monkeypatch):
    with started(Kv()) as worker:
        worker.submit([common.Send("s", ticket_of(worker, 1), [0]), common.Cancel("s")])
        assert worker.wait("s", 30)
        with monkeypatch.context() as patch:
            patch.setattr(akv.Transfer, "is_released", lambda _: False)
            (early,) = worker.poll()
            assert worker.poll() == []
        (last,) = worker.poll()
    assert (early.released, last.released) == (False, True)
    assert type(early.error) is type(last.error) is akv.TransferCancelledError


def test_a_stop_releases_everything_and_the_next_start_has_new_sources():
    kv = Kv()
    with started(kv) as worker:
        runtime, ticket = worker.runtime, ticket_of(worker, 1)
        inner = runtime.call(lambda runtime: runtime)
        worker.submit([common.Send("open", ticket, [0])])
        worker.stop()
        assert (inner.closed_clean, kv.cache.leased_pages) == (True, 0)
        worker.submit([common.Receive("late", ticket, [1]), common.Cancel("open")])
        reports = released(worker, "open", "late")
        assert isinstance(reports["late"].error, akv.ClosedError)
        assert reports["open"].error is not None
        worker.start()
        assert worker.runtime.sources != ticket.source


def test_a_publish_that_has_been_released_outlasts_a_stop(tmp_path):
    prompt, source = akv.Prompt(range(16)), Kv()
    source.fill([3, 4], 16)
    with started(source, stores=[str(tmp_path)]) as worker:
        worker.submit([common.Publish("p", prompt, [3, 4], have=0, tokens=16)])
        while not worker.poll():
            time.sleep(0)
    with started(Kv(), stores=[str(tmp_path)]) as worker:
        worker.submit([common.Fetch("f", prompt, [1, 2], have=0, tokens=16)])
        assert released(worker, "f")["f"].tokens == 16


def test_a_scheduler_and_its_worker_take_a_prefix_from_the_worker_that_a_hint_names(tmp_path):
    generate(key := tmp_path / "fleet.key")
    given = {"stores": "memory://?max_bytes=1MiB", "key": str(key), "peers": ["127.0.0.1"]}
    prompt, source, options = akv.Prompt(range(16)), Kv(), common.Options.load(given)
    assert (options.has_store("memory"), options.has_store("peer")) == (True, False)
    source.fill([3, 4], 16)
    with started(source, **given) as holder, started(Kv(), **given) as worker:
        holder.submit([common.Publish("p", prompt, [3, 4], have=0, tokens=16)])
        released(holder, "p")
        hint = holder.runtime.sources[0]
        with options.lookup(worker.runtime.call(lambda runtime: runtime.catalog)) as lookup:
            found = [lookup.submit(prompt, source=each).result(30) for each in (None, hint)]
        worker.submit([common.Fetch("f", prompt, [1, 2], have=0, tokens=16, source=hint)])
        assert (found, released(worker, "f")["f"].tokens) == ([0, 16], 16)


def test_polling_raises_once_the_runtime_has_failed_and_reports_no_release():
    async def fault():
        raise RuntimeError("a planted fault")

    reports = []
    with pytest.raises(RuntimeError, match="planted"), started(Kv()) as worker:  # noqa: PT012
        worker.submit([common.Send("s", ticket_of(worker, 1), [0])])
        worker.runtime.call(lambda runtime: runtime._lifetime.peers._driver.spawn(fault))
        with pytest.raises(akv.ClosedError, match=r"has failed.*planted"):  # noqa: PT012
            while True:
                reports += worker.poll()
                time.sleep(0.001)
    assert not any(report.released for report in reports)


def test_a_stop_that_has_failed_never_succeeds_on_a_second_try():
    async def fault():
        raise RuntimeError("a planted fault")

    worker = common.Worker(Kv().cache, SCOPE, common.Options.load({"transport": "tcp"}))
    worker.start()
    worker.runtime.call(lambda runtime: runtime._lifetime.peers._driver.spawn(fault))
    while worker.runtime.failure is None:
        time.sleep(0.001)
    with pytest.raises(RuntimeError, match="planted"):
        worker.stop()
    for call in worker.stop, worker.start:
        with pytest.raises(akv.MemoryHeldError, match=r"must stay mapped.*planted"):
            call()


def test_an_order_is_over_when_every_rank_has_released_it():
    ranks, error = common.Aggregator(3), akv.PeerLostError("gone")
    assert ranks.add([Report("a", True, tokens=8), Report("a", False, error)]) == []
    assert ranks.add([Report("a", True, tokens=4, bytes=1), Report("b", True)]) == []
    last = pickle.loads(pickle.dumps(Report("a", True, error, tokens=6, bytes=2)))
    (merged,) = ranks.add([last])
    assert (merged.name, merged.tokens, merged.bytes) == ("a", 4, 3)
    assert merged.error.to_dict() == error.to_dict()
    assert ranks.add([Report("a", True)]) == []


def test_fixed_ports_count_up_by_rank():
    given = {"listen": "tcp://[::1]:5600", "transport_options": {"port": "5700"}}
    moved = common.Options.load(given).for_rank(3)
    assert (moved["listen"], moved["transport_options"]) == ("tcp://[::1]:5603", {"port": "5703"})
    assert common.Options.load({"listen": "tcp://[::1]:0"}).for_rank(3)["listen"].endswith(":0")


def test_a_digest_covers_all_that_decides_the_first_tokens_and_no_more():
    tokens = list(range(10))
    contents = [
        Content("r", tokens),
        Content("r", [7, *tokens[1:]]),
        Content("r", tokens, salt="a"),
        Content("r", tokens, adapter="a"),
        Content("r", tokens, media={2: "a"}),
        Content("r", tokens, media={3: "a"}),
    ]
    assert len({content.digest(8) for content in contents}) == len(contents)
    alike = Content("\ud800" * 5000, [*tokens[:8], 1, 1], media={9: "a"})
    assert alike.digests([4, 8]) == [contents[0].digest(4), contents[0].digest(8)]


@pytest.mark.parametrize(
    ("sender", "receiver", "fits"),
    [
        (Weights(), Weights(), True),
        (Weights("a"), Weights(), False),
        (Weights("a"), Weights("b"), False),
        (Weights("a", "v1"), Weights("a", "v2"), True),
        (Weights("a", "step 1"), Weights("b", "step 1"), True),
        (Weights("a", "v1"), Weights("b", "v2"), False),
        (Weights("a", "v1"), Weights("b"), False),
    ],
)
def test_a_ticket_fits_equal_weights_or_an_equal_version(sender, receiver, fits):
    ticket = common.ticket_for("r" * 5000, ["tcp://127.0.0.1:1"], 8, ["other", "digest"], sender)
    assert common.fits_weights(ticket, receiver) == fits
    assert (common.fits_prompt(ticket, "digest"), common.fits_prompt(ticket, "dig")) == (
        True,
        False,
    )


def test_stores_tell_weights_apart_by_their_digest_alone():
    def name(weights):
        return next(Content("r", [1, 2]).prompt(weights).digests([2]))

    assert name(Weights("a", "v1")) == name(Weights("a")) != name(Weights("b", "v1"))
    assert name(Weights()) == next(akv.Prompt([1, 2]).digests([2])) != name(Weights("a"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.uint8])
def test_any_change_to_a_parameter_changes_the_digest(dtype, monkeypatch):
    monkeypatch.setattr(common.parameters, "_WORDS", 16)
    weight = (torch.arange(9 * 12).reshape(9, 12) % 13).to(dtype)
    flipped, signs = weight.clone(), weight.clone()
    flipped.view(torch.uint8)[-1, -1] ^= 1
    signs.view(torch.uint8)[0, [3, 7]] ^= 128
    swapped = torch.cat([weight.view(torch.uint8)[i : i + 1] for i in (1, 0, *range(2, 9))])
    variants = [weight, flipped, signs, swapped.view(dtype), weight[:, :11], weight.T, weight[0, 1]]
    digests = [common.digest_of_parameters([("w", each)]) for each in variants]
    assert len(set(digests)) == len(variants)
    assert common.digest_of_parameters([("w", weight.clone())]) == digests[0]


def test_a_models_digest_follows_what_a_checkpoint_can_set():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    model[0].register_buffer("scratch", torch.zeros(2), persistent=False)

    def follows(tensor, **options):
        before = common.digest_of_model(model, **options)
        tensor.data += 1
        return common.digest_of_model(model, **options) != before

    assert (follows(model[0].bias), follows(model[1].running_mean)) == (True, True)
    assert (follows(model[0].scratch), follows(model[0].bias, without="0.")) == (False, False)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_an_adapter_uses_only_the_public_api(engine):
    allowed = f"akv.integrations.{engine}", "akv.integrations.common", "akv.integrations.metrics"
    used = set()
    for path in Path(akv.__file__).parent.glob(f"integrations/{engine}/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.Attribute(ast.Name("akv"), name):
                    used.add(name)
                case ast.ImportFrom(str(module), names) if module.partition(".")[0] == "akv":
                    assert all(f"{module}.{n.name}".startswith(allowed) for n in names), path
                case ast.Import(names):
                    assert not any(each.name.startswith("akv.") for each in names), path
    assert "Cache" in used
    assert used <= set(akv.__all__)
