"""Which tokens a model must still compute, and where their keys and values live.

Every distinct prefix is one node with one slot in the KV cache. No tensors here: only ints.
"""

import heapq
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ..base import Row

# Eviction is a segmented LRU: a node is on probation until a second step uses it, then protected.
_LONG_ROW = 512  # tokens; a row this long is protected at once, since it is costly to recompute
_PROBATION_SHARE = 8  # nodes on probation are evicted first once they fill 1/8 of the limit


class _Node:
    __slots__ = ("children", "holds", "parent", "protected", "slot", "token")

    def __init__(self, parent: "_Node | None", token: int, slot: int) -> None:
        self.parent = parent
        self.token = token
        self.slot = slot
        self.children: dict[int, _Node] = {}
        self.holds = 0  # the rows that end here, and the children that are held
        self.protected = False  # if it is, so are its ancestors


class _Cursor(NamedTuple):
    node: _Node
    path: np.ndarray  # the slot of each token from the root to the node


class Branch(NamedTuple):
    """Consecutive tokens to compute. They are the last on `path`, the slots that they attend to."""

    tokens: list[int]
    path: np.ndarray

    @property
    def slots(self) -> list[int]:
        return self.path[-len(self.tokens) :].tolist()


class Plan(NamedTuple):
    branches: list[Branch]  # a node's ancestors come before it, unless they are cached
    reads: list[int]  # the slots whose logits are wanted, in order; a branch computes each


class PrefixTrie:
    def __init__(self, idle_limit: int) -> None:
        """`idle_limit` is how many tokens that no row holds the cache may grow to keep.

        So `slot_count` never exceeds the limit plus the most tokens that rows have held at once.
        Idle tokens past the limit stay until their slots are needed, so a long conversation is
        still there at its next turn. With a limit of 0, none stay.
        """
        self.idle_limit = idle_limit
        self.slot_count = 0
        self._free_slots: list[int] = []  # a heap: low slots first keeps live tokens together
        self._root = _Cursor(_Node(None, -1, -1), np.empty(0, dtype=np.int64))
        self._cursors: dict[Row, _Cursor] = {}
        # Idle nodes, the oldest first
        self._protected: OrderedDict[_Node, None] = OrderedDict()
        self._probation: OrderedDict[_Node, None] = OrderedDict()

    def plan(self, rows: Sequence[Row], counts: Sequence[int] | None = None) -> Plan:
        """Take in the rows' new tokens. The caller must then compute the branches.

        `counts` says at how many of its last positions each row wants logits: by default, one.
        """
        claimed = self._claim_cached(rows)  # first, so that no row evicts what a later one needs
        while not self.idle_limit and self._idle_count():
            self._evict()
        branches: list[Branch] = []
        prompts: dict[tuple[int, ...], _Cursor] = {}
        for row in rows:
            previous = start = self._cursors.get(row)
            if start is None:
                if row.prompt not in prompts:
                    prompts[row.prompt] = self._extend(self._root, row.prompt, branches)
                start = prompts[row.prompt]
            cursor = self._extend(start, row.output[len(start.path) - len(row.prompt) :], branches)
            self._cursors[row] = cursor
            self._hold(cursor.node)
            if previous is not None:
                self._drop(previous.node)
        for node in claimed:
            self._drop(node)

        new = {slot for branch in branches for slot in branch.slots}
        computed, reads = set(new), []
        for row, count in zip(rows, counts or [1] * len(rows), strict=True):
            cursor = self._cursors[row]
            self._protect(cursor, new)
            wanted = cursor.path[-count:].tolist()
            if not computed.issuperset(wanted):  # the cache has keys and values, but no logits
                branches += _branches_again(row.tokens[-count:], cursor.path, computed)
                computed.update(wanted)
            reads += wanted
        return Plan(branches, reads)

    def release(self, rows: Iterable[Row]) -> None:
        for row in rows:
            if cursor := self._cursors.pop(row, None):
                self._drop(cursor.node)

    def cached_length(self, tokens: Iterable[int]) -> int:
        """How many of these tokens, from the first, a new row would find computed."""
        return _descend(self._root.node, tokens)[1]

    def _claim_cached(self, rows: Sequence[Row]) -> list[_Node]:
        """Hold the last cached node of each row. The caller drops them."""
        new_prompts = {row.prompt for row in rows if row not in self._cursors}
        prompts = {prompt: _descend(self._root.node, prompt) for prompt in new_prompts}
        claimed = []
        for row in rows:
            cursor = self._cursors.get(row)
            node, length = (cursor.node, len(cursor.path)) if cursor else prompts[row.prompt]
            if node.children and length >= len(row.prompt):
                node, _ = _descend(node, row.output[length - len(row.prompt) :])
            self._hold(node)
            claimed.append(node)
        return claimed

    def _extend(self, cursor: _Cursor, tokens: Sequence[int], branches: list[Branch]) -> _Cursor:
        if not tokens:
            return cursor
        node, slots, new = cursor.node, [], []
        for token in tokens:
            if token not in node.children:
                node.children[token] = _Node(node, token, self._take_slot())
                new.append(token)
            node = node.children[token]
            slots.append(node.slot)
        path = np.concatenate([cursor.path, slots])
        if new:
            if branches and len(new) < len(path) and branches[-1].path[-1] == path[-len(new) - 1]:
                new = branches.pop().tokens + new
            branches.append(Branch(new, path))
        return _Cursor(node, path)

    def _take_slot(self) -> int:
        if not self._free_slots and self._idle_count() > self.idle_limit:
            self._evict()
        if self._free_slots:
            return heapq.heappop(self._free_slots)
        self.slot_count += 1
        return self.slot_count - 1

    def _protect(self, cursor: _Cursor, new: set[int]) -> None:
        node = cursor.node
        while node.parent is not None and not node.protected:
            node.protected = node.slot not in new or len(cursor.path) >= _LONG_ROW
            node = node.parent

    def _idle_list(self, node: _Node) -> OrderedDict[_Node, None]:
        return self._protected if node.protected else self._probation

    def _hold(self, node: _Node) -> None:
        while node.parent is not None:
            node.holds += 1
            if node.holds > 1:
                return
            self._idle_list(node).pop(node, None)
            node = node.parent

    def _drop(self, node: _Node) -> None:
        while node.parent is not None:
            node.holds -= 1
            if node.holds:
                return
            self._idle_list(node)[node] = None
            node = node.parent

    def _idle_count(self) -> int:
        return len(self._protected) + len(self._probation)

    def _evict(self) -> None:
        """Free the oldest idle node of a branch, and any nodes on probation below it."""
        is_probation_full = len(self._probation) > self.idle_limit // _PROBATION_SHARE
        oldest = next(iter(self._probation if is_probation_full else self._protected))
        assert oldest.parent is not None
        del oldest.parent.children[oldest.token]
        nodes = [oldest]
        while nodes:
            node = nodes.pop()
            del self._idle_list(node)[node]
            heapq.heappush(self._free_slots, node.slot)
            nodes += node.children.values()


def _descend(node: _Node, tokens: Iterable[int]) -> tuple[_Node, int]:
    """The deepest node that the tokens lead to, and how many of them that took."""
    length = 0
    for token in tokens:
        if token not in node.children:
            break
        node, length = node.children[token], length + 1
    return node, length


def _branches_again(tokens: list[int], path: np.ndarray, computed: set[int]) -> Iterator[Branch]:
    """Branches for those of a path's last tokens that no branch computes yet."""
    start = len(path) - len(tokens)
    for is_computed, group in groupby(range(start, len(path)), lambda i: path[i] in computed):
        if not is_computed:
            depths = list(group)
            yield Branch([tokens[depth - start] for depth in depths], path[: depths[-1] + 1])


def chunked(branches: Iterable[Branch], size: int) -> Iterator[list[Branch]]:
    """The branches in order, cut where needed into groups of at most `size` tokens."""
    chunk: list[Branch] = []
    room = size
    for tokens, path in branches:
        while len(tokens) >= room:
            yield [*chunk, Branch(tokens[:room], path[: len(path) - len(tokens) + room])]
            tokens, chunk, room = tokens[room:], [], size
        if tokens:
            chunk.append(Branch(tokens, path))
            room -= len(tokens)
    if chunk:
        yield chunk
