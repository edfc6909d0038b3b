"""From a cfg file and its weights to a network."""

from collections.abc import Callable

from lamella import layers
from lamella.errors import ModelError, UnsupportedError
from lamella.formats.darknet import heads, sections
from lamella.formats.darknet.cfg import Section, parse
from lamella.formats.darknet.state import Feature, State
from lamella.formats.darknet.weights import Weights
from lamella.formats.files import ModelFile
from lamella.formats.settings import Settings
from lamella.graph import Network, registry

_READERS: dict[str, Callable[[State, Settings], Feature]] = {
    "avgpool": sections.avgpool,
    "connected": sections.connected,
    "convolutional": sections.convolutional,
    "cost": sections.identity,
    "crop": sections.crop,
    "dropout": sections.identity,
    "maxpool": sections.maxpool,
    "region": heads.region,
    "reorg": sections.reorg,
    "route": sections.route,
    "sam": sections.sam,
    "scale_channels": sections.scale_channels,
    "shortcut": sections.shortcut,
    "softmax": sections.softmax,
    "upsample": sections.upsample,
    "yolo": heads.yolo,
}


def read_darknet(model: ModelFile, weights: ModelFile | None) -> Network:
    net, *body = parse(model)
    # Sections that Lamella does not know, and whose channels and weights it can only guess.
    guessed: list[str] = []
    try:
        state = State(net.settings)
    except ModelError as error:
        raise ModelError(f"{_place(model, net)}: {error}") from None
    state.weights = Weights(weights)
    for section in body:
        try:
            _read_section(state, section, guessed)
        except ModelError as error:
            _blame_guesses(model, guessed)
            raise ModelError(f"{_place(model, section)}: {error}") from None
    if problem := state.weights.mismatch(model.name):
        _blame_guesses(model, guessed)
        raise ModelError(problem)
    for feature in state.features:
        if not feature.tensor.reader_count:
            state.network.add_output(feature.tensor.name, feature.tensor)
    return state.network


def _read_section(state: State, section: Section, guessed: list[str]) -> None:
    try:
        if registry.lookup(section.type):
            build = state.builder(section.type, section.type)
            y = build.custom([state.last.tensor], section.settings, (), 1)[0]
            feature = state.last.becomes(build.finish(y))
        elif section.type in _READERS:
            feature = _READERS[section.type](state, section.settings)
        else:
            raise UnsupportedError("the layer type is unknown")
    except UnsupportedError as error:
        guessed.append(f"[{section.type}] at line {section.line}: {error}")
        build = state.builder(section.type, section.type)
        layer = layers.StandIn(section.type, str(error))
        feature = state.last.becomes(build.finish(build.add(layer, state.last.tensor)))
    state.number += 1
    activation = section.settings.word("activation", "linear")
    if activation != "linear":
        feature = feature.becomes(sections.activation(state, activation, feature.tensor))
    state.features.append(feature)


def _place(model: ModelFile, section: Section) -> str:
    return f"{model.name}, line {section.line}, [{section.type}]"


def _blame_guesses(model: ModelFile, guessed: list[str]) -> None:
    if guessed:
        raise UnsupportedError(f"{model.name} has layers that Lamella cannot read:", guessed)
