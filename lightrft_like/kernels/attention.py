"""Attention in which a token sees two spans of keys: its prompt's, and its own response's up to itself.

A vector's lanes hold the queries of neighbouring tokens that share a key head. So keys and values are read in place,
and a softmax never sums across lanes. Training, prefill and decoding differ only in their table of spans.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from numba import njit
from torch import Tensor
from torch.autograd.function import once_differentiable

from lightrft_like.kernels import LANES, MAX_DIM
from lightrft_like.kernels.launch import blank, kernel, thread, threads
from lightrft_like.kernels.products import Rows, multiply
from lightrft_like.kernels.vectors import Floats, Integers, exp, filled, if_less, inlined, load, scratch, store, total

_CHUNK = 96  # keys at a time, whose scores stay in the first-level cache
# A table has a row per token: its place among the queries, then start and length of the shared span, and of its own.
_COLUMNS = 5
# Keys and values, [slots, key heads, length, dim]. A span starts at `slot * key heads * length + position`.
Store = Sequence[Tensor]
Block = tuple[Integers, int, int, int, int, int]  # the table, key heads, queries per key head; head, first lane, lanes


@inlined
def _block(table: Integers, tokens: int, heads: int, group: int, head: int, index: int) -> Block:
    return table, heads, group, head, index * LANES, min(LANES, tokens * group - index * LANES)


@inlined
def _place(block: Block, lane: int) -> int:
    """Of a lane's query in [tokens * heads]."""
    table, heads, group, head, first, _ = block
    token, member = divmod(first + lane, group)
    return (table[token * _COLUMNS] * heads + head) * group + member


@njit(error_model="numpy")
def _gather(columns: Floats, source: Floats, block: Block, dim: int, scale: float) -> None:
    """Into [dim, LANES], with zeros in spare lanes."""
    for lane in range(block[5]):
        row = source + _place(block, lane) * dim
        for index in range(dim):
            columns[index * LANES + lane] = row[index]
    for lane in range(block[5], LANES):
        for index in range(dim):
            columns[index * LANES + lane] = 0
    for index in range(0, dim * LANES, LANES):
        store(columns + index, load(columns + index) * scale)


@inlined
def _scale(target: Floats, source: Floats, dim: int, factor: float) -> None:
    for column in range(0, dim, LANES):
        store(target + column, load(source + column) * factor)


@inlined
def _add_product(
    output: Floats, left: Rows, step: int, right: Floats, rows: int, depth: int, dim: int, ahead: Floats
) -> None:
    """[rows, dim] += [rows, depth] @ [depth, dim]"""
    for column in range(0, dim, LANES):
        multiply((output + column, dim), left, step, (right + column, dim), rows, depth, True, ahead)
        ahead = ahead + LANES * max(rows, depth)


@njit(error_model="numpy")
def _run(block: Block, side: int, lane: int, seen: Floats) -> tuple[int, int, int]:
    """The lanes from `lane` on whose spans start at the same key: that key, the longest span, and the next lane."""
    table, _, group, _, first, lanes = block
    start, longest = table[(first + lane) // group * _COLUMNS + 1 + 2 * side], 0
    store(seen, 0)
    for other in range(lane, lanes):
        entry = (first + other) // group * _COLUMNS + 1 + 2 * side
        if table[entry] != start:
            return start, longest, other
        seen[other], longest = table[entry + 1], max(longest, table[entry + 1])
    return start, longest, lanes


@njit(error_model="numpy")
def _chunks(block: Block, seen: Floats) -> Iterator[tuple[int, int, int, int, int]]:
    """Pieces of spans: the side, the first key, the keys, the first lane, the lanes. `seen` gets each lane's keys."""
    for side in range(2):
        lane = 0
        while lane < block[5]:
            start, longest, end = _run(block, side, lane, seen)
            for done in range(0, longest, _CHUNK):
                yield side, start + done, min(_CHUNK, longest - done), lane, end - lane
                store(seen, load(seen) - _CHUNK)
            lane = end


@inlined
def _clear(columns: Floats, dim: int) -> None:
    for index in range(dim):
        store(columns + index * LANES, 0)


@kernel
def _forward(packed: Any) -> None:
    output, normalisers, query, table, tokens, heads, group, dim, scale = packed[0][:9]
    stores = packed[0][9:12], packed[0][12:]
    queries, sums, scores, seen, fading = scratch(), scratch(), scratch(), scratch(), scratch()
    blocks = -(-tokens * group // LANES)
    for job in range(thread(), heads * blocks, threads()):
        block = _block(table, tokens, heads, group, job // blocks, job % blocks)
        _gather(queries, query, block, dim, scale)
        _clear(sums, dim)
        peak, mass = filled(-3e38), filled(0)
        for side, start, count, first, lanes in _chunks(block, seen):
            keys, values, length = stores[side]
            at, limit, before = (block[3] * length + start) * dim, load(seen), peak
            multiply((scores, LANES), (keys + at, dim), 1, (queries, LANES), count, dim, False, values + at)
            for key in range(count):
                score = if_less(key, limit, load(scores + key * LANES), -math.inf)
                store(scores + key * LANES, score)
                peak = if_less(peak, score, score, peak)
            store(fading, exp(before - peak))
            mass = mass * load(fading)
            for key in range(count):
                weight = exp(load(scores + key * LANES) - peak)
                store(scores + key * LANES, weight)
                mass = mass + weight
            for lane in range(first, first + lanes):
                _scale(sums + lane * dim, sums + lane * dim, dim, fading[lane])
            following = keys + at + count * dim
            _add_product(sums + first * dim, (scores + first, 1), LANES, values + at, lanes, count, dim, following)
        store(scores, peak)
        store(seen, mass)
        for lane in range(block[5]):
            _scale(output + _place(block, lane) * dim, sums + lane * dim, dim, 1 / seen[lane])
            normalisers[_place(block, lane)] = scores[lane] + math.log(seen[lane])


@kernel
def _backward(packed: Any) -> None:
    d_query, d_keys, d_values, copies, upstream, output, normalisers, query, table = packed[0][:9]
    tokens, heads, group, dim, scale, keys, values, length = packed[0][9:]
    queries, query_rows, upstreams, upstream_rows = scratch(), scratch(), scratch(), scratch()
    sums, weights, d_scores, seen = scratch(), scratch(), scratch(), scratch()
    for job in range(thread(), copies * heads, threads()):  # each adds to a copy of a head's gradients of its own
        for index in range(job // heads, -(-tokens * group // LANES), copies):
            block = _block(table, tokens, heads, group, job % heads, index)
            _gather(queries, query, block, dim, scale)
            _gather(upstreams, upstream, block, dim, 1.0)
            _gather(seen, normalisers, block, 1, 1.0)
            normaliser = load(seen)
            for lane in range(block[5]):
                row, along = _place(block, lane) * dim, filled(0)
                _scale(query_rows + lane * dim, query + row, dim, scale)
                _scale(upstream_rows + lane * dim, upstream + row, dim, 1.0)
                for column in range(row, row + dim, LANES):
                    along = along + load(upstream + column) * load(output + column)
                seen[lane] = total(along)
            mean = load(seen)
            _clear(sums, dim)
            for _, start, count, first, lanes in _chunks(block, seen):
                at, into, limit = (block[3] * length + start) * dim, (job * length + start) * dim, load(seen)
                multiply((weights, LANES), (keys + at, dim), 1, (queries, LANES), count, dim, False, values + at)
                multiply((d_scores, LANES), (values + at, dim), 1, (upstreams, LANES), count, dim, False, d_keys + into)
                for key in range(count):
                    weight = if_less(key, limit, exp(load(weights + key * LANES) - normaliser), 0)
                    store(weights + key * LANES, weight)
                    store(d_scores + key * LANES, weight * (load(d_scores + key * LANES) - mean))
                own, shifted = first * dim, d_scores + first
                _add_product(sums + own, (shifted, 1), LANES, keys + at, lanes, count, dim, d_values + into)
                _add_product(d_keys + into, (shifted, LANES), 1, query_rows + own, count, lanes, dim, keys + at)
                _add_product(
                    d_values + into, (weights + first, LANES), 1, upstream_rows + own, count, lanes, dim, keys + at
                )
            for lane in range(block[5]):
                _scale(d_query + _place(block, lane) * dim, sums + lane * dim, dim, scale)


@kernel
def _append(packed: Any) -> None:
    keys, values, key, value, table, tokens, heads, dim, length = packed[0]
    for job in range(thread(), tokens * heads, threads()):
        row, head = job // heads * _COLUMNS, job % heads
        source, target = (table[row] * heads + head) * dim, (head * length + table[row + 3] + table[row + 4] - 1) * dim
        for column in range(0, dim, LANES):
            store(keys + target + column, load(key + source + column))
            store(values + target + column, load(value + source + column))


def decode(query: Tensor, key: Tensor, value: Tensor, table: Tensor, shared: Store, own: Store, scale: float) -> Tensor:
    """[1, heads, tokens, dim] -> [1, tokens, heads, dim]. A token's key and value become the last of its own span."""
    query, key, value = (tensor.transpose(1, 2).contiguous() for tensor in (query, key, value))
    _append(*own, key, value, table, *key.shape[1:], own[0].shape[2])
    return _attend(query, table, shared, own, scale)[0]


def _attend(query: Tensor, table: Tensor, shared: Store, own: Store, scale: float) -> tuple[Tensor, Tensor]:
    """The output, [1, tokens, heads, dim] like `query`, and the softmax's log-sum-exp."""
    output, normalisers = blank(query), query.new_empty(query.shape[:3])
    stores = *shared, shared[0].shape[2], *own, own[0].shape[2]
    _forward(output, normalisers, query, table, *_sizes(query, own[0], table), float(scale), *stores)
    return output, normalisers


def _sizes(query: Tensor, keys: Tensor, table: Tensor) -> tuple[int, int, int, int]:
    (_, tokens, queries, dim), heads = query.shape, keys.shape[1]
    assert table.shape == (tokens, _COLUMNS) and dim == keys.shape[3] <= MAX_DIM and not queries % heads
    return tokens, heads, queries // heads, dim


def table_of(groups: list[list[int]], absent: list[int]) -> Tensor:
    """For a row of groups. `absent` counts, per group, the prompt's first tokens that have keys and no queries."""
    segments, start = [], 0
    for (prompt, *responses), missing in zip(groups, absent, strict=True):
        segments.append((start, 0, start, missing, prompt - missing))
        shared, start = start, start + prompt
        for length in responses:
            segments.append((shared, prompt, start, 0, length))
            start += length
    columns = torch.tensor(segments)
    counts, places = columns[:, 4], torch.arange(int(columns[:, 4].sum()))
    columns[:, 3] += 1 + counts - counts.cumsum(0)
    table = torch.column_stack([places, columns[:, :4].repeat_interleave(counts, 0)])
    table[:, 4] += places
    return table


class RowAttention(torch.autograd.Function):
    """[1, heads, tokens, dim] -> [1, tokens, heads, dim], with both spans in the same keys."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, keys: Tensor, values: Tensor, table: Tensor, scale: float) -> Tensor:
        query, pair = query.transpose(1, 2).contiguous(), (keys.contiguous(), values.contiguous())
        output, normalisers = _attend(query, table, pair, pair, scale)
        ctx.save_for_backward(output, normalisers, query, table, *pair)
        ctx.scale = float(scale)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        *saved, query, table, keys, values = ctx.saved_tensors
        count, heads = torch.get_num_threads(), keys.shape[1]
        copies = min(count // math.gcd(count, heads), -(-4 * count // heads))  # the threads get about equal shares
        d_query, parts = torch.empty_like(query), keys.new_zeros(2, copies, *keys.shape[1:])
        inputs = upstream.contiguous(), *saved, query, table, *_sizes(query, keys, table), ctx.scale
        _backward(d_query, *parts, copies, *inputs, keys, values, keys.shape[2])
        return d_query.transpose(1, 2), *parts.sum(1, keepdim=True), None, None
