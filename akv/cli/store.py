"""`akv store`: showing, verifying and removing what a store or a worker's tiers hold."""

import argparse
import asyncio
import dataclasses
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

import msgspec

from akv.cli.calls import calling
from akv.cli.terminal import print_json, printable, progress
from akv.errors import AkvError, ConfigError
from akv.outcomes import StoreContents
from akv.protocol import operator
from akv.protocol.operator import OperatorReply, OperatorRequest, PromptFields, StoreRequest

_FIRST_ANSWER = 5.0  # seconds; a worker answers for its status at once
_LONGEST_FILE = 16 << 20  # characters
_MOST_TOKENS = 2 << 20  # more would not fit into a packet

_Found = dict[str, StoreContents | int]


class _Tokenized(msgspec.Struct):
    """What an engine's `/tokenize` returns."""

    tokens: list[int]


def run(args: argparse.Namespace) -> int:
    """Run `akv store`. It prompts outside any event loop, so that Ctrl-C works there."""
    on_worker = args.target.startswith("tcp://")
    request = StoreRequest(args.action, repair=getattr(args, "repair", False))
    if args.action == "remove":
        if not on_worker:
            raise ConfigError(
                "an entry's name depends on the model, so give the address of a worker that uses "
                "the store, such as tcp://127.0.0.1:5600"
            )
        request.prompt, request.have = _prompt(args), args.have
    if args.action == "clear" and not (args.yes or _confirmed()):
        progress("Nothing was changed.")
        return 1
    found = asyncio.run(_on_worker(args, request) if on_worker else _on_store(args.target, request))
    if args.json:
        print_json({name: _plain(each) for name, each in found.items()})
    else:
        print(*map(printable, _lines(found, request)), sep="\n")
    if args.action == "remove" and not any(found.values()):
        progress("No tier had this prompt. Its tokens, salt, adapter and media must all match.")
        return 1
    flawed = any(isinstance(f, StoreContents) and (f.damaged or f.blank) for f in found.values())
    return int(flawed and not request.repair)


async def _on_worker(args: argparse.Namespace, request: StoreRequest) -> _Found:
    """Have the rank at the address do everything, and each other rank its own memory tier."""

    async def ask(address: str, question: OperatorRequest, timeout: float) -> OperatorReply:
        with calling(address, args.key, args.runtime_key) as caller:
            answer = operator.decode_reply(await caller.ask(operator.encode(question), timeout))
        if answer.refusal is not None:
            raise AkvError(f"{address} answers: {answer.refusal}")
        return answer

    status = (await ask(args.target, OperatorRequest(), min(args.timeout, _FIRST_ANSWER))).status
    found, problems = _Found(), []
    for address in args.target, *(status.other_ranks if status else ()):
        try:
            answer = await ask(address, OperatorRequest(store=request), args.timeout)
            if answer.stores is None:
                raise AkvError(f"{address} runs a release of akv that has no `akv store`")
        except AkvError as error:  # a rank that fails must not keep the others from their part
            problems.append(str(error))
        else:
            found |= {name: _sum(each, found.get(name)) for name, each in answer.stores.items()}
        request = msgspec.structs.replace(request, shared=False)
    if problems:
        raise AkvError("; ".join(problems))
    if not found:
        raise ConfigError(f"{args.target} has no store of its own that this command can act on")
    return found


async def _on_store(given: str, request: StoreRequest) -> _Found:
    from akv.prefix.tier import Tier  # these import torch, which a worker's address does not need
    from akv.prefix.upkeep import shared
    from akv.runtime.load_backends import locate, tier_of

    try:
        tier = tier_of(given)
    except ValueError as error:
        raise ConfigError(f"{error}. A worker's address starts with tcp://") from None
    if not isinstance(tier, Tier):
        raise ConfigError("a memory tier is inside a worker: give its address, as tcp://host:port")
    if (place := locate(tier.settings)).scheme == "file":  # opening it would make a store there
        path = Path(unquote(urlsplit(place.url).path, errors="surrogateescape"))
        if not (path / "akv-store").is_dir():
            raise ConfigError(f"there is no store in {path}")
    match request.action:
        case "show":
            return {tier.name: await shared.contents(tier)}
        case "verify":
            return {tier.name: await shared.verify(tier, repair=request.repair)}
    return {tier.name: await shared.clear(tier)}


def _confirmed() -> bool:
    if not sys.stdin.isatty():
        raise ConfigError("there is no terminal to ask on: pass --yes to clear it")
    question = "This removes the entries of every model and tenant there. Type 'clear' to go on: "
    print(question, end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip() == "clear"


def _prompt(args: argparse.Namespace) -> PromptFields:
    salt = args.salt
    if args.cache_salt:
        from akv.integrations.common import digest_of_data

        salt = digest_of_data(args.cache_salt)
    try:
        "".join([salt, args.adapter or "", *dict(args.media).values()]).encode()
    except UnicodeEncodeError:
        raise ConfigError("--salt, --adapter and --media must be valid UTF-8") from None
    return PromptFields(_tokens(args.tokens), salt, args.adapter, dict(args.media))


def _tokens(path: str) -> list[int]:
    """Read token ids: a JSON list, an object with `tokens`, or numbers with any separators."""
    try:
        with open(0 if path == "-" else path, encoding="utf-8-sig", closefd=path != "-") as file:
            text = file.read(_LONGEST_FILE + 1)
    except UnicodeError:
        raise ConfigError(f"{path!r} is not UTF-8 text") from None
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read --tokens: {error}") from None
    if len(text) > _LONGEST_FILE:
        raise ConfigError(f"{path!r} is over {_LONGEST_FILE} characters long")
    try:
        if text.lstrip().startswith(("[", "{")):
            given = msgspec.json.decode(text, type=list[int] | _Tokenized)
            tokens = given if isinstance(given, list) else given.tokens
        else:
            tokens = list(map(int, re.findall(r"[^\s,;]+", text)))
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path!r} should hold token ids: {str(error)[:200]}") from None
    if not 0 < len(tokens) <= _MOST_TOKENS or not -(2**31) <= min(tokens) <= max(tokens) < 2**32:
        raise ConfigError(f"{path!r} should hold 1 to {_MOST_TOKENS} token ids of up to 32 bits")
    return tokens


def _sum(own: StoreContents | int, others: StoreContents | int | None) -> StoreContents | int:
    if isinstance(own, StoreContents) and isinstance(others, StoreContents):
        pairs = zip(dataclasses.astuple(own), dataclasses.astuple(others), strict=True)
        return StoreContents(*map(sum, pairs))
    return own + others if isinstance(own, int) and isinstance(others, int) else own


def _plain(found: StoreContents | int) -> dict[str, int]:
    return {"removed": found} if isinstance(found, int) else dataclasses.asdict(found)


def _lines(found: _Found, request: StoreRequest) -> Iterator[str]:
    for name, each in found.items():
        if isinstance(each, int):
            yield f"{name}: removed {each:,} entries"
            continue
        line = f"{name}: {each.entries:,} entries, {each.bytes:,} bytes"
        if request.action == "verify":
            line += f", {each.damaged:,} damaged, {each.blank:,} blank"
            line += ", which were removed" * bool(request.repair and (each.damaged or each.blank))
        yield line
