"""Flash-style attention in which a token sees two spans of keys: its prompt's, and its response's up to itself.

A block is `LANES` queries of neighbouring tokens that share a key head, one query per SIMD lane. So keys and values are
read in place, and a softmax never sums across lanes. Training, prefill and decoding differ only in their span table.

The span table is [tokens, 5]. Its columns are the token's index among the queries, the start and length of its prompt's
span, and the start and length of its response's span. Keys and values are [slots, key heads, capacity, dim], and a span
starts at `slot * key heads * capacity + position`.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from numba import njit
from torch import Tensor
from torch.autograd.function import once_differentiable

from lightrft_like.kernels.cpu import LANES, MAX_HEAD_DIM
from lightrft_like.kernels.cpu.launch import empty_output, kernel, thread_count, thread_index
from lightrft_like.kernels.cpu.products import Matrix, multiply
from lightrft_like.kernels.cpu.vectors import (
    Floats,
    Integers,
    exp,
    filled,
    if_less,
    inlined,
    load,
    scratch,
    store,
    total,
)
from lightrft_like.kernels.types import DecodeBatch, KeyValuePair

_CHUNK = 96  # keys at a time, whose scores stay in the L1 cache
_COLUMNS = 5  # of the span table
# The span table, the number of key heads, the query heads per key head, the block's key head, the index of its first
# query among that head's, and the lanes in use.
Block = tuple[Integers, int, int, int, int, int]
_HEAD, _USED_LANES = 3, 5  # indices into a block


@inlined
def _block(spans: Integers, tokens: int, key_heads: int, heads_per_key: int, head: int, index: int) -> Block:
    first_query = index * LANES
    return spans, key_heads, heads_per_key, head, first_query, min(LANES, tokens * heads_per_key - first_query)


@inlined
def _query_row(block: Block, lane: int) -> int:
    """The row of a lane's query in [tokens * heads, dim]."""
    spans, key_heads, heads_per_key, head, first_query, _ = block
    token, query_head = divmod(first_query + lane, heads_per_key)
    return (spans[token * _COLUMNS] * key_heads + head) * heads_per_key + query_head


@njit(error_model="numpy")
def _gather(columns: Floats, source: Floats, block: Block, dim: int, scale: float) -> None:
    """Copies the block's rows of `source`, times `scale`, into `columns` [dim, LANES]. Unused lanes get zeros."""
    for lane in range(block[_USED_LANES]):
        row = source + _query_row(block, lane) * dim
        for index in range(dim):
            columns[index * LANES + lane] = row[index]
    for lane in range(block[_USED_LANES], LANES):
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
    output: Floats, left: Matrix, left_step: int, right: Floats, rows: int, depth: int, dim: int, upcoming: Floats
) -> None:
    """[rows, dim] += [rows, depth] @ [depth, dim]. `multiply` describes the arguments."""
    for column in range(0, dim, LANES):
        multiply((output + column, dim), left, left_step, (right + column, dim), rows, depth, True, upcoming)
        upcoming = upcoming + LANES * max(rows, depth)


@njit(error_model="numpy")
def _lanes_with_same_start(block: Block, span: int, lane: int, visible: Floats) -> tuple[int, int, int]:
    """Finds the lanes from `lane` on whose spans start at the same key. `span` is 0 for prompts and 1 for responses.

    Returns that key, the longest span and the next lane. `visible` [LANES] gets their spans' lengths, and 0 elsewhere.
    """
    spans, _, heads_per_key, _, first_query, used_lanes = block
    start = spans[(first_query + lane) // heads_per_key * _COLUMNS + 1 + 2 * span]
    longest = 0
    store(visible, 0)
    for other in range(lane, used_lanes):
        entry = (first_query + other) // heads_per_key * _COLUMNS + 1 + 2 * span
        if spans[entry] != start:
            return start, longest, other
        visible[other] = spans[entry + 1]
        longest = max(longest, spans[entry + 1])
    return start, longest, used_lanes


@njit(error_model="numpy")
def _chunks(block: Block, visible: Floats) -> Iterator[tuple[int, int, int, int, int]]:
    """Yields the block's keys in chunks: which span, the first key, the key count, the first lane and the lane count.

    For each chunk, `visible` [LANES] says how many keys each lane may see, counted from the chunk's first.
    """
    for span in range(2):
        lane = 0
        while lane < block[_USED_LANES]:
            start, longest, next_lane = _lanes_with_same_start(block, span, lane, visible)
            for done in range(0, longest, _CHUNK):
                yield span, start + done, min(_CHUNK, longest - done), lane, next_lane - lane
                store(visible, load(visible) - _CHUNK)
            lane = next_lane


@inlined
def _clear(columns: Floats, dim: int) -> None:
    for index in range(dim):
        store(columns + index * LANES, 0)


@kernel
def _forward(arguments: Any) -> None:
    output, logsumexps, query, spans, tokens, key_heads, heads_per_key, dim, scale = arguments[0][:9]
    caches = arguments[0][9:12], arguments[0][12:]  # keys, values and capacity: of the prompts, and of the responses
    queries = scratch()  # [dim, LANES]
    sums = scratch()  # [LANES, dim]: the weighted values so far
    scores = scratch()  # [_CHUNK, LANES]
    visible = scratch()  # [LANES]
    rescale = scratch()  # [LANES]
    blocks = -(-tokens * heads_per_key // LANES)
    for job in range(thread_index(), key_heads * blocks, thread_count()):
        block = _block(spans, tokens, key_heads, heads_per_key, job // blocks, job % blocks)
        _gather(queries, query, block, dim, scale)
        _clear(sums, dim)
        # The online softmax keeps the largest score so far, and the sum of exp(score - peak).
        peak = filled(-3e38)
        mass = filled(0)
        for span, start, count, first_lane, lanes in _chunks(block, visible):
            keys, values, capacity = caches[span]
            at = (block[_HEAD] * capacity + start) * dim
            limit = load(visible)
            old_peak = peak
            multiply((scores, LANES), (keys + at, dim), 1, (queries, LANES), count, dim, False, values + at)
            for key in range(count):
                score = if_less(key, limit, load(scores + key * LANES), -math.inf)
                store(scores + key * LANES, score)
                peak = if_less(peak, score, score, peak)
            store(rescale, exp(old_peak - peak))
            mass = mass * load(rescale)
            for key in range(count):
                weight = exp(load(scores + key * LANES) - peak)
                store(scores + key * LANES, weight)
                mass = mass + weight
            for lane in range(first_lane, first_lane + lanes):
                _scale(sums + lane * dim, sums + lane * dim, dim, rescale[lane])
            next_keys = keys + at + count * dim
            weights = scores + first_lane, 1
            _add_product(sums + first_lane * dim, weights, LANES, values + at, lanes, count, dim, next_keys)
        # A single lane can be read only from memory, so the two vectors go to buffers that are free by now.
        peaks, masses = scores, visible
        store(peaks, peak)
        store(masses, mass)
        for lane in range(block[_USED_LANES]):
            _scale(output + _query_row(block, lane) * dim, sums + lane * dim, dim, 1 / masses[lane])
            logsumexps[_query_row(block, lane)] = peaks[lane] + math.log(masses[lane])


@kernel
def _backward(arguments: Any) -> None:
    d_query, d_keys, d_values, copies, d_output, output, logsumexps, query, spans = arguments[0][:9]
    tokens, key_heads, heads_per_key, dim, scale, keys, values, capacity = arguments[0][9:]
    queries, d_outputs = scratch(), scratch()  # [dim, LANES]
    query_rows, d_output_rows, sums = scratch(), scratch(), scratch()  # [LANES, dim]
    weights, d_scores = scratch(), scratch()  # [_CHUNK, LANES]
    per_lane = scratch()  # [LANES]
    # Each job adds to its own copy of one head's key and value gradients, so that threads need no locks.
    for job in range(thread_index(), copies * key_heads, thread_count()):
        for index in range(job // key_heads, -(-tokens * heads_per_key // LANES), copies):
            block = _block(spans, tokens, key_heads, heads_per_key, job % key_heads, index)
            _gather(queries, query, block, dim, scale)
            _gather(d_outputs, d_output, block, dim, 1.0)
            _gather(per_lane, logsumexps, block, 1, 1.0)
            logsumexp = load(per_lane)
            for lane in range(block[_USED_LANES]):
                row = _query_row(block, lane) * dim
                _scale(query_rows + lane * dim, query + row, dim, scale)
                _scale(d_output_rows + lane * dim, d_output + row, dim, 1.0)
                dot = filled(0)
                for column in range(row, row + dim, LANES):
                    dot = dot + load(d_output + column) * load(output + column)
                per_lane[lane] = total(dot)
            delta = load(per_lane)  # FlashAttention's D: the mean of a query's weight gradients, under its weights
            _clear(sums, dim)
            for _, start, count, first_lane, lanes in _chunks(block, per_lane):
                at = (block[_HEAD] * capacity + start) * dim
                into = (job * capacity + start) * dim
                limit = load(per_lane)
                multiply((weights, LANES), (keys + at, dim), 1, (queries, LANES), count, dim, False, values + at)
                multiply((d_scores, LANES), (values + at, dim), 1, (d_outputs, LANES), count, dim, False, d_keys + into)
                for key in range(count):
                    weight = if_less(key, limit, exp(load(weights + key * LANES) - logsumexp), 0)
                    store(weights + key * LANES, weight)
                    store(d_scores + key * LANES, weight * (load(d_scores + key * LANES) - delta))
                row = first_lane * dim
                lane_d_scores = d_scores + first_lane
                lane_weights = weights + first_lane
                _add_product(sums + row, (lane_d_scores, 1), LANES, keys + at, lanes, count, dim, d_values + into)
                _add_product(d_keys + into, (lane_d_scores, LANES), 1, query_rows + row, count, lanes, dim, keys + at)
                _add_product(
                    d_values + into, (lane_weights, LANES), 1, d_output_rows + row, count, lanes, dim, keys + at
                )
            for lane in range(block[_USED_LANES]):
                _scale(d_query + _query_row(block, lane) * dim, sums + lane * dim, dim, scale)


@kernel
def _append(arguments: Any) -> None:
    """Writes each token's key and value to the end of its response's span."""
    keys, values, key, value, spans, tokens, key_heads, dim, capacity = arguments[0]
    for job in range(thread_index(), tokens * key_heads, thread_count()):
        entry = job // key_heads * _COLUMNS
        head = job % key_heads
        source = (spans[entry] * key_heads + head) * dim
        target = (head * capacity + spans[entry + 3] + spans[entry + 4] - 1) * dim
        for column in range(0, dim, LANES):
            store(keys + target + column, load(key + source + column))
            store(values + target + column, load(value + source + column))


def decode_spans(batch: DecodeBatch, prompt_keys: Tensor, response_keys: Tensor) -> Tensor:
    """The span table of a decode step, sorted by prompt, so that a block reads a prompt's keys once."""
    _, key_heads, prompt_capacity, _ = prompt_keys.shape
    slots, _, response_capacity, _ = response_keys.shape
    shape = batch.shape
    assert shape.sequences <= slots
    assert shape.prompt_tokens <= prompt_capacity and shape.response_tokens <= response_capacity
    sequences = torch.arange(shape.sequences)
    columns = (
        sequences,
        batch.prompt_slots * key_heads * prompt_capacity,
        batch.prompt_lengths,
        sequences * key_heads * response_capacity,
        batch.response_lengths + 1,
    )
    return torch.stack(columns, 1)[batch.prompt_slots.argsort(stable=True)]


def decode(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Tensor,
    prompts: KeyValuePair,
    responses: KeyValuePair,
    scale: float,
) -> Tensor:
    """[1, heads, tokens, dim] -> [1, tokens, heads, dim]. Each token's key and value are appended to `responses`."""
    query, key, value = (tensor.transpose(1, 2).contiguous() for tensor in (query, key, value))
    _append(*responses, key, value, spans, *key.shape[1:], responses[0].shape[2])
    return _attend(query, spans, prompts, responses, scale)[0]


def _attend(
    query: Tensor, spans: Tensor, prompts: KeyValuePair, responses: KeyValuePair, scale: float
) -> tuple[Tensor, Tensor]:
    """The output, [1, tokens, heads, dim] like `query`, and the softmax's log-sum-exp, [1, tokens, heads]."""
    output = empty_output(query)
    logsumexps = query.new_empty(query.shape[:3])
    caches = *prompts, prompts[0].shape[2], *responses, responses[0].shape[2]
    _forward(output, logsumexps, query, spans, *_sizes(query, responses[0], spans), float(scale), *caches)
    return output, logsumexps


def _sizes(query: Tensor, keys: Tensor, spans: Tensor) -> tuple[int, int, int, int]:
    """Tokens, key heads, query heads per key head, and the head size."""
    _, tokens, heads, dim = query.shape
    key_heads = keys.shape[1]
    assert spans.shape == (tokens, _COLUMNS) and dim == keys.shape[3] <= MAX_HEAD_DIM and heads % key_heads == 0
    return tokens, key_heads, heads // key_heads, dim


def row_spans(groups: list[list[int]], cached_lengths: list[int]) -> Tensor:
    """The span table of a row of groups. `kernels.RowAttention` describes the arguments."""
    # Per segment: the start and length of the span before it, its own start, its cached tokens, and its queries.
    # A prompt is a segment with no span before it.
    segments = []
    start = 0
    for (prompt, *responses), cached in zip(groups, cached_lengths, strict=True):
        prompt_start = start
        segments.append((prompt_start, 0, prompt_start, cached, prompt - cached))
        start += prompt
        for length in responses:
            segments.append((prompt_start, prompt, start, 0, length))
            start += length
    columns = torch.tensor(segments)
    query_counts = columns[:, 4]
    queries = torch.arange(int(query_counts.sum()))
    # A query sees its segment's cached tokens, the segment's earlier queries, and itself.
    first_queries = query_counts.cumsum(0) - query_counts
    columns[:, 3] += 1 - first_queries
    spans = torch.column_stack([queries, columns[:, :4].repeat_interleave(query_counts, 0)])
    spans[:, 4] += queries
    return spans


class RowAttention(torch.autograd.Function):
    """[1, heads, tokens, dim] -> [1, tokens, heads, dim], with both spans in the same keys."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, keys: Tensor, values: Tensor, spans: Tensor, scale: float) -> Tensor:
        query = query.transpose(1, 2).contiguous()
        pair = keys.contiguous(), values.contiguous()
        output, logsumexps = _attend(query, spans, pair, pair, scale)
        ctx.save_for_backward(output, logsumexps, query, spans, *pair)
        ctx.scale = float(scale)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        output, logsumexps, query, spans, keys, values = ctx.saved_tensors
        threads = torch.get_num_threads()
        key_heads = keys.shape[1]
        # A job is one copy of one head's gradients. There are enough when they divide evenly among the threads, or
        # when each thread has four.
        copies = min(threads // math.gcd(threads, key_heads), math.ceil(4 * threads / key_heads))
        d_query = torch.empty_like(query)
        d_pair = keys.new_zeros(2, copies, *keys.shape[1:])
        inputs = d_output.contiguous(), output, logsumexps, query, spans, *_sizes(query, keys, spans), ctx.scale
        _backward(d_query, *d_pair, copies, *inputs, keys, values, keys.shape[2])
        d_keys, d_values = d_pair.sum(1, keepdim=True)
        return d_query.transpose(1, 2), d_keys, d_values, None, None
