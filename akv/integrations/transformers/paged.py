"""Running a transformers model on a cache that is kept in pages."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel

from akv.cache.cache import Cache
from akv.cache.layout import NO_PAGE
from akv.errors import ConfigError, LayoutError, PageError
from akv.integrations.transformers.memory import PageMemory
from akv.integrations.transformers.parts import CacheSurvey, LayerPart, states_of
from akv.integrations.transformers.watched import WatchedCache
from akv.ticket import is_count

Tables = Mapping[str, Sequence[int]]


class PagedKV:
    """Pages shaped for `model`, and forward passes that read and write them.

    The groups are "full", "compressed N", "window N" and "state", as far as the model has such
    layers. A sparse indexer's keys are in "full", or in "compressed N" if there is one for every N
    tokens. A drafter's groups are "drafter", "drafter window N" and so on. Those take their pages
    from the model's first group, in the same memory, and fit as many tokens into a page as it has
    room for.

    Args:
        model: A causal language model on one device.
        pages: How many pages each group of attention has.
        page_tokens: How many tokens one of them holds. "compressed N" rounds it up to a
            multiple of N.
        states: How many pages the group of state has. A request takes one.
        drafter: A second model, for speculative decoding. Its layer numbers continue the first's.

    Attributes:
        cache: The pages, for a `Runtime` and a `PagePool`.
        memory: The bytes behind each of the model's groups, a row for each page.

    Raises:
        LayoutError: A model caches something other than full, windowed, sparse or compressed
            attention, and convolution or recurrent state.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        pages: int,
        page_tokens: int = 16,
        *,
        states: int = 8,
        drafter: PreTrainedModel | None = None,
    ) -> None:
        for name, count in ("pages", pages), ("page_tokens", page_tokens), ("states", states):
            if not is_count(count) or count < 1:
                raise LayoutError(f"{name} must be an integer of at least 1, not {count!r}")
        self._target = _PagedModel(model, 0)
        self._drafter = (
            None if drafter is None else _PagedModel(drafter, self._target.survey.layers)
        )
        drafted = self._drafter.parts if self._drafter else []
        memory = PageMemory(self._target.parts, drafted, pages, page_tokens, states, model.device)
        self._places = memory.places
        self.memory = memory.slabs
        self.cache = Cache(memory.groups)

    @torch.inference_mode()
    def run(
        self,
        ids: Sequence[int],
        pages: Tables,
        *,
        history: int = 0,
        drafter: bool = False,
        on_layer: Callable[[int], object] = lambda _: None,
        **options: Any,
    ) -> torch.Tensor:
        """Run one request's next tokens, write their cache into `pages`, and return their logits.

        Attention can be taken back by running with a shorter `history`. State cannot: its page
        holds that of the last run. A model with compressed rows has state too.

        After a history, a model with recurrent state takes one forward pass for each token. Some
        such layers of transformers ignore their state when they are given several tokens.

        Args:
            ids: The tokens.
            pages: Page tables that cover them and the history, as from a `PagePool`.
            history: How many tokens come before these, and are in the pages already.
            drafter: Run the drafter instead of the model.
            on_layer: Called on this thread with each layer's number, as soon as the layer is in
                its pages for good: the cue for `Stream.feed`.
            options: For the model, such as `logits_to_keep=1`.

        Raises:
            PageError: A token has no page, and is not behind a window. Nothing was written.
        """
        if len(ids) == 0:
            raise ConfigError("there are no tokens to run")
        model = self._model(drafter)
        if history and len(ids) > 1 and any(part.kind == "recurrent" for part in model.parts):
            self._slots(model, pages, history, history + len(ids))  # so that it raises first
            keep, each = options.pop("logits_to_keep", 0), []
            for number, token in enumerate(ids):
                if number == len(ids) - 1:
                    options["on_layer"] = on_layer
                each.append(
                    self.run([token], pages, history=history + number, drafter=drafter, **options)
                )
            return torch.cat(each)[slice(-keep, None) if isinstance(keep, int) else keep]
        past, stop = WatchedCache(self._layers(model, pages, history)), history + len(ids)
        slots = self._slots(model, pages, history, stop)
        waiting, unwritten = dict(model.layers), {p for p in model.parts if not p.is_state}

        def finish(number: int) -> None:
            layer = past.layers[number - model.first]
            for part in waiting.pop(number):
                if part.is_state:
                    group, tensor = self._places[part]
                    tensor[slots[group][0]] = states_of(layer, part.kind)[part.slot]
            if self.cache.device.type == "cuda":
                torch.cuda.current_stream(self.cache.device).synchronize()
            on_layer(number)

        def is_final(number: int, running: int) -> bool:
            if not unwritten.isdisjoint(parts := waiting[number]):
                return False
            if not any(part.kind in ("conv", "recurrent") for part in parts):
                return True
            # Models update these in place, unseen. They are final once a later layer is running.
            # Where transformers does not count their tokens, they wait for the end of the run.
            seen = getattr(past.layers[number - model.first], "cumulative_length_linear", None)
            return number < running and bool(seen == stop)

        def write(index: int, new: dict[tuple[str, int | str], torch.Tensor]) -> None:
            running = model.first + index
            for part in waiting[running]:
                if (rows := new.get((part.kind, part.slot))) is not None:
                    group, tensor = self._places[part]
                    page, offset, row = slots[group]
                    tensor[page, offset] = rows[row if part.kind == "compressed" else row - history]
                    unwritten.discard(part)
            for number in list(waiting):
                if is_final(number, running):
                    finish(number)

        past.watcher = write
        prompt = torch.as_tensor(ids, device=self.cache.device)[None]
        options[model.survey.argument] = past
        logits: torch.Tensor = model.module(prompt, use_cache=True, **options).logits
        past.watcher = None  # or else a cycle would keep the tensors until the next collection
        for number in list(waiting):
            finish(number)
        return logits[0]

    @torch.inference_mode()
    def load(self, pages: Tables, tokens: int, *, drafter: bool = False) -> DynamicCache:
        """Copy a request of `tokens` tokens out of `pages`, for transformers to continue.

        The model takes the result as the argument that `cache_argument` names.

        Raises:
            PageError: A token has no page, and is not behind a window.
        """
        past = DynamicCache()
        past.layers = self._layers(self._model(drafter), pages, tokens)
        return past

    def _model(self, drafter: bool) -> "_PagedModel":
        if (model := self._drafter if drafter else self._target) is None:
            raise ConfigError("this PagedKV was given no drafter")
        return model

    def _layers(self, model: "_PagedModel", pages: Tables, tokens: int) -> list[Any]:
        """Return transformers' own cache layers, with the first `tokens` tokens of `pages`."""
        if not is_count(tokens):
            raise PageError(f"a count of tokens must be an integer of at least 0, not {tokens!r}")
        layers = model.survey.empty_layers()
        if not tokens:
            return layers
        slots = self._slots(model, pages, 0, tokens)
        for number, parts in model.layers.items():
            layer, attention = layers[number - model.first], []
            for part in parts:
                group, tensor = self._places[part]
                page, offset, _ = slots[group]
                if part.kind == "compressed":
                    layer.compressed_states[part.slot] = tensor[page, offset][None]
                elif part.kind == "tail":
                    layer.compression_tails[part.slot] = tensor[page]
                elif part.is_state:
                    getattr(layer, f"update_{part.kind}_state")(tensor[page], part.slot)
                else:
                    attention.append(tensor[page, offset].transpose(0, 1)[None])
            if len(attention) == 1:
                attention.append(attention[0][..., :0])  # values of no width
            if attention:
                layer.update(*attention)  # a window keeps only the tokens that it sees
                if layer.is_sliding:
                    layer.cumulative_length = tokens
            if hasattr(layer, "cumulative_length_linear"):
                layer.cumulative_length_linear.fill_(tokens)
        return layers

    def _slots(
        self, model: "_PagedModel", pages: Tables, start: int, stop: int
    ) -> dict[str, tuple[torch.Tensor, ...]]:
        """For each group, return the page, offset and number of each row that has a page."""
        slots: dict[str, tuple[torch.Tensor, ...]] = {}
        for name, part in {self._places[part].group: part for part in model.parts}.items():
            if not isinstance(pages, Mapping) or name not in pages:
                raise PageError(f"pages must map the group {name!r} to its page table")
            group, table = self.cache.groups[name], torch.tensor([*pages[name], NO_PAGE])
            size, step = group.page_tokens or 1, part.tokens_per_row
            positions = torch.arange(start - start % step, stop, step)  # of each row's first token
            if part.is_state:
                positions = torch.arange(1)
            page = table[(positions // size).clamp(max=len(table) - 1)]
            stale = (page == NO_PAGE) & (positions <= stop - (part.window or stop + 1))
            if (bad := ~stale & ((page < 0) | (page >= group.pages))).any():
                raise PageError(
                    f"token {int(positions[bad][0])} has no page in group {name!r}, which has "
                    f"pages 0 to {group.pages - 1}: its table gives {int(page[bad][0])}"
                )
            kept = positions[~stale]
            slots[name] = page[~stale], kept % size // step, kept // step
        return slots


class _PagedModel:
    """A model and the parts of its cache, with its layers numbered from `first`."""

    def __init__(self, module: PreTrainedModel, first: int) -> None:
        self.module, self.first, self.survey = module, first, CacheSurvey(module)
        self.parts = [part._replace(layer=first + part.layer) for part in self.survey.parts]
        self.layers: dict[int, list[LayerPart]] = {}
        for part in self.parts:
            self.layers.setdefault(part.layer, []).append(part)
