"""A back end that is written against the public seam alone, as another package's would be."""

import time

import numpy as np

import lamella
from lamella import layers
from lamella.backends import Backend, BoundProgram, Program, Step, StepTime, model_names


class Tiny(Backend):
    """It runs ReLU and tanh, and turns each of its subgraphs into one precompiled step."""

    name = "tiny"

    def unsupported(self, layer):
        known = isinstance(layer, layers.Activation) and layer.kind in ("relu", "tanh")
        return None if known else "it knows only relu and tanh"

    def prepare(self, network, settings, progress):
        return TinyProgram(self.name, network)

    def devices(self):
        return ["an abacus"]


class TinyProgram(Program, BoundProgram):
    def __init__(self, name, network: lamella.Network):
        self.network = network
        self.layers = [x for x in network.ordered() if isinstance(x, layers.Activation)]
        self.step = Step(name, "precompiled", model_names(self.layers))

    @property
    def steps(self):
        return [self.step]

    def bind(self, variables):
        return self

    def run(self, inputs, times):
        start = time.perf_counter()
        values = {edge.outputs[0]: x for edge, x in zip(self.network.inputs, inputs, strict=True)}
        for layer in self.layers:
            x = values[layer.sources[0]]
            values[layer.outputs[0]] = np.maximum(x, 0) if layer.kind == "relu" else np.tanh(x)
        if times is not None:
            times.append(StepTime(self.step, time.perf_counter() - start, 0))
        return [values[edge.sources[0]] for edge in self.network.outputs]
