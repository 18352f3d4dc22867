"""Models with every kind of cache, cut up among ranks in any way, and the oracle for them.

A model's cache is one logical tensor for each buffer, indexed by token and then by its own axes.
Nothing here knows a stride or an address.
"""

import itertools
import math
import random
import zlib
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch

import akv
from tests.support import devices

POISON = -1
PAGES = 2 * 48 + 1  # two groups of one-token pages can share them
_RAW = {1: torch.int8, 2: torch.int16, 4: torch.int32}


@dataclass
class Part:
    """What each layer of a family has. `unit` is what one entry of the logical tensor is for."""

    role: str
    shape: dict
    dtype: torch.dtype = torch.float32
    unit: str = "token"  # or "page", or "request"
    paired: bool = False  # it has keys and values
    sharded: str | None = None
    format: str = ""
    tokens_per_row: int = 1
    optional: bool = False


@dataclass
class Family:
    """Layers that are alike."""

    name: str
    layers: list
    parts: list
    window: int | None = None
    sinks: int = 0
    page_tokens: int | None = None  # where it is part of the format
    shares: str | None = None

    @property
    def state(self):
        return self.parts[0].unit == "request"

    def attends(self, token, tokens):
        """Whether the query that follows `tokens` tokens sees `token`."""
        return self.window is None or token < self.sinks or token > tokens - self.window


def attention(heads=2, dim=4, **options):
    return Part("", {"head": heads, "dim": dim}, paired=True, sharded="head", **options)


def draw_model(rng):
    def heads():
        return rng.choice([1, 2, 3, 4, 6])

    def quantised(dtype, unit, **options):
        count = heads()
        scale = Part("scale", {"head": count}, unit=unit, paired=True, sharded="head")
        return [attention(count, dtype=dtype, **options), scale]

    def state():
        wide = rng.choice([4, 6])
        shapes = {"conv": {"channel": wide, "tap": 3}, "recurrent": {"channel": wide, "dim": 2}}
        return [
            Part(role, each, unit="request", sharded="channel") for role, each in shapes.items()
        ]

    def window():
        return {"window": rng.choice([1, 5, 8, 17, 100]), "sinks": rng.choice([0, 0, 1, 4])}

    kinds = {
        "full": ([attention(heads(), rng.choice([1, 4]))], {}),
        "wide": ([attention(heads(), 6)], {}),
        "short": ([attention(heads())], window()),
        "long": ([attention(heads(), dtype=torch.bfloat16)], window()),
        "mla": ([Part("", {"dim": 6}), Part("rope", {"dim": 2})], {}),
        "fp8": (quantised(torch.float8_e4m3fn, "page"), {"page_tokens": rng.choice([2, 4])}),
        "fp4": (quantised(torch.uint8, "token", format="e2m1x2"), rng.choice([{}, window()])),
        "mamba": (state(), {}),
        "compressed": (
            [attention(heads()), Part("index", {"dim": 3}, tokens_per_row=rng.choice([2, 4]))],
            rng.choice([{}, window()]),
        ),
    }
    names = rng.sample(list(kinds), rng.randint(1, 4))
    order = names + rng.choices(names, k=rng.randint(0, 3))
    rng.shuffle(order)
    layers = {name: [n for n, kind in enumerate(order) if kind == name] for name in names}
    model = [Family(name, layers[name], kinds[name][0], **kinds[name][1]) for name in names]
    if rng.random() < 0.3:
        model.append(Family("drafter", [len(order)], [attention(heads(), 2)], shares=names[0]))
    return model


def logical(model, tokens, salt=0):
    """Number every element. Types too narrow for that get a hash of the number, never poison."""
    tensors, first = {}, salt * 1_000_003
    for family in model:
        for layer, part in itertools.product(family.layers, family.parts):
            units = {"token": part.tokens_per_row, "page": family.page_tokens}
            per = units.get(part.unit, max(tokens, 1))
            shape = (1 + part.paired, -(-tokens // per), *part.shape.values())
            numbers = first + np.arange(math.prod(shape)).reshape(shape)
            first += numbers.size
            if (size := part.dtype.itemsize) < 4:
                numbers = numbers * 2654435761 % 2**32 % (2 ** (8 * size - 1) - 1)
            tensors[layer, part.role] = numbers
    return tensors


@dataclass
class Topology:
    """`cuts` are the layers at which a new pipeline stage starts.

    Each tensor-parallel rank is `context` ranks, which take `interleave` rows at a time in turn.
    """

    tensor: int = 1
    cuts: list = field(default_factory=list)
    context: int = 1
    interleave: int = 1

    @classmethod
    def draw(cls, rng, model, contexts=(1,)):
        layers = sum(len(family.layers) for family in model)
        cuts = rng.sample(range(1, layers), min(rng.choice([0, 0, 1, 2]), layers - 1))
        if (context := rng.choice(contexts)) > 1:  # tests take time for each rank, so 4 at most
            tensor, cuts = (
                rng.choice([(1, []), (2, []), (1, cuts[:1])]) if context == 2 else (1, [])
            )
            return cls(tensor, cuts, context, rng.choice([1, 1, 2, 3, 4]))
        return cls(rng.choice([1, 1, 2, 3, 4]), sorted(cuts))

    @property
    def size(self):
        return self.tensor * self.context * (len(self.cuts) + 1)

    def build(self, model, seed):
        return [Rank(model, self, rank, seed) for rank in range(self.size)]


class Rank:
    """One rank's tensors, in axis orders, packings and page sizes that `seed` draws."""

    def __init__(self, model, topology, rank, seed, pages=PAGES):
        self._rng, self._pages = random.Random(f"{seed}/{rank}"), pages
        tensor_rank, self._turn = divmod(rank, topology.context)
        stage, self._index = divmod(tensor_rank, topology.tensor)
        self._topology, self._seed = topology, seed
        self._ranks, edges = topology.tensor, [0, *topology.cuts, math.inf]
        self.storage, self._views, self.families, groups = [], {}, {}, {}
        self._twins = []  # the oracle works on the host: its tensors, and the cache's on a device
        for family in model:
            if layers := [n for n in family.layers if edges[stage] <= n < edges[stage + 1]]:
                size = None if family.state else family.page_tokens or self._draw_size(family)
                self.families[family.name] = family, size
                groups[family.name] = akv.Group(
                    *(self._buffers(family, part, layers, size) for part in family.parts),
                    window=family.window,
                    sinks=family.sinks,
                    state=family.state,
                    shares=family.shares if family.shares in groups else None,
                )
        self.cache = akv.Cache(groups)

    def _draw_size(self, family):
        """Every rank has whole runs of whole rows in each page."""
        least = math.lcm(*(part.tokens_per_row for part in family.parts))
        if self._topology.context > 1:
            least *= self._topology.context * self._topology.interleave
        return least * self._rng.choice(
            [n for n in (1, 2, 3, 4, 8, 16) if n == 1 or n * least <= 24]
        )

    def _turns(self, family, part):
        """How many ranks take a part's tokens in turn. The engine replicates some parts."""
        replicated = zlib.crc32(f"{self._seed}/{family.name}/{part.role}".encode()) % 5 == 0
        mixed = replicated and len(family.parts) > 1
        return 1 if part.unit != "token" or family.page_tokens or mixed else self._topology.context

    def draw_tables(self, tokens):
        """No table has the last page, which is what `NO_PAGE` would index."""
        tables, free = {}, {}
        for name, (family, size) in self.families.items():
            pool = free.setdefault(family.shares or name, list(range(self._pages - 1)))
            count = -(-tokens // (size or max(tokens, 1)))
            pages = self._rng.sample(pool, count)
            pages = self._rng.choice([pages, sorted(pages), pool[:count]])
            pool[:] = [page for page in pool if page not in pages]
            for position in range(count if size else 0):
                span = range(position * size, (position + 1) * size)
                stale = not any(family.attends(token, tokens) for token in span)
                if stale and self._rng.random() < 0.7:  # otherwise the engine has left it there
                    pages[position] = akv.NO_PAGE
            tables[name] = pages
        return tables

    def store(self, tensors, tables, keep=lambda name, token: True, layers=None):
        """Put this rank's part of each token for which `keep` holds into its page."""
        with self._mirrored():
            self._store(tensors, tables, keep, layers)

    def _store(self, tensors, tables, keep, layers=None):
        for (name, layer, role), (view, part, where) in self._views.items():
            if layers is not None and layer not in layers:
                continue
            values, (family, size) = tensors[layer, role][:, :, *where], self.families[name]
            turns, run = self._turns(family, part), self._topology.interleave
            _, subpages, rows, *_ = view[0].shape
            own = [n for n in range(values.shape[1]) if n // run % turns == self._turn % turns]
            for row, entry in enumerate(own):
                token = entry * (size if part.unit == "page" else part.tokens_per_row)
                if not keep(name, token):
                    continue
                position, within = divmod(row, subpages * rows)
                if (page := tables[name][position]) != akv.NO_PAGE:
                    for half, half_values in zip(view, values, strict=True):
                        half[page, *divmod(within, rows)] = half_values[entry]

    def check(self, tensors, tables, tokens, have=None):
        """Assert that it has what it needs, and poison outside the request. Count what it has."""

        def new(name, token):
            token = tokens - 1 if self.families[name][0].state else token
            return (have or {}).get(name, 0) <= token < tokens

        def needed(name, token):
            return new(name, token) and self.families[name][0].attends(token, tokens)

        def allowed(name, token):
            family, size = self.families[name]
            start = token - token % (size or 1)
            page = range(start, start + (size or 1))
            return new(name, token) and any(family.attends(each, tokens) for each in page)

        with self._mirrored():
            actual = self._take()
            self._store(tensors, tables, needed)
            least = self._take()
            self._store(tensors, tables, allowed)
            most = self._take()
        for found, must, may in zip(actual, least, most, strict=True):
            assert np.array_equal(found[must != POISON], must[must != POISON]), "wrong or missing"
            assert ((found == may) | (found == POISON)).all(), "a byte outside the request changed"
        return sum(found.itemsize * np.count_nonzero(found != POISON) for found in actual)

    @contextmanager
    def _mirrored(self):
        """Bytes that do not change are written back as they were, so a send may be reading them."""
        for host, twin in self._twins:
            host.copy_(twin)
        yield
        for host, twin in self._twins:
            twin.copy_(host)

    def _placed(self, host):
        if devices.on_host():
            return host
        self._twins.append((host, twin := host.to(devices.device(), copy=True)))
        return twin

    def _take(self):
        """Return a copy of all memory, and poison it."""
        copies = [array.copy() for array in self.storage]
        for array in self.storage:
            array.fill(POISON)
        return copies

    def _buffers(self, family, part, layers, page_tokens):
        rng, sizes, shards = self._rng, dict(part.shape), {}
        where = [slice(None)] * len(sizes)
        if part.sharded:
            total = sizes[part.sharded]
            first = self._index * total // self._ranks
            stop = max(first + 1, (self._index + 1) * total // self._ranks)
            where[list(sizes).index(part.sharded)] = slice(first, stop)
            sizes[part.sharded], shards = stop - first, {part.sharded: (first, total)}
        tokens, options = {}, {"role": part.role, "format": part.format, "optional": part.optional}
        if part.unit == "token":
            turns, options["tokens_per_row"] = self._turns(family, part), part.tokens_per_row
            rows = page_tokens // part.tokens_per_row // turns
            split = rng.choice([n for n in (1, 2, 3, 4) if rows % n == 0])
            tokens = rng.choice([{"token": rows}, {"subpage": split, "token": rows // split}])
            if turns > 1:
                run = self._topology.interleave * part.tokens_per_row
                options["interleave"] = None if self._topology.interleave == rows else run
                shards["token"] = self._turn * run, turns * run
        usual = {"page": self._pages} | tokens | sizes
        together = part.paired and rng.random() < 0.5
        stacked = layers[-1] - layers[0] == len(layers) - 1 and rng.random() < 0.4
        outer = {"layer": len(layers)} if stacked else {}
        outer |= {"kv": 2} if together else {}
        axes = [*outer, *usual]
        if rng.random() < 0.7:
            rng.shuffle(axes)
        *shape, last = ((outer | usual)[name] for name in axes)
        pad, entries = rng.choice([0, 0, 1]), {}
        for start in layers[:1] if stacked else layers:
            made, halves = [], {layer: [] for layer in (layers if stacked else [start])}
            for _ in range(1 + (part.paired and not together)):
                raw = torch.full([*shape, last + pad], POISON, dtype=_RAW[part.dtype.itemsize])
                self.storage.append(raw.numpy())
                made.append(self._placed(raw).view(part.dtype)[..., :last])
                view = raw.numpy()[..., :last].transpose([axes.index(a) for a in outer | usual])
                for layer, own in zip(halves, view if stacked else [view], strict=True):
                    halves[layer] += list(own) if together else [own]
            entries[start] = made if made[1:] else made[0]
            for layer, views in halves.items():
                views = [view[:, *[None] * (2 - len(tokens))] for view in views]
                self._views[family.name, layer, part.role] = views, part, where
        return akv.Buffers(entries, " ".join(axes), shards=shards, **options)


def draw_have(rng, rank, tokens):
    """A prefix for each group: whole pages, or everything."""
    return {
        name: rng.choice([0, 0, rng.randrange(0, tokens, size or tokens), tokens])
        for name, (_, size) in rank.families.items()
    }
