"""A profile's arithmetic, on times that the tests supply, and its files."""

import itertools
import json
from html.parser import HTMLParser

import pytest

import lamella
from lamella.analysis import profiling
from tests.support.small_models import residual


@pytest.fixture
def measured(monkeypatch):
    """Step n takes n ms in the median, and the peak is 2 GFLOP/s."""
    real, factors = lamella.Engine.profile, iter([9, 1, 0.5])

    def timed(engine, inputs):
        factor, entries = next(factors), enumerate(real(engine, inputs), 1)
        return [entry._replace(seconds=n * factor / 1000) for n, entry in entries]

    monkeypatch.setattr(lamella.Engine, "profile", timed)
    monkeypatch.setattr(profiling, "_peak", lambda threads: 2.0)
    network = lamella.load(residual())
    pool = network.layer("pool")
    pool.origins = (pool.origins[0]._replace(name="<img src=x>"),)
    return lamella.profile(network, runs=3)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text.append(data)


def test_rates_follow_from_median_times(measured):
    assert [x.seconds for x in measured.steps] == [
        n / 1000 for n, _ in enumerate(measured.steps, 1)
    ]
    assert sum(step.share_of_time for step in measured.steps) == pytest.approx(1)
    (dense,) = (step for step in measured.steps if "dense" in step.layers and step.flops)
    assert dense.flops == 2 * 5 * 288
    assert dense.gflops_per_second == pytest.approx(2880 / dense.seconds / 1e9)
    assert dense.share_of_peak == pytest.approx(dense.gflops_per_second / 2)
    assert ("conv1", "norm1", "relu1") in {step.layers for step in measured.steps}


def test_the_trace_has_the_steps_end_to_end(measured, tmp_path):
    measured.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    assert [x["name"] for x in slices] == [", ".join(step.layers) for step in measured.steps]
    assert slices[1]["dur"] == 2000  # Microseconds.
    assert all(0 <= b["ts"] - a["ts"] - a["dur"] < 0.01 for a, b in itertools.pairwise(slices))


def test_the_report_stands_alone_and_names_stay_text(measured, tmp_path):
    measured.save_html(tmp_path / "report.html", "</title><script>")
    page = Page((tmp_path / "report.html").read_text())
    assert page.tags.count("rect") == len(measured.steps)
    assert {"<img src=x>", "</title><script>", "conv1, norm1, relu1"} <= set(page.text)
    assert not {"script", "img", "link"} & set(page.tags)
    assert not {"src", "href"} & page.attributes


def test_a_network_with_no_steps(tmp_path):
    network = lamella.Network()
    network.add_output("y", network.add_input("x", (2,)))
    measured = lamella.profile(network)
    measured.save_html(tmp_path / "report.html")
    assert (measured.steps, measured.gflops_per_second) == ((), 0)


def test_mistakes():
    engine = lamella.compile(residual(), backends=["reference"])
    with pytest.raises(lamella.InputError, match="compiled already"):
        lamella.profile(engine, threads=1)
    with pytest.raises(lamella.InputError, match="from 1 up"):
        lamella.profile(engine, runs=0)
    with pytest.raises(lamella.InputError, match="dict of inputs"):
        lamella.profile(engine, [1])
