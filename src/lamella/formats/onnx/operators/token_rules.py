"""The rules by which onnxruntime's searches change the scores of the next token.

Scores are float32 [rows, vocabulary], and the tokens so far are int64 [rows, length].
"""

import functools

import numpy as np

from lamella import layers
from lamella.formats.construction import Builder
from lamella.formats.onnx.node import OnnxNode
from lamella.graph import OutputSlot

_BANNED = float(np.finfo(np.float32).min)
_LATEST_START = 50  # Whisper's first timestamp is at most this many steps, or one second, in.


def banned(b: Builder, scores: OutputSlot, *conditions: OutputSlot) -> OutputSlot:
    """The scores, but the lowest where all of the conditions hold."""
    where = functools.reduce(functools.partial(b.apply, "and"), conditions)
    return b.apply("where", where, _BANNED, scores)


def penalised(b: Builder, scores: OutputSlot, tokens: OutputSlot, by: OutputSlot) -> OutputSlot:
    """The repetition penalty (Keskar et al., 2019)."""
    seen = b.add(layers.GatherElements(1), scores, tokens)
    lower = b.apply("multiply", seen, by), b.apply("divide", seen, by)
    seen = b.apply("where", b.apply("less", seen, 0), *lower)
    return b.add(layers.Scatter(axis=1), scores, tokens, seen)


def without_repeats(b: Builder, scores: OutputSlot, tokens: OutputSlot, size: int) -> OutputSlot:
    """Ban each token that has already followed the latest `size - 1`."""
    padded = b.add(layers.Pad(), tokens, [size - 1, 0], b.like(-1, tokens), [1])
    starts = b.add(layers.Unsqueeze(), b.positions(tokens, 1), [1])
    before = b.add(layers.Gather(1), padded, b.apply("add", starts, b.count_to(size - 1)))
    latest = b.add(layers.Unsqueeze(), b.slice(padded, 1, b.size(tokens, 1)), [1])
    differences = b.cast(b.apply("not_equal", before, latest), np.int32)
    repeats = b.apply("equal", b.reduce("sum", differences, [2], keep_dims=False), 0)
    ceilings = b.apply("where", repeats, b.like(_BANNED, scores), np.inf)
    scatter = layers.Scatter(axis=1, reduction=layers.ScatterReduction.MIN)
    return b.add(scatter, scores, tokens, ceilings)


def timed(b: Builder, scores: OutputSlot, tokens: OutputSlot, node: OnnxNode) -> OutputSlot:
    """Whisper's rules for timestamps (Radford et al., 2022): they come in pairs, and never fall."""
    end, ids = node.integer("eos_token_id"), b.positions(scores, 1)

    def special(name: str, after_end: int) -> int:
        return node.integer(f"{name}_token_id", end + after_end)

    def is_one_of(*numbers: int) -> OutputSlot:
        matches = (b.apply("equal", ids, number) for number in numbers)
        return functools.reduce(functools.partial(b.apply, "or"), matches)

    first = special("beginning_timestamp", 107)
    is_time, were_times = (b.apply("greater_equal", x, first) for x in (ids, tokens))
    counted = b.cast(were_times, np.int32)
    is_under_way = b.apply("greater", b.reduce("sum", b.slice(counted, 1, 0, -1), [1]), 0)
    last = b.slice(were_times, 1, -1)
    is_alone = b.apply("equal", b.reduce("sum", b.slice(counted, 1, -2), [1]), 1)
    must_pair = b.apply("and", b.apply("and", last, is_alone), is_under_way)
    place = b.add(layers.ArgExtreme(1, last=True), counted)
    latest = b.add(layers.GatherElements(1), tokens, place)
    earliest = b.apply("where", must_pair, latest, b.apply("add", latest, 1))
    tasks = special("decoder_start", 1), special("translate", 101), special("transcribe", 102)
    for conditions in (
        [is_one_of(special("no_timestamps", 106), special("start_of_lm", 103))],
        [is_under_way, is_one_of(*tasks)],
        [last, b.apply("not", must_pair), is_time],
        [must_pair, b.apply("less", ids, end)],
        [is_time, b.apply("less", ids, earliest)],
        [b.apply("not", is_under_way), b.apply("greater", ids, first + _LATEST_START)],
    ):
        scores = banned(b, scores, *conditions)
    # If the timestamps together are likelier than any other token, one of them comes next.
    best_text = b.reduce("maximum", b.slice(scores, 1, 0, first), [1])
    odds = b.apply("exp", b.apply("subtract", b.slice(scores, 1, first), best_text))
    is_due = b.apply("greater", b.reduce("sum", odds, [1]), 1)
    return banned(b, scores, is_due, b.apply("not", is_time))
