"""Time from the start of a process to its first result, and the cost of imports."""

import compileall
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import lamella
from benchmarks import report
from benchmarks.arguments import build_missing, make_parser
from benchmarks.cases import CASES
from benchmarks.engines import Setup

ROUNDS = 5
_FIRST_RESULT = """
import pickle, re, sys
from benchmarks.engines import ENGINES
setup, inputs = pickle.load(open(sys.argv[1], "rb"))
ENGINES[setup.engine](setup).run(inputs)
status = open("/proc/self/status").read() if sys.platform == "linux" else "VmHWM: 0"
print(re.findall(r"VmHWM:\\s*(\\d+)", status)[0], flush=True)
"""


def launch(*arguments: str, cache: Path | None = None) -> tuple[float, str]:
    """The seconds until a new interpreter prints its first line or ends, and that line."""
    environment = os.environ | ({"LAMELLA_CACHE_DIR": str(cache)} if cache else {})
    began = time.perf_counter()
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment, text=True) as child:
        line, seconds = child.stdout.readline(), time.perf_counter() - began
        child.stdout.read()
    if child.returncode:
        sys.exit(f"{command} failed")
    return seconds, line


def first_results(name: str, folder: Path, threads: int) -> dict[str, str]:
    inputs = CASES[name].workload(1).first_calls[0]
    contenders = {"cold": "lamella", "warm": "lamella"} | {
        x: x for x in ("onnxruntime", "openvino")
    }
    runs = {label: [] for label in contenders}
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as scratch:
            for label, engine in contenders.items():
                setup = Setup(engine, folder / CASES[name].model, threads)
                (job := Path(scratch, "job")).write_bytes(pickle.dumps((setup, inputs)))
                seconds, peak = launch("-c", _FIRST_RESULT, str(job), cache=Path(scratch, "cache"))
                runs[label].append((seconds, int(peak) * 1024 / 1e6))

    def ratio(ours: str, theirs: str, figure: int) -> str:
        pairs = zip(runs[ours], runs[theirs], strict=True)
        return f"{median(a[figure] / (b[figure] or 1) for a, b in pairs):.2f}x"

    medians = {
        label: [median(column) for column in zip(*x, strict=True)] for label, x in runs.items()
    }
    return {
        "model": name,
        **{label: f"{seconds:.2f} s, {peak:.0f} MB" for label, (seconds, peak) in medians.items()},
        "warm / onnxruntime": ", ".join(ratio("warm", "onnxruntime", n) for n in (0, 1)),
        "cold / openvino": ratio("cold", "openvino", 0),
    }


def main() -> None:
    options = make_parser("benchmarks.startup", __doc__, CASES).parse_args()
    names = options.names or ["resnet50", "minilm"]
    build_missing(options.models, (CASES[name].model for name in names))
    # pip has compiled the other engines' sources. It leaves those of an editable install alone.
    compileall.compile_dir(Path(lamella.__file__).parent, quiet=1)
    print(report.table([first_results(name, options.models, options.threads) for name in names]))
    commands = {
        "import numpy": ("-c", "import numpy; print()"),
        "import numpy, lamella": ("-c", "import numpy, lamella; print()"),
        "lamella --help": ("-m", "lamella", "--help"),
    }
    for label, arguments in commands.items():
        print(f"{label}: {median(launch(*arguments)[0] for _ in range(3 * ROUNDS)):.3f} s")


if __name__ == "__main__":
    main()
