"""The throughput of `lamella batch` over photos, as a share of the bare engine's."""

import shutil
import tempfile
import time
from pathlib import Path
from statistics import median

import lamella
from benchmarks.arguments import ROOT, build_missing, make_parser
from benchmarks.cases import CASES
from lamella import batch

FILES, ROUNDS = 60, 7


def share(name: str, folder: Path, threads: int) -> float:
    """A job's time runs from its first result to its last, so that loading is left out."""
    model, inputs = folder / CASES[name].model, CASES[name].workload(1).first_calls[0]
    engine, shares = lamella.compile(model, threads=threads), []
    with tempfile.TemporaryDirectory() as scratch:
        (photos := Path(scratch, "photos")).mkdir()
        for number in range(FILES):
            shutil.copyfile(ROOT / "examples" / "cat.jpg", photos / f"{number}.jpg")
        for number in range(ROUNDS):
            out = Path(scratch, str(number))
            batch.run(model, photos, out, threads=threads)
            written = sorted(file.stat().st_mtime for file in out.glob("*.npz"))
            assert len(written) == FILES
            began = time.perf_counter()
            for _ in range(FILES - 1):
                engine.run(inputs)
            shares.append((time.perf_counter() - began) / (written[-1] - written[0]))
    return median(shares)


def main() -> None:
    options = make_parser("benchmarks.throughput", __doc__, ["resnet50", "vit_b16"]).parse_args()
    for name in options.names or ["resnet50"]:
        build_missing(options.models, [CASES[name].model])
        print(f"{name}: {share(name, options.models, options.threads):.0%}")


if __name__ == "__main__":
    main()
