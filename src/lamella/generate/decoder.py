"""From tokens to the next one's logits, whichever graphs a folder has for that.

Inputs are known by the names that transformers gives them, which every exporter keeps.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lamella.errors import InputError, UnsupportedError
from lamella.generate.folder import Folder
from lamella.graph import Array, TensorSpec
from lamella.runtime import Engine, Session
from lamella.runtime.carrying import SWITCHES
from lamella.runtime.compiler import compile_for_sessions

# A long prompt goes in chunks of at most this many tokens. That bounds the activations, and is
# enough rows for a GEMM to reach its full speed.
CHUNK = 512
_TOKENS = ("input_ids", "decoder_input_ids")
# Each makes an input from the new tokens and the number of those before them.
_FEEDS: dict[str, Callable[[Sequence[int], int], Any]] = {
    **dict.fromkeys(_TOKENS, lambda new, past: new),
    **dict.fromkeys(
        ("attention_mask", "decoder_attention_mask"),
        lambda new, past: np.ones(past + len(new), np.int64),
    ),
    **dict.fromkeys(
        ("position_ids", "cache_position"), lambda new, past: np.arange(past, past + len(new))
    ),
    **dict.fromkeys(("num_logits_to_keep", "logits_to_keep"), lambda new, past: 1),
    "past_sequence_length": lambda new, past: past,
    "use_cache_branch": lambda new, past: past > 0,
}
# Some exports also return each layer's attention weights, which attention kernels never store.
_UNREAD = r"attentions\.\d+$"
_FROM_ENCODER = {
    "attention_mask": "encoder_attention_mask",
    "last_hidden_state": "encoder_hidden_states",
    "hidden_states": "encoder_hidden_states",
}


class Decoder:
    """A folder's compiled graphs. It is immutable: each `Decoding` has its own state."""

    def __init__(self, folder: Folder, **options: Any) -> None:
        if fixed := {"outputs", "shapes", "signature"} & options.keys():
            raise InputError(f"a generating model takes no {min(fixed)}")
        graphs = folder.graphs()
        path = graphs.encoder
        self.encoder = compile_for_sessions(path, (), _UNREAD, **options) if path else None
        edges = (*self.encoder.inputs, *self.encoder.outputs) if self.encoder else ()
        given = {_as_input(spec.name) for spec in edges}
        self.first = _compile(graphs.first, given, options) if graphs.first else None
        self.engine = _compile(graphs.decoder, given, options)
        inputs = {spec.name: spec for spec in self.engine.inputs}
        self.has_cache = any(map(_is_cache, inputs))
        shape = next(inputs[name].shape for name in _TOKENS if name in inputs) or (None,)
        # A graph that was exported for later tokens alone has no causal mask among them.
        self.takes_one = bool(self.first) or "use_cache_branch" in inputs or shape[-1] == 1
        self.chunk = 1 if shape[-1] == 1 and not self.first else CHUNK
        # LongRoPE (Ding et al., 2024) rotates every key differently once a text passes a length.
        self.switches = [*map(int, self.engine.metadata.properties[SWITCHES].split())]
        self.switches += folder.numbers("original_max_position_embeddings")
        size = next((x.shape or [None])[-1] for x in self.engine.outputs if x.name == "logits")
        self.vocabulary = size if isinstance(size, int) else folder.number("vocab_size")

    def encode(self, source: Sequence[int] | Array) -> dict[str, Array]:
        """What the decoder reads of the encoder, for its tokens or a batch of one of features."""
        assert self.encoder is not None
        specs = self.encoder.inputs
        if isinstance(source, np.ndarray):
            inputs = {specs[0].name: source}
        else:
            inputs = {x.name: _fitted(x, _FEEDS[x.name](source, 0)) for x in specs}
        results = inputs | self.encoder.run(inputs)
        return {_as_input(name): value for name, value in results.items()}

    def start(self, encoded: Mapping[str, Array] | None = None) -> "Decoding":
        return Decoding(self, encoded or {})


class Decoding:
    """One sequence, which grows. Its KV cache stays in a session."""

    def __init__(self, decoder: Decoder, encoded: Mapping[str, Array]) -> None:
        self._decoder, self._given = decoder, dict(encoded)
        self._session = decoder.engine.session() if decoder.has_cache else None
        self._takes_one = decoder.takes_one
        self.tokens: list[int] = []

    def feed(self, tokens: Sequence[int]) -> Array:
        """Append one or more tokens. Return the float32 logits of the next, which are a copy."""
        decoder, session, end = self._decoder, self._session, len(self.tokens) + len(tokens)
        past = len(self.tokens)
        self.tokens += tokens
        if session is None:
            outputs, past = self._run(decoder.engine, 0, end), end
        first = max((n + 1 for n in decoder.switches if n < end and decoder.chunk > 1), default=0)
        if session and 0 < past < first:  # What is in the cache is for a shorter text.
            session.reset()
            past = 0
        while session and past < end:
            chunks = -(-(end - past) // decoder.chunk)
            count = max(-(-(end - past) // chunks), first - past)
            if self._takes_one and decoder.chunk > 1:
                count = 1 if past else end
            if decoder.first and not past:
                outputs = self._run(decoder.first, 0, count)
                self._hand_over(outputs, session)
            else:
                try:
                    outputs = self._run(session, past, past + count)
                except InputError:
                    if not past or count == 1:
                        raise
                    # Some graphs' causal mask fits only a whole prompt, or one later token.
                    session.reset()
                    self._takes_one, past, count = True, 0, 0
            past += count
        logits: Array = outputs["logits"].reshape(-1).astype(np.float32, copy=False)
        return logits

    def _run(self, graph: Engine | Session, past: int, end: int) -> dict[str, Any]:
        new, given = self.tokens[past:end], self._given
        return graph.run(
            {
                x.name: _fitted(x, _FEEDS[x.name](new, past)) if x.name in _FEEDS else given[x.name]
                for x in graph.inputs
            }
        )

    def _hand_over(self, outputs: Mapping[str, Array], session: Session) -> None:
        """The first graph's caches become the session's state or, if they never change, inputs."""
        caches = {_as_input(name): x for name, x in outputs.items() if name.startswith("present")}
        self._given |= {x.name: caches.pop(x.name) for x in session.inputs if x.name in caches}
        names = {spec.name for spec in self._decoder.engine.inputs}
        session.state = {name: x for name, x in caches.items() if name in names}


def _compile(path: Path, given: set[str], options: Mapping[str, Any]) -> Engine:
    engine = compile_for_sessions(path, ["logits"], _UNREAD, **options)
    inputs, outputs = ([x.name for x in edges] for edges in (engine.inputs, engine.outputs))
    problems = [
        f"nothing supplies its input {name!r}"
        for name in inputs
        if not (name in _FEEDS or name in given or _is_cache(name))
    ]
    if not any(name in inputs for name in _TOKENS):
        problems.append("it has no input 'input_ids'")
    logits = next((spec for spec in engine.outputs if spec.name == "logits"), None)
    if logits is None:
        problems.append(f"it has no output 'logits', but {outputs[:3]}")
    elif logits.shape is not None and len(logits.shape) != 3:
        problems.append("its logits are not [batch, position, token], so it may be a classifier")
    if problems:
        raise UnsupportedError(f"{path} is not a decoder that predicts the next token", problems)
    return engine


def _is_cache(name: str) -> bool:
    return name.startswith("past") and name not in _FEEDS


def _as_input(name: str) -> str:
    """The decoder's name for a tensor of the graph that runs before it."""
    past = "past_key_values" if name.startswith("present.") else "past"
    return _FROM_ENCODER.get(name) or name.replace("present", past, 1)


def _fitted(spec: TensorSpec, value: Any) -> Array:
    """A number or a vector in an input's type, with the axes of 1 that it declares before it."""
    rank = 2 * np.ndim(value) if spec.shape is None else len(spec.shape)
    array = np.array(value, spec.dtype, ndmin=rank)
    # Multimodal rotary embeddings take three positions for a token, which are equal for text.
    is_threefold = spec.name == "position_ids" and rank == 3 and (spec.shape or [0])[0] == 3
    return array.repeat(3, 0) if is_threefold else array
