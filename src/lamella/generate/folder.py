"""A model's folder, as optimum, transformers.js or onnxruntime-genai's builder writes it."""

import importlib.util
import json
import os
import re
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple

from lamella.collector import release_freed_memory
from lamella.errors import ModelError
from lamella.formats import sources
from lamella.generate.extra import importing
from lamella.text import decode

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_SUBFOLDER = "onnx"
# A graph's file is named for its role, and then for its variant, as in model_q4.onnx.
_NAME = re.compile(
    r"(model|encoder_model|decoder_model_merged|decoder_with_past_model|decoder_model)"
    r"(?:[_-](.+))?\.onnx"
)


class Graphs(NamedTuple):
    """The files to run. With `first`, that reads the prompt, and `decoder` each later token."""

    decoder: Path
    first: Path | None = None
    encoder: Path | None = None


class Folder:
    """A folder on disk or an `hf://owner/repo`. The path of a graph in one chooses its variant.

    `config` holds the keys of config.json, generation_config.json and genai_config.json together.
    """

    def __init__(self, source: sources.Location, variant: str | None = None) -> None:
        if not isinstance(source, str | os.PathLike):
            raise ModelError(f"the model must be a folder or hf://owner/repo, not {source!r:.60}")
        self.location, self._variant, self._chosen = os.fsdecode(source), variant, ""
        if self.location.endswith(".onnx") and not os.path.isdir(self.location):
            folder, self._chosen = os.path.split(self.location)
            if os.path.basename(folder) == _SUBFOLDER and not Path(folder, "config.json").exists():
                folder, self._chosen = os.path.dirname(folder), f"{_SUBFOLDER}/{self._chosen}"
            self.location = folder or os.curdir
        self.files: set[Path] = set()  # Those that have been asked for.
        self._names = sorted(sources.files_in(self.location, _SUBFOLDER))
        model, genai = self.json("config.json"), self.json("genai_config.json")
        self._genai = _table(genai, "model")
        parts = model, _table(model, "text_config"), self.json("generation_config.json")
        self.config: dict[str, Any] = {
            key: value
            for part in (*parts, self._genai, _table(genai, "search"))
            for key, value in part.items()
            if value is not None
        }

    def find(self, name: str) -> Path | None:
        """The file of this name, downloaded if need be."""
        found = next((x for x in (name, f"{_SUBFOLDER}/{name}") if x in self._names), None)
        if found is None:
            return None
        self.files.add(path := sources.resolve(f"{self.location.rstrip('/')}/{found}"))
        return path

    def require(self, name: str, advice: str = "copy it along with the model") -> Path:
        if (path := self.find(name)) is None:
            raise ModelError(f"{self.location} has no {name}; {advice}")
        return path

    def text(self, name: str) -> str | None:
        return None if (path := self.find(name)) is None else _read(path)

    def json(self, name: str) -> dict[str, Any]:
        """The file's content, or nothing if there is no such file."""
        text = self.text(name)
        try:
            content = {} if text is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{name} in {self.location} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ModelError(f"{name} in {self.location} must hold a JSON object")
        return content

    def number(self, *keys: str) -> int | None:
        """The first of these whole numbers that the configuration has."""
        return next((x for key in keys for x in self.numbers(key)), None)

    def numbers(self, key: str) -> list[int]:
        """A setting that is one whole number, or a list of them."""
        value = self.config.get(key, [])
        values = value if isinstance(value, list) else [value]
        if not all(type(x) is int for x in values):
            raise ModelError(f"{self.location} sets {key} to {value!r:.60}, not to whole numbers")
        return values

    def tokenizer_file(self) -> Path:
        """Raises if the file or the library that reads it is missing."""
        with importing():
            if importlib.util.find_spec("tokenizers") is None:
                raise ModuleNotFoundError("No module named 'tokenizers'", name="tokenizers")
        advice = "transformers writes one with AutoTokenizer.from_pretrained(...).save_pretrained"
        return self.require("tokenizer.json", advice)

    def tokenizer(self) -> "Tokenizer":
        text = _read(self.tokenizer_file())
        with importing():
            from tokenizers import Tokenizer

        try:
            tokenizer: Tokenizer = Tokenizer.from_str(text)
        except Exception as error:  # The library has no class of its own.
            raise ModelError(f"tokenizer.json in {self.location} is damaged: {error}") from None
        # The file keeps whatever its last user set, which would silently cut or pad a prompt.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        release_freed_memory()  # Parsing takes as much again as the tokeniser keeps.
        return tokenizer

    def graphs(self) -> Graphs:
        decoder, encoder = (_table(self._genai, x).get("filename") for x in ("decoder", "encoder"))
        if isinstance(decoder, str) and isinstance(encoder, str):
            return self._genai_pair(decoder, encoder)
        if isinstance(decoder, str) and not self._chosen and self._variant is None:
            return Graphs(self.require(decoder))
        roles = self._roles()
        order = ("decoder_model_merged", "model", "decoder_with_past_model", "decoder_model")
        role = next((x for x in order if x in roles), None)
        if role is None:
            raise ModelError(f"{self.location} has {roles['encoder_model']}, but no decoder for it")

        def path(role: str) -> Path:
            return self.require(roles.get(role, f"{role}.onnx"))

        has_encoder = "encoder_model" in roles or self.config.get("is_encoder_decoder")
        return Graphs(
            path(role),
            path("decoder_model") if role == "decoder_with_past_model" else None,
            path("encoder_model") if has_encoder else None,
        )

    def _genai_pair(self, decoder: str, encoder: str) -> Graphs:
        """The builder's two graphs, whose variants are named as in decoder_q4.onnx."""
        stems = [name.removesuffix(".onnx") for name in (decoder, encoder)]
        ending = f"_{self._variant}.onnx" if self._variant else ".onnx"
        if self._chosen:
            self.require(self._chosen, f"its graphs are {decoder} and {encoder}")
            endings = (self._chosen.removeprefix(x) for x in stems)
            ending = min(endings, key=len)
        names = (decoder, encoder) if ending == ".onnx" else (stem + ending for stem in stems)
        last, first = map(self.require, names)
        return Graphs(last, None, first)

    def _roles(self) -> dict[str, str]:
        """The chosen variant's graphs, by their roles."""
        graphs = [name for name in self._names if name.endswith(".onnx")]
        variants: dict[str, dict[str, str]] = {}
        for name in graphs:
            if match := _NAME.fullmatch(PurePosixPath(name).name):
                variants.setdefault(match[2] or "", {}).setdefault(match[1], name)
        if self._chosen:
            self.require(self._chosen, f"its graphs are {graphs}")
            match = _NAME.fullmatch(PurePosixPath(self._chosen).name)
            is_part = match and match[1] != "model"
            return variants[match[2] or ""] if match and is_part else {"model": self._chosen}
        if not graphs:
            raise ModelError(
                f"{self.location} has no .onnx file; export the model with optimum-cli or "
                "onnxruntime-genai's builder, or use a repository that has an ONNX export"
            )
        variants = variants or {PurePosixPath(name).stem: {"model": name} for name in graphs}
        if self._variant is None and len(variants) == 1:
            return next(iter(variants.values()))
        if str(self._variant or "") not in variants:
            problem = f"no variant {self._variant!r}" if self._variant else "several variants"
            choices = ", ".join(filter(None, variants))
            advice = f"set variant to one of {choices}" if choices else "leave variant out"
            raise ModelError(f"{self.location} has {problem}; {advice}")
        return variants[str(self._variant or "")]


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        return decode(path.read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None


def _table(content: dict[str, Any], key: str) -> dict[str, Any]:
    value = content.get(key)
    return value if isinstance(value, dict) else {}
