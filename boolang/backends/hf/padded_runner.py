"""The middle path: rows as padded batches, over transformers' own caches.

Each sequence starts from the longest state that it extends. Like sequences then share a pass.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import BaseModelOutput

from ..base import Row, once_each
from . import caches
from .families import context_length
from .runner import Frame, Framing, Runner
from .states import Batch, State, States, gathered

_BATCH_TOKENS = 4096  # padding included; bounds the activations
_WORTH_A_PASS = 32  # tokens that an extra pass must save, to repay reading the weights again
_STEP_COST = 8  # tokens of one long pass that take as long as a step of a Mamba
_PROMPT_TAIL = 16  # tokens that open a reply, which a chat template may not write again later


class Abilities(NamedTuple):
    """What a model's own cache is right for, beyond one more token for rows of one length."""

    pads: bool  # rows of different lengths can share a batch
    resumes: bool  # several tokens can be added at once
    positions: bool  # it is told each token's position


class CacheShape(NamedTuple):
    token_bytes: int
    row_bytes: int  # of recurrent states and the like
    is_plain: bool
    reads_its_state: bool  # when given several tokens; Mamba then starts afresh


def measure_cache(model: Any, framing: Framing, token: int) -> CacheShape:
    """Measured on two tokens, since a config does not say what its cache will hold."""
    tokens = torch.tensor([[token, token]], device=model.device)
    decoder = {"decoder_input_ids": tokens} if framing.encoder_decoder else {}
    cache = _cache_of(model(input_ids=tokens, **decoder, use_cache=True), framing)
    by_token, by_row = caches.sizes(cache)
    reads_its_state = all(
        model(input_ids=tokens, **{framing.cache_names[0]: with_nan}).logits.isnan().any()
        for with_nan in caches.copies_with_nan(cache)
    )
    token_bytes = by_token // (4 if decoder else 2)
    return CacheShape(token_bytes, by_row, caches.is_plain(cache), reads_its_state)


def _cache_of(result: Any, framing: Framing) -> Any:
    return next(result[name] for name in framing.cache_names if result.get(name) is not None)


@dataclass(eq=False)
class _Feed:
    """A sequence to compute, as far as `origin` does not hold it."""

    frame: Frame
    count: int
    origin: State | None

    @property
    def start(self) -> int:
        return self.origin.length if self.origin else 0

    @property
    def new(self) -> int:
        return len(self.frame.tokens) - self.start

    @property
    def unread(self) -> int:
        """The tokens before the first whose logits are wanted."""
        return len(self.frame.tokens) - self.count


class PaddedRunner(Runner):
    path = "padded"

    def __init__(
        self,
        model: Any,
        framing: Framing,
        abilities: Abilities,
        shape: CacheShape,
        cache_tokens: int | None,
    ) -> None:
        self._model, self._framing, self.can, self._shape = model, framing, abilities, shape
        self._widest = context_length(model.config.get_text_config()) or math.inf
        self.saves = not framing.encoder_decoder
        self.caches_prefixes = self.saves and abilities.resumes
        limit = math.inf if cache_tokens is None else cache_tokens
        self.states = States(shape.token_bytes, shape.row_bytes, limit)
        # Twice, since a pass reads the old cache while it writes the new one.
        self.token_bytes, self.row_bytes = 2 * shape.token_bytes, 2 * shape.row_bytes

    def last_logits(self, rows: Sequence[Row], counts: Sequence[int]) -> Tensor:
        frames = [self._framing.frame(row) for row in rows]
        row_of, reached = dict(zip(frames, rows, strict=True)), {}

        def compute(wanted: dict[Frame, int]) -> Iterator[tuple[Frame, Tensor]]:
            feeds = [self._feed(frame, count, row_of[frame]) for frame, count in wanted.items()]
            if self.caches_prefixes:
                self._read_ahead({feed: row_of[feed.frame].prompt for feed in feeds})
            elif not self.can.resumes:
                self._catch_up(feeds)
            for frame, logits, reached[frame] in self._run_all(feeds):
                yield frame, logits

        logits = once_each(frames, counts, compute)
        for row, frame in zip(rows, frames, strict=True):
            if state := reached[frame]:
                self.states.held[row] = state
        self.states.tidy()
        return logits

    def release(self, rows: Sequence[Row]) -> None:
        for row in rows:
            state = self.states.held.pop(row, None)
            if state and self.saves and state.length >= _WORTH_A_PASS:
                self.states.save(state)
        self.states.tidy()

    def cached_length(self, tokens: Sequence[int]) -> int:
        state = self.states.longest_prefix(Frame((), tuple(tokens)), len(tokens))
        return state.length if state and self.saves else 0

    def reserve(self, limit: int) -> int:
        if not self.saves:
            return 0
        self.states.byte_limit = limit
        return limit

    def _feed(self, frame: Frame, count: int, row: Row) -> _Feed:
        feed = _Feed(frame, count, self.states.held.get(row))
        if feed.new != count:
            feed.origin = self.states.longest_prefix(frame, feed.unread)
        if feed.origin:
            self.states.touch(feed.origin)
        return feed

    def _catch_up(self, feeds: Sequence[_Feed]) -> None:
        """For a cache that takes a token at a time: step on from it, or start afresh if quicker."""
        behind = [feed for feed in feeds if feed.origin and feed.new > 1]
        step_cost = _STEP_COST / (2 if len(behind) > 1 else 1)  # variants mostly share their steps
        near = [feed for feed in behind if feed.count == 1 and feed.new * step_cost < feed.start]
        for feed in set(behind) - set(near):
            feed.origin = None
        while near := [feed for feed in near if feed.origin and feed.new > 1]:
            frames = [Frame(f.frame.source, f.frame.tokens[: f.start + 1]) for f in near]
            steps = {x: _Feed(x, 1, feed.origin) for x, feed in zip(frames, near, strict=True)}
            states = {frame: state for frame, _, state in self._run_all(list(steps.values()))}
            for frame, feed in zip(frames, near, strict=True):
                feed.origin = states[frame]

    def _read_ahead(self, prompts: dict[_Feed, tuple[int, ...]]) -> None:
        """Stop to save a state wherever sequences fork now, or are likely to fork later."""
        feeds = [feed for feed in prompts if feed.unread > feed.start]
        shared = _common_length(*(feed.frame for feed in feeds)) if len(feeds) > 1 else 0
        shared = min([shared, *(feed.unread for feed in feeds)])
        users, earlier = Counter(prompts[feed] for feed in feeds), list(self.states.saved)

        def fork_from_earlier(feed: _Feed) -> int:
            return max((_common_length(feed.frame, state.frame) for state in earlier), default=0)

        def end_of_prompt(feed: _Feed) -> int:
            return len(prompts[feed]) - (_PROMPT_TAIL if users[prompts[feed]] == 1 else 1)

        for fork in (fork_from_earlier, lambda feed: shared, end_of_prompt):
            self._read_up_to(fork, feeds)

    def _read_up_to(self, fork: Callable[[_Feed], int], feeds: Sequence[_Feed]) -> None:
        branches: dict[Frame, list[_Feed]] = defaultdict(list)
        for feed in feeds:
            if (length := min(fork(feed), feed.unread)) > feed.start:
                branches[Frame((), feed.frame.tokens[:length])].append(feed)
        trunks = [_Feed(frame, 1, users[0].origin) for frame, users in branches.items()]
        worthwhile = [
            trunk
            for trunk in trunks
            if trunk.new * max(1, len(branches[trunk.frame]) - 1) >= _WORTH_A_PASS
        ]
        for frame, _, state in self._run_all(worthwhile):
            if state:
                self.states.save(state)
                for feed in branches[frame]:
                    feed.origin = state

    def _run_all(self, feeds: Sequence[_Feed]) -> Iterator[tuple[Frame, Tensor, State | None]]:
        kinds: dict[Hashable, list[list[_Feed]]] = defaultdict(lambda: [[]])
        for feed in sorted(feeds, key=lambda feed: sum(map(len, feed.frame))):
            groups = kinds[self._kind(feed)]
            if groups[-1] and not self._fit([*groups[-1], feed]):
                groups.append([])
            groups[-1].append(feed)
        for groups in kinds.values():
            for group in groups:
                yield from self._run(sorted(group, key=_stored_order))

    def _kind(self, feed: _Feed) -> Hashable:
        """Only feeds of one kind can share a pass."""
        if not feed.origin and self.can.pads:
            return None
        # A right-padded row's state cannot be continued, so only scoring pads on the right.
        new = feed.new if feed.count == 1 else None
        if not feed.origin or self._shape.is_plain:
            return (None if self.can.pads else feed.start), new
        return feed.origin.batch, new

    def _fit(self, feeds: Sequence[_Feed]) -> bool:
        """Whether one pass over these is small enough, and not too much of it is padding."""
        past, new = [feed.start for feed in feeds], [feed.new for feed in feeds]
        fed = [feed.new + (0 if feed.origin else len(feed.frame.source)) for feed in feeds]
        counts = [feed.count for feed in feeds]
        read = counts if self._pads_left(feeds) else [max(new) - min(new) + max(counts)]
        return (
            max(past) + max(new) <= self._widest
            and len(feeds) * max(fed) <= min(_BATCH_TOKENS, 1.25 * sum(fed) + 2 * _WORTH_A_PASS)
            and len(feeds) * max(past) <= 1.25 * sum(past) + 1024
            and len(feeds) * max(read) <= 2 * sum(counts) + 2 * _WORTH_A_PASS
        )

    def _pads_left(self, feeds: Sequence[_Feed]) -> bool:
        return self.can.pads and not feeds[0].origin

    def _run(self, feeds: Sequence[_Feed]) -> Iterator[tuple[Frame, Tensor, State | None]]:
        """Each feed's logits, and its state unless that is of no further use."""
        origins = [feed.origin for feed in feeds if feed.origin]
        past = gathered(origins) if origins else Batch(None, 0, 0, self._encoded(feeds))
        fed_width = max(feed.new for feed in feeds)
        spares = [0 if self._pads_left(feeds) else fed_width - feed.new for feed in feeds]
        kept = max(spare + feed.count for spare, feed in zip(spares, feeds, strict=True))
        inputs = self._inputs(feeds, spares, past, fed_width)
        result = self._model(**inputs, **self._framing.keeping(kept), use_cache=True)

        cache = _cache_of(result, self._framing)
        batch = Batch(cache, len(feeds), past.width + fed_width, past.encoded)
        logits = result.logits[:, -kept:].clone()
        # A NaN spreads to earlier positions of its own row, which another row might start from.
        has_nan = logits[:, -1].isnan().any(-1).tolist()
        for place, (feed, spare) in enumerate(zip(feeds, spares, strict=True)):
            state = None if spare or has_nan[place] else State(feed.frame, batch, place)
            yield feed.frame, logits[place, : kept - spare], state

    def _inputs(
        self, feeds: Sequence[_Feed], spares: Sequence[int], past: Batch, fed_width: int
    ) -> dict[str, Any]:
        device, width = self._model.device, past.width + fed_width
        lengths = torch.tensor([[len(feed.frame.tokens)] for feed in feeds])
        positions = torch.arange(-width, 0) + lengths + torch.tensor(spares)[:, None]
        # Padding repeats the row's own first or last token: a masked NaN would still spread.
        within = positions[:, -fed_width:].clamp(min=0).minimum(lengths - 1)
        rows = zip(feeds, within.tolist(), strict=True)
        tokens = torch.tensor([[feed.frame.tokens[i] for i in row] for feed, row in rows])

        inputs: dict[str, Any] = {self._framing.cache_names[0]: past.cache}
        if past.encoded:
            states: Any = past.encoded[0]
            inputs |= {
                "encoder_outputs": BaseModelOutput(states),
                "attention_mask": past.encoded[1],
            }
            return inputs | {"decoder_input_ids": tokens.to(device)}
        if self._shape.token_bytes or self._pads_left(feeds):  # a state has no past to mask
            inputs["attention_mask"] = (positions >= 0).long().to(device)
        if self.can.positions:
            inputs["position_ids"] = within.to(device)
        return inputs | {"input_ids": tokens.to(device)}

    def _encoded(self, feeds: Sequence[_Feed]) -> tuple[Tensor, ...]:
        if not self._framing.encoder_decoder:
            return ()
        sources = list(dict.fromkeys(feed.frame.source for feed in feeds))
        ids = pad_sequence(list(map(torch.tensor, sources)), True, -1).to(self._model.device)
        mask = (ids >= 0).long()
        encoder = self._model.get_encoder()
        states = encoder(input_ids=ids.where(ids >= 0, ids[:, :1]), attention_mask=mask)[0]
        places = torch.tensor([sources.index(feed.frame.source) for feed in feeds])
        return states[places], mask[places]


def _common_length(*frames: Frame) -> int:
    return len(commonprefix([frame.tokens for frame in frames]))  # type: ignore[type-var]


def _stored_order(feed: _Feed) -> tuple[int, int]:
    """In this order, a batch that goes on as it was needs no copy."""
    return (feed.origin.batch.serial, feed.origin.place) if feed.origin else (0, 0)
