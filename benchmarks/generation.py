"""Time SmolLM2 in int4 against onnxruntime-genai, and compare greedy tokens with transformers'."""

import compileall
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from operator import eq
from pathlib import Path
from statistics import median

import numpy as np

import lamella
from benchmarks import report
from benchmarks.arguments import ROOT, build_missing, make_parser, positive
from benchmarks.generation_worker import ENGINES
from benchmarks.generators import FLOAT32
from benchmarks.startup import launch

TIMED, GGUF, SHORT = "smollm2_int4", "smollm2_q4_0.gguf", 32
WORKER = ("-m", "benchmarks.generation_worker")
PROMPTS = (
    "The capital of France is",
    "Translate to German: The old house by the river has stood empty for ten years.",
    "Summarise: " + "A cache keeps each token's keys and values, so that none is made twice. " * 9,
)


def bandwidth(threads: int) -> float:
    """The most bytes a second that these threads read from an array too large for any cache."""
    parts, times = np.array_split(np.ones(1 << 28, np.int32), threads), []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(4):
            began = time.perf_counter()
            list(pool.map(np.max, parts))
            times.append(time.perf_counter() - began)
    return sum(x.nbytes for x in parts) / min(times)


def bytes_read(folder: Path, context: float) -> float:
    """What a token must read: each weight once, since the embeddings are tied, and the KV cache."""
    decoder = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
    width = decoder["num_hidden_layers"] * decoder["num_key_value_heads"] * decoder["head_size"]
    return (folder / "model.onnx.data").stat().st_size + 2 * 4 * width * context


def llama_rates(options) -> dict[str, float]:
    """Use a build for this processor: conda-forge's for x86-64 has no AVX, and is far slower."""

    def rates(*arguments):
        model = ["-m", options.models / GGUF, "-t", options.threads, "-r", 1, "-o", "json"]
        command = map(str, ["llama-bench", *model, *arguments])
        output = subprocess.check_output(list(command), stderr=subprocess.DEVNULL)
        return [test["avg_ts"] for test in json.loads(output)]

    short, long = rates("-p", 0, "-n", options.tokens, "-d", f"{SHORT},{options.context}")
    return {"short": short, "long": long, "prompt": rates("-p", options.context, "-n", 0)[0]}


def one_round(options, engines) -> dict[str, dict[str, float]]:
    """Each figure comes from a new process. Lamella's first finds its cache empty."""
    results = {}
    for engine in engines:
        with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as empty:

            def work(job, *numbers, engine=engine, cache=cache):
                arguments = job, engine, options.models / TIMED, options.threads, *numbers
                return launch(*WORKER, *map(str, arguments), cache=cache)

            figures = {"cold": work("first_text")[0]}
            figures["warm"] = median(work("first_text")[0] for _ in range(3))
            compiling = work("rates", SHORT, 2 * SHORT, options.tokens, cache=empty)[1]
            figures["cold peak"] = json.loads(compiling)["short peak"]
            if engine == "lamella":
                work("rates", SHORT, options.context, 2)  # Any other plan is made here.
            results[engine] = figures | json.loads(
                work("rates", SHORT, options.context, options.tokens)[1]
            )
    return results | ({"llama.cpp": llama_rates(options)} if shutil.which("llama-bench") else {})


def speed(options) -> str:
    build_missing(options.models, [TIMED, *[GGUF] * bool(shutil.which("llama-bench"))])
    # pip has compiled the other engine's sources. It leaves those of an editable install alone.
    compileall.compile_dir(Path(lamella.__file__).parent, quiet=1)
    rounds, rates = [], []
    for number in range(options.rounds):
        rates.append(bandwidth(options.threads))
        rounds.append(one_round(options, list(ENGINES)[:: -1 if number % 2 else 1]))
    contexts = {"short": SHORT, "long": options.context}
    for figures in (x[engine] for x in rounds for engine in ENGINES):
        for name, context in contexts.items():
            read = bytes_read(options.models / TIMED, context + options.tokens / 2)
            figures[f"{name} share"] = figures[name] * read / max(rates)

    rows = {
        **{x: (f"decoding after {n} tokens", "{:.1f} tokens/s") for x, n in contexts.items()},
        "prompt": (f"a prompt of {options.context} tokens", "{:.0f} tokens/s"),
        **{f"{x} share": (f"share of bandwidth after {n}", "{:.0%}") for x, n in contexts.items()},
        **{f"{x} peak": (f"peak memory after {n}", "{:.0f} MB") for x, n in contexts.items()},
        "cold peak": (f"peak memory after {SHORT}, cold start", "{:.0f} MB"),
        "warm": ("first token, warm start", "{:.2f} s"),
        "cold": ("first token, cold start", "{:.2f} s"),
    }

    def row(key: str, label: str, form: str) -> dict[str, str]:
        cells = {
            engine: form.format(median(x[engine][key] for x in rounds)) if key in figures else ""
            for engine, figures in rounds[0].items()
        }
        ratios = [x["lamella"][key] / (x["genai"][key] or 1) for x in rounds]
        ratio = f"{median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
        return {TIMED: label, **cells, "lamella / genai": ratio}

    table = report.table([row(key, *rest) for key, rest in rows.items()])
    return f"{table}\n\n{options.threads} threads read {max(rates) / 1e9:.1f} GB/s from memory.\n"


def agreement(name: str, options) -> dict[str, str]:
    build_missing(options.models, [name])
    results = []
    for job, model in (("greedy", options.models / name), ("reference", FLOAT32[name])):
        arguments = job, model, options.threads, options.tokens, *PROMPTS
        output = subprocess.check_output([sys.executable, *WORKER, *map(str, arguments)])
        results.append(json.loads(output))
    pairs = list(zip(*results, strict=True))
    agreeing = sum(len(list(takewhile(bool, map(eq, *pair)))) for pair in pairs)
    total = sum(max(map(len, pair)) for pair in pairs)
    return {"float32": name, "greedy tokens as in transformers": f"{agreeing} of {total}"}


def main() -> None:
    parser = make_parser("benchmarks.generation", __doc__, [TIMED, *FLOAT32])
    for name, default, meaning in (
        ("rounds", 3, "how often each engine is timed"),
        ("context", 2000, "the long prompt's tokens"),
        ("tokens", 64, "tokens to generate"),
    ):
        text = f"{meaning} (default: {default})"
        parser.add_argument(f"--{name}", type=positive, default=default, metavar="N", help=text)
    text = "where llama.cpp's llama-bench and llama-quantize are, if not on PATH"
    parser.add_argument("--llama", type=Path, metavar="FOLDER", help=text)
    options = parser.parse_args()
    if options.llama:
        if not shutil.which("llama-bench", path=options.llama):
            parser.error(f"there is no llama-bench in {options.llama}")
        os.environ["PATH"] = f"{options.llama.resolve()}{os.pathsep}{os.environ['PATH']}"
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Its idle threads would spin beside the engines'.
    options.models = options.models.resolve()
    os.chdir(ROOT)
    names = options.names or [TIMED, *FLOAT32]
    if TIMED in names:
        print(speed(options), flush=True)
    if rows := [agreement(name, options) for name in names if name in FLOAT32]:
        print(report.table(rows))


if __name__ == "__main__":
    main()
