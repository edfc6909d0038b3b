"""GreedySearch, BeamSearch and WhisperBeamSearch, as a Loop around the decoder.

The first token is chosen before the Loop, and each trip runs the decoder and chooses one more. A
*row* is one beam of one sample. `State` holds tensors by name: those that change, and the settings.
"""

from collections.abc import Sequence
from typing import NoReturn, TypeAlias

import numpy as np

from lamella import layers
from lamella.errors import UnsupportedError
from lamella.formats.construction import Builder, Outputs
from lamella.formats.onnx.graph import read_bodies
from lamella.formats.onnx.node import OnnxNode, microsoft
from lamella.formats.onnx.operators import token_rules as rules
from lamella.graph import Input, Network, Output, OutputSlot
from lamella.layers.rules import require

State: TypeAlias = dict[str, OutputSlot]

# The operators' inputs, and those of them that each choice of a token reads.
_MASKS = ("vocabulary", "first_vocabulary", "mask")
_GREEDY = ("input", "max_length", "min_length", "repetition", *_MASKS)
_BEAMS = (
    *(*_GREEDY[:3], "beams", "returned", "length_penalty", "repetition", *_MASKS),
    *("prompt", "timestamps", "cross_heads", "extra_tokens", "temperature"),
)
_SETTINGS = ("min_length", "length_penalty", "repetition", *_MASKS[:2], "timestamps", "temperature")
_GPT, _T5, _WHISPER = range(3)
_INSTEAD = "export the decoder alone, and run it with lamella.generate"
_UNUSED_BEAM = -1e9  # The score of all beams but one at the start, when they are alike.


@microsoft("Sampling")
def sampling(node: OnnxNode) -> NoReturn:
    raise UnsupportedError(f"its draws are onnxruntime's own; {_INSTEAD}")


@microsoft("GreedySearch")
def greedy_search(node: OnnxNode) -> Outputs:
    search = _Search(node, _GREEDY)
    state, _ = search.run()
    return node.cast(search.padded(node, state["tokens"], search.given["max_length"]), np.int32)


@microsoft("BeamSearch", "WhisperBeamSearch")
def beam_search(node: OnnxNode) -> Outputs:
    search = _Search(node, _BEAMS)
    if any(map(node.wants, (3, 4))) or "extra_tokens" in search.given:
        raise UnsupportedError(f"cross_qk and non_speech_probs are for GPUs; {_INSTEAD}")
    node.ignore("decoder_output_cross_qk")
    state, history = search.run()
    tokens = node.reshape(state["tokens"], node.shape(state["scores"]), [-1])
    state |= search.finish(node, state, tokens, state["scores"], node.apply("not", state["done"]))
    count = node.vector(node.input(4))
    spare = node.apply("subtract", search.given["beams"], count)
    spare = _not_negative(node, spare, "num_beams minus num_return_sequences")
    best = node.count_to(node.apply("subtract", search.given["beams"], spare))
    sequences, scores = (node.add(layers.Gather(1), state[x], best) for x in ("ended", "ranks"))
    return [node.cast(sequences, np.int32), scores, history]


class _Search:
    def __init__(self, node: OnnxNode, inputs: Sequence[str]) -> None:
        self.node, self.has_beams = node, "beams" in inputs
        self.given = {name: x for name, x in zip(inputs, node.inputs, strict=False) if x}
        for name in ("max_length", "beams")[: 1 + self.has_beams]:
            self.given[name] = node.vector(node.input(inputs.index(name)))
        self.end, self.pad = node.integer("eos_token_id"), node.integer("pad_token_id")
        self.kind = node.integer("model_type", _WHISPER if "Whisper" in node.type else _GPT)
        require(self.kind in (_GPT, _T5, _WHISPER), "model_type must be 0, 1 or 2")
        first = "init_decoder" if node.has("init_decoder") else "decoder"
        graphs = dict.fromkeys(("decoder", first if self.kind == _GPT else "encoder"))
        bodies, self.captured = read_bodies(node, *graphs)
        self.decoder, self.first = bodies[0], bodies[-1]
        self.edges = self.decoder.inputs[: len(self.decoder.inputs) - len(self.captured)]
        if any(edge.name == "past_sequence_length" for edge in self.edges):
            raise UnsupportedError("a cache of fixed size is for GPUs; export it for the CPU")
        self.caches = [f"cache{n}" for n in range(len(self.decoder.outputs) - 1)]
        require(bool(self.caches), "the decoder must give logits, and then its caches")
        self.stops_early = node.flag("early_stopping")
        # Only some kinds of model have a use for the other tokens.
        node.ignore(*(name for name in node.attributes if name.endswith("_token_id")))

    def run(self) -> tuple[State, OutputSlot | None]:
        """The last state and, if they are wanted, the scores of every step."""
        node, given = self.node, self.given
        logits, state, context = self._start_gpt() if self.kind == _GPT else self._start_encoder()
        logits, batch = self._last(node, logits), node.size(state["tokens"], 0)
        steps = node.apply("subtract", given["max_length"], node.size(state["tokens"], 1))
        trips = node.apply("subtract", steps, 1)
        trips = _not_negative(node, trips, "max_length minus the prompt and one token")
        given["max_length"] = node.apply(
            "add", node.apply("add", trips, 1), node.size(state["tokens"], 1)
        )
        state["done"] = node.add(layers.Expand(), np.False_, node.join(batch, 1))
        settings = {name: given[name] for name in _SETTINGS if name in given}
        if self.has_beams:
            beams = given["beams"]
            samples = node.count_to(node.apply("multiply", batch, beams))
            samples = node.apply("floor_divide", samples, beams)
            done = state.pop("done")
            state = {name: self._rows(node, name, x, samples) for name, x in state.items()}
            context = [node.add(layers.Gather(), x, samples) for x in context]
            logits = node.add(layers.Gather(), logits, samples)
            if allowed := settings.get("first_vocabulary"):
                settings["first_vocabulary"] = node.add(layers.Gather(), allowed, samples)
            shape, is_first = node.join(batch, beams), node.apply("equal", node.count_to(beams), 0)
            scores = node.apply("where", is_first, node.constant(0.0), _UNUSED_BEAM)
            state["done"], state["scores"] = done, node.add(layers.Expand(), scores, shape)
            state["ranks"] = node.add(layers.Expand(), -np.inf, shape)
            state["ended"] = node.add(
                layers.Expand(), self.pad, node.join(shape, given["max_length"])
            )
        state, history = self._choose(node, state | settings, logits), None
        first_scores = state.pop("all_scores", None)
        carried = [name for name in state if name not in settings]
        settings.pop("first_vocabulary", None)

        outer = [*(state[name] for name in (*carried, *settings)), *context, *self.captured]
        b, (_, _, *inputs) = node.body(2 + len(outer))
        inner = dict(zip((*carried, *settings), inputs, strict=False))
        inner = self._choose(b, inner, self._last(b, self._decode(b, inner, inputs[len(inner) :])))
        stacked = [inner["all_scores"]] if node.wants(2) else []
        body = b.close([self._goes_on(b, inner), *(inner[name] for name in carried), *stacked])
        loop = layers.Loop(body, len(carried))
        results = node.add_many(loop, trips, self._goes_on(node, state), *outer)
        if stacked and first_scores:
            first_scores = node.add(layers.Unsqueeze(), first_scores, [0])
            history = node.concat(0, first_scores, results[-1])
            rest = node.join(0, node.apply("subtract", steps, node.size(history, 0)))
            history = node.add(layers.Pad(), history, rest, node.like(0, history), [0])
        return state | dict(zip(carried, results, strict=False)), history

    # Running the subgraphs.

    def _start_gpt(self) -> tuple[OutputSlot, State, list[OutputSlot]]:
        node, ids = self.node, self.node.input(0)
        real = node.cast(node.apply("not_equal", ids, self.pad), np.int32)
        positions = node.add(layers.Cumulative(exclusive=True), real, 1)
        mask, empty = self.given.get("mask", real), []
        for edge in self.edges[3:]:
            sizes = [size for size in (edge.shape or ())[2::2] if isinstance(size, int)]
            require(len(sizes) == 2, "a past must be declared [2, batch, heads, length, size]")
            shape = node.join(2, node.size(ids, 0), sizes[0], 0, sizes[1])
            empty.append(node.add(layers.Expand(), np.zeros((), edge.dtype), shape))
        inputs = ids, node.apply("multiply", positions, real), mask, *empty, *self.captured
        logits, *caches = _inline(node, self.first, inputs)
        state = {"tokens": node.cast(ids, np.int64), "mask": mask}
        state["position"] = node.reduce("sum", real, [1])
        return logits, state | self._named(caches), []

    def _start_encoder(self) -> tuple[OutputSlot, State, list[OutputSlot]]:
        """The last result is what the decoder takes besides its tokens and its own caches."""
        node, x, count = self.node, self.node.input(0), len(self.caches)
        tokens = self.given.get("prompt") if self.kind == _WHISPER else None
        if tokens is None:
            start = np.int32(node.integer("decoder_start_token_id"))
            tokens = node.add(layers.Expand(), start, node.join(node.size(x, 0), 1))
        known = {"encoder_input_ids": x}
        if self.kind == _T5:  # Only the padding on the left is hidden.
            real = node.cast(node.apply("not_equal", x, self.pad), np.int32)
            seen = node.apply("minimum", node.add(layers.Cumulative(), real, 1), 1)
            known["encoder_attention_mask"] = self.given.get("mask", seen)
        # Older encoders also run the decoder's first step. Newer ones give only the cross caches.
        also_decodes = len(self.first.outputs) > count
        inputs = [*known.values(), *[tokens] * also_decodes, *self.captured]
        outputs = _inline(node, self.first, inputs)
        if also_decodes:
            known["encoder_hidden_states"] = outputs[1]
        names = [edge.name for edge in self.edges[1 : -2 * count]]
        require(known.keys() >= set(names), f"the decoder's inputs {names} are not all known")
        context, state = [*map(known.__getitem__, names), *outputs[-count:]], State()
        state["tokens"] = node.cast(tokens, np.int64)
        if also_decodes:
            return outputs[0], state | self._named(outputs[2:-count]), context
        state |= self._named([node.slice(cross, 2, 0, 0) for cross in outputs])
        return self._decode(node, state, [*context, *self.captured]), state, context

    def _decode(self, b: Builder, state: State, context: Sequence[OutputSlot]) -> OutputSlot:
        """Run the decoder on the latest tokens. Update the state, and return the logits."""
        takes_one = self.kind == _GPT or list(self.edges[0].shape or ())[1:] == [1]
        tokens = b.slice(state["tokens"], 1, -1) if takes_one else state["tokens"]
        if self.kind == _GPT:
            state["mask"] = b.add(layers.Pad(), state["mask"], [0, 1], np.int32(1), [1])
            before, after = [state["position"], state["mask"]], context
            state["position"] = b.apply("add", state["position"], 1)
        else:
            count = len(self.edges) - 1 - 2 * len(self.caches)
            before, after = list(context[:count]), context[count:]
        inputs = b.cast(tokens, np.int32), *before, *(state[name] for name in self.caches), *after
        logits, *caches = _inline(b, self.decoder, inputs)
        state |= self._named(caches)
        return logits

    def _named(self, caches: Sequence[OutputSlot]) -> State:
        require(len(caches) == len(self.caches), "its subgraphs must give the same caches")
        return dict(zip(self.caches, caches, strict=True))

    def _rows(self, b: Builder, name: str, x: OutputSlot, rows: OutputSlot) -> OutputSlot:
        return b.add(layers.Gather(int(self.kind == _GPT and name in self.caches)), x, rows)

    def _last(self, b: Builder, logits: OutputSlot) -> OutputSlot:
        last = b.cast(b.add(layers.Squeeze(), b.slice(logits, 1, -1), [1]), np.float32)
        size = self.node.integer("vocab_size", -1)  # The logits may be padded beyond it.
        return b.slice(last, 1, 0, size) if size > 0 else last

    # Choosing tokens.

    def _choose(self, b: Builder, state: State, logits: OutputSlot) -> State:
        if self.has_beams:
            scores = self._ruled(b, state, b.add(layers.Softmax(log=True), logits))
            return state | self._extend_beams(b, state, scores)
        token = b.add(layers.ArgExtreme(1), self._ruled(b, state, logits))
        done = b.apply("or", state["done"], b.apply("equal", token, self.end))
        tokens = b.concat(1, state["tokens"], b.apply("where", done, self.pad, token))
        return state | {"done": done, "tokens": tokens}

    def _ruled(self, b: Builder, state: State, scores: OutputSlot) -> OutputSlot:
        tokens = state["tokens"]
        if penalty := state.get("repetition"):
            scores = rules.penalised(b, scores, tokens, b.like(penalty, scores))
        if (size := self.node.integer("no_repeat_ngram_size", 0)) > 0:
            scores = rules.without_repeats(b, scores, tokens, size)
        for allowed in filter(None, map(state.get, ("vocabulary", "first_vocabulary"))):
            scores = rules.banned(b, scores, b.apply("equal", allowed, 0))
        if least := state.get("min_length"):
            is_short = b.apply("less", b.size(tokens, 1), b.cast(least, np.int64))
            is_end = b.apply("equal", b.positions(scores, 1), self.end)
            scores = rules.banned(b, scores, is_short, is_end)
        if heat := state.get("temperature"):
            heat = b.apply("where", b.apply("greater", heat, 0), b.like(heat, scores), 1)
            scores = b.apply("divide", scores, heat)
        if self.kind == _WHISPER and (mode := state.get("timestamps")):
            timed = rules.timed(b, scores, tokens, self.node)
            scores = b.apply("where", b.apply("equal", mode, 1), timed, scores)
        return scores

    def _extend_beams(self, b: Builder, state: State, scores: OutputSlot) -> State:
        """Of twice as many candidates as beams, at least half do not end, and so can go on."""
        shape, beams, size = b.shape(state["scores"]), b.size(state["scores"], 1), b.size(scores, 1)
        sums = b.apply("add", scores, b.reshape(state["scores"], [-1, 1]))
        count = b.apply("multiply", beams, 2)
        flat = b.reshape(sums, b.size(state["scores"], 0), b.apply("multiply", beams, size))
        top, places = b.add_many(layers.TopK(), flat, count)
        firsts = b.apply("multiply", b.positions(top, 0), beams)
        parents = b.apply("add", b.apply("floor_divide", places, size), firsts)
        token = b.apply("modulo", places, size)
        ends = b.apply("equal", token, self.end)

        leading, totals, ending = (b.slice(x, 1, 0, beams) for x in (parents, top, ends))
        tokens = b.add(layers.Gather(), state["tokens"], leading)
        ending = b.apply("and", ending, b.apply("not", state["done"]))
        new = self.finish(b, state, tokens, totals, ending)
        worst = b.slice(new["ranks"], 1, -1)
        done = b.apply("greater", worst, -np.inf)
        if not self.stops_early:
            # onnxruntime seeks a sample's best candidate in this window, which is that sample's
            # own only for the first of a batch. Its sequences depend on that.
            window = b.apply("add", firsts, b.count_to(count))
            best = b.reduce("maximum", b.add(layers.Gather(), b.reshape(top, [-1]), window), [1])
            done = b.apply("and", done, b.apply("greater_equal", worst, self._rank(b, state, best)))
        new["done"] = b.apply("or", state["done"], done)

        _, going = b.add_many(layers.TopK(largest=False), b.cast(ends, np.int32), beams)
        parents, token, new["scores"] = (
            b.apply("where", state["done"], idle, b.add(layers.GatherElements(1), x, going))
            for x, idle in ((parents, 0), (token, self.pad), (top, 0))
        )
        for name in ("tokens", *self.caches):
            new[name] = self._rows(b, name, state[name], b.reshape(parents, [-1]))
        new["tokens"] = b.concat(1, new["tokens"], b.reshape(token, [-1, 1]))
        return new | {"all_scores": b.reshape(sums, shape, size)}

    def finish(
        self, b: Builder, state: State, tokens: OutputSlot, scores: OutputSlot, ends: OutputSlot
    ) -> State:
        """Keep each sample's best finished sequences, of those so far and these that end."""
        ranks = b.apply("where", ends, self._rank(b, state, scores), -np.inf)
        ranks, order = b.add_many(
            layers.TopK(), b.concat(1, state["ranks"], ranks), b.size(ranks, 1)
        )
        ended = b.concat(1, state["ended"], self.padded(b, tokens, b.size(state["ended"], 2)))
        order = b.filled_like(b.add(layers.Unsqueeze(), order, [2]), state["ended"])
        return {"ranks": ranks, "ended": b.add(layers.GatherElements(1), ended, order)}

    def _rank(self, b: Builder, state: State, scores: OutputSlot) -> OutputSlot:
        """Scores over a power of the length, so that short sequences do not always win."""
        length = b.like(b.size(state["tokens"], 1), scores)
        if power := state.get("length_penalty"):
            length = b.apply("power", length, b.like(power, scores))
        return b.apply("divide", scores, length)

    def padded(self, b: Builder, tokens: OutputSlot, length: OutputSlot) -> OutputSlot:
        shape = b.join(b.shape(tokens, 0, -1), b.apply("subtract", length, b.size(tokens, -1)))
        return b.concat(-1, tokens, b.add(layers.Expand(), self.pad, shape))

    def _goes_on(self, b: Builder, state: State) -> OutputSlot:
        least = b.reduce("minimum", b.cast(state["done"], np.int32), keep_dims=False)
        return b.apply("equal", least, 0)


def _not_negative(node: OnnxNode, size: OutputSlot, name: str) -> OutputSlot:
    """The size itself, by way of a shape. If it is negative, the error has this name for it."""
    size.name = node.scope.unreserved(name)
    return node.shape(node.add(layers.Expand(), np.False_, size))


def _inline(b: Builder, graph: Network, inputs: Sequence[OutputSlot]) -> list[OutputSlot]:
    """Add a copy of a subgraph's layers, and return its outputs."""
    taken = len(graph.inputs)
    require(taken == len(inputs), f"a subgraph takes {taken} inputs, but should take {len(inputs)}")
    copies = {edge.outputs[0]: x for edge, x in zip(graph.inputs, inputs, strict=True)}
    for layer in graph.ordered():
        if not isinstance(layer, Input | Output):
            outputs = b.add_many(copy := layer.clone(), *(copies[x] for x in layer.sources))
            copy.origins = layer.origins
            copies.update(zip(layer.outputs, outputs, strict=True))
    return [copies[edge.sources[0]] for edge in graph.outputs]
