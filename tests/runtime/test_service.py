"""Threads, processes, signals and memory, as a long-lived service meets them."""

import gc
import json
import pickle
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lamella
from lamella.backends.cpu.codegen import machine
from lamella.backends.cpu.pool import the_pool
from lamella.backends.cpu.threads import LINE, Mailbox, PoolWord
from tests.support.onnx_graph import Graph
from tests.support.serving import assert_dense, dense, finish, run_script, start

MODEL, WEIGHTS = dense(64)


def test_many_threads_share_an_engine_at_many_sizes():
    engine = lamella.compile(MODEL, threads=2)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda rows: assert_dense(engine, WEIGHTS, rows), [*range(300)] * 2))


def test_results_do_not_depend_on_the_thread_count():
    x = np.random.default_rng(0).standard_normal((500, 64), np.float32)
    results = [lamella.compile(MODEL, threads=n).run({"x0": x}) for n in (1, 2, 5)]
    np.testing.assert_equal(results[1:], results[:2])


@pytest.mark.slow
def test_many_engines_share_one_pool():
    script = """
        from concurrent.futures import ThreadPoolExecutor
        cases = [dense(64, seed) for seed in range(12)]
        engines = [lamella.compile(model, threads=3) for model, _ in cases]
        with ThreadPoolExecutor(1) as callers:
            callers.submit(np.matmul, *np.ones((2, 500, 500))).result()
            before = set(os.listdir("/proc/self/task"))
            list(callers.map(assert_dense, engines, [w for _, w in cases], [500] * 12))
            print(len(set(os.listdir("/proc/self/task")) - before))
    """
    assert run_script(script) == "2\n"


def test_concurrent_runs_each_get_workers():
    """On a machine of four cores, two runs of two threads each have a team with a worker."""
    script = """
        import time
        from concurrent.futures import ThreadPoolExecutor
        from lamella.backends.cpu import pool, threads
        pool.usable_cores = lambda: 4
        model, weights = dense(256)
        engine, words = lamella.compile(model, threads=2), pool.the_pool()._words
        teams = [threads.PoolWord.TEAMS + n * threads.Team.WORDS for n in (0, 1)]
        seats, seen = [team + threads.Team.OCCUPIED + 1 for team in teams], []
        def work():
            while not seen:
                engine.run({engine.inputs[0].name: np.ones((20_000, 256), np.float32)})
        with ThreadPoolExecutor(2) as callers:
            for _ in teams:
                callers.submit(work)
            end = time.monotonic() + 60
            while not (both := words[seats].all()) and time.monotonic() < end:
                time.sleep(0.001)
            seen.append(both)
        print(bool(both), pool.the_pool().threads <= 4, words[threads.PoolWord.DEMAND])
    """
    assert run_script(script) == "True True 0\n"


def test_more_callers_than_teams_all_get_their_results():
    engine = lamella.compile(MODEL, threads=3)
    with ThreadPoolExecutor(48) as callers:
        list(callers.map(lambda rows: assert_dense(engine, WEIGHTS, rows), range(3000, 3200)))
    assert the_pool()._words[PoolWord.DEMAND] == 0


def test_idle_workers_sleep_on_a_lock():
    assert_dense(lamella.compile(MODEL, threads=3), WEIGHTS, 500)
    asleep = the_pool()._words[PoolWord.MAILBOXES + Mailbox.ASLEEP :: LINE][1 : the_pool().threads]
    for _ in range(6000):
        if asleep.all():
            break
        time.sleep(0.01)
    assert len(asleep) >= 2
    assert asleep.all()


@pytest.mark.slow
def test_processes_with_more_threads_than_cores_all_get_their_results():
    """A step never waits for a worker that has not claimed a task, so none waits for a core."""
    script = """
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        model, weights = dense(64)
        engine = lamella.compile(model, threads=4)
        for _ in range(300):
            assert_dense(engine, weights, 500)
    """
    for process in [start(script), start(script)]:
        finish(process)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_an_engine_works_in_a_child_process(method):
    script = """
        import multiprocessing
        model, weights = dense(64)
        engine = lamella.compile(model, threads=2)
        assert_dense(engine, weights, 500)
        context = multiprocessing.get_context(sys.argv[1])
        child = context.Process(target=assert_dense, args=(engine, weights, 600))
        child.start()
        assert_dense(engine, weights, 700)
        child.join()
        sys.exit(child.exitcode)
    """
    run_script(script, method)


@pytest.mark.slow
def test_a_fork_while_other_threads_compile_plan_and_run(tmp_path):
    script = """
        import itertools, signal, threading, time
        from concurrent.futures import ThreadPoolExecutor
        model, weights = dense(64)
        engine = lamella.compile(model, threads=2)
        assert_dense(engine, weights, 500)
        planning, over = threading.Event(), threading.Event()

        def plan():
            with engine._compiled.pipeline.lock():
                planning.set()
                over.wait()

        def compile():
            for width in itertools.takewhile(lambda _: not over.is_set(), itertools.count(1)):
                assert_dense(lamella.compile(dense(width)[0]), dense(width)[1])

        def run():
            while not over.is_set():
                assert_dense(engine, weights, 500)

        threads = ThreadPoolExecutor(3)
        jobs = [threads.submit(work) for work in (plan, compile, run)]
        try:
            planning.wait()
            for turn in range(12):
                time.sleep(0.013 * turn)  # To meet the others at different points.
                if (child := os.fork()) == 0:
                    signal.alarm(300)
                    assert_dense(engine, weights, 600)
                    assert_dense(lamella.compile(dense(900 + turn)[0]), dense(900 + turn)[1])
                    os._exit(0)
                assert os.waitpid(child, 0)[1] == 0
        finally:
            over.set()
        for job in jobs:
            job.result()
    """
    run_script(script, LAMELLA_CACHE_DIR=str(tmp_path), OPENBLAS_NUM_THREADS="2")


@pytest.mark.slow
def test_a_fork_waits_for_an_import_on_first_use():
    script = """
        import signal, threading, time
        begun = threading.Event()

        def delay(event, arguments):
            if event == "import" and arguments[0] == "lamella.graph.network":
                begun.set()
                time.sleep(1)

        sys.addaudithook(delay)
        threading.Thread(target=lambda: lamella.Network).start()
        begun.wait()
        if (child := os.fork()) == 0:
            signal.alarm(60)
            lamella.Network()
            (thread := threading.Thread(target=lambda: lamella.compile)).start()
            thread.join()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    """
    run_script(script)


@pytest.mark.slow
def test_the_tools_import_only_where_a_fork_waits(tmp_path):
    script = """
        import threading
        from PIL import Image
        from lamella import dnn, forks, images, ort, quantization

        os.chdir(sys.argv[1])
        os.mkdir("in")
        Image.new("RGB", (9, 7)).save("in/a.png")
        x, exposed = np.ones((1, 3, 4, 4), np.float32), []
        network = lamella.Network()
        given = network.add_input("x", x.shape)
        network.add_output("y", network.add(lamella.layers.MatMul(), given, x[0, 0]))

        def note(event, arguments):
            if event == "import" and threading.get_ident() not in forks._busy:
                exposed.append(arguments[0])

        sys.addaudithook(note)
        images.Preparation().apply(Image.new("L", (5, 5)), network.inputs[0].spec)
        dnn.blobFromImage(np.zeros((5, 5, 3), np.uint8), 1, (4, 4))
        lamella.draw(network).save("model.svg")
        lamella.profile(network, runs=1).save_html("report.html")
        lamella.compare(network)
        lamella.batch.run(network, "in", "out")
        lamella.batch.run(network, "out/*.npz", "again")
        quantization.measure(network, lamella.quantize(network, [x], calibration="percentile"), [x])
        try:
            lamella.inspect(network).layer("unknown")
        except lamella.InputError:
            pass
        assert not exposed, exposed
    """
    run_script(script, str(tmp_path))


@pytest.mark.slow
def test_a_fork_waits_for_a_numpy_layer():
    script = """
        import threading, time
        from lamella import layers
        forward, begun, ended = layers.MatMul.forward, threading.Event(), []

        def slowly(layer, inputs):
            begun.set()
            time.sleep(0.5)
            ended.append(forward(layer, inputs))
            return ended[0]

        model, weights = dense()
        engine = lamella.compile(model, backends=["reference"])
        layers.MatMul.forward = slowly
        threading.Thread(target=assert_dense, args=(engine, weights)).start()
        assert begun.wait(60)
        if (child := os.fork()) == 0:
            os._exit(not ended)
        assert os.waitpid(child, 0)[1] == 0
    """
    run_script(script)


def test_a_pickle_carries_the_model_to_another_processor(monkeypatch):
    data = pickle.dumps(lamella.compile(MODEL))
    assert b"lamella_" not in data  # How the name of each piece of machine code starts.
    monkeypatch.setenv("LAMELLA_CPU", "generic")
    engine = pickle.loads(data)
    assert engine.steps[0].kernel.endswith(".generic")
    assert_dense(engine, WEIGHTS)


# Each raises the signal at a set point: at a guessed one, the work may be over or not yet begun.
LONG_WORK = {
    "compile": """
        from lamella.backends.cpu.codegen import machine
        g = Graph()
        x = g.input(1, 8)
        for width in range(8, 200):
            x = x @ np.ones((width, width + 1), np.float32)
        calls = interrupt(machine, "start_compiling", 20)
        work, stopped = lambda: lamella.compile(g.model(x)), lambda: len(calls) == 20
    """,
    "loop": """
        engine = lamella.compile(parse('''g (int64 n, float x) => (float y) { y = Loop(n, "", x)
            <body = b (int64 i, bool c, float v) => (bool d, float w)
            { d = Identity(c) w = Neg(v) }>
        }'''), limits=lamella.Limits(loop_trips=10**15))
        assert engine.run({"n": 3, "x": 1.0})["y"] == -1
        import threading
        threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
        work = lambda: engine.run({"n": 10**15, "x": 1.0})  # It would take months.
        stopped = lambda: engine.run({"n": 2, "x": 1.0})["y"] == 1
    """,
    "native run": """
        import ctypes, operator
        from functools import partial
        from lamella.backends.cpu.pool import the_pool
        from lamella.runtime.native.runner import NativeRunner
        NativeRunner.run = lambda *arguments: None  # As for fixed sizes.
        g = Graph()
        x = y = g.input(("side", 2), ("side", 2))
        for _ in range(150):
            y = y @ x
        engine = lamella.compile(g.model(y), backends=["cpu"], threads=1)
        walk, steps = the_pool().walk, []
        def signalled(*arguments):
            the_pool().walk = walk
            # No Python runs between the two calls, so the signal is pending all through the walk.
            calls = partial(ctypes.CDLL(None)["raise"], signal.SIGINT), partial(walk, *arguments)
            steps.extend(map(operator.call, calls))
        the_pool().walk = signalled
        work = lambda: engine.run({"x0": np.eye(2000, dtype=np.float32)})
        def stopped():
            assert engine.run({"x0": np.eye(2)})[y.name].tolist() == [[1, 0], [0, 1]]
            return 0 < steps[1] < 150
    """,
    "run on the virtual machine": """
        from lamella.runtime.native.runner import Pause, _Running
        g = Graph()
        x = y = g.input(("side", 2), ("side", 2))
        for _ in range(150):
            y = y @ x
        engine = lamella.compile(g.model(y), backends=["cpu"], threads=1)
        attend = _Running._attend
        def signalled(vm, pipeline, pause):
            if pause == Pause.CLOCK:
                signal.raise_signal(signal.SIGINT)
            attend(vm, pipeline, pause)
        _Running._attend = signalled
        work = lambda: engine.run({"x0": np.eye(2000, dtype=np.float32)})
        stopped = lambda: engine.run({"x0": np.eye(2)})[y.name].tolist() == [[1, 0], [0, 1]]
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("work", LONG_WORK)
def test_ctrl_c_stops_long_work_and_the_interpreter_exits_cleanly(work, tmp_path):
    before = """
        import signal
        from tests.support.agreement import parse
        from tests.support.onnx_graph import Graph
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def interrupt(owner, name, count):
            function, calls = getattr(owner, name), []
            def counted(*arguments):
                calls.append(name)
                if len(calls) == count:
                    signal.raise_signal(signal.SIGINT)
                return function(*arguments)
            setattr(owner, name, counted)
            return calls
    """
    after = """
        try:
            work()
        except KeyboardInterrupt:
            assert stopped()
            assert_dense(lamella.compile(dense()[0]), dense()[1])
            sys.exit(130)
    """
    finish(start(before + LONG_WORK[work] + after, LAMELLA_CACHE_DIR=str(tmp_path)), 130)


def test_machine_code_goes_with_the_last_engine():
    g = Graph()
    network = lamella.load(g.model(g.input(3) * 0.123456))
    gc.collect()
    before = set(machine._loaded) | {code.code.name for code in the_pool()._code}
    engines = [lamella.compile(network) for _ in range(2)]
    assert engines[0].run(g.feed).keys() == engines[1].run(g.feed).keys()
    (code,) = (weakref.ref(code) for name, code in machine._loaded.items() if name not in before)
    for alive in (True, False):
        engines.pop()
        gc.collect()
        assert (code() is not None) == alive


@pytest.mark.slow
def test_memory_is_flat_over_runs_and_engines():
    script = "import runpy; runpy.run_path('scripts/soak.py', run_name='__main__')"
    # With a heap for each thread, what glibc cannot return depends on how threads were scheduled.
    report = run_script(script, "--runs", 10_000, "--engines", 200, MALLOC_ARENA_MAX="1")
    for states in json.loads(report).values():
        first, last = states["start"], states["end"]
        assert last["held"] < first["held"] + 6, states
        assert (last["code"], last["files"]) == (first["code"], first["files"])
