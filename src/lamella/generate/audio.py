"""Sound from a file or an array, read a window at a time."""

import itertools
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from lamella.errors import InputError
from lamella.generate.extra import importing
from lamella.graph import Array

Audio: TypeAlias = str | os.PathLike[str] | Array
_LOUDEST = 100  # A mix may pass full scale, but floats beyond this are integers that were cast.


class Recording:
    """Mono float32 samples. A file is decoded as it is read, so its length costs no memory."""

    def __init__(self, audio: Audio, rate: int) -> None:
        if isinstance(audio, str | os.PathLike):
            self._chunks = _decoded(Path(audio).expanduser(), rate)
        else:
            self._chunks = iter([_checked(audio, rate)])
        self._ahead = next(self._chunks)  # So that a bad file is refused at once.
        self.position = 0

    def peek(self, count: int) -> Array:
        """The next `count` samples, or as many as are left."""
        parts, held = [self._ahead], len(self._ahead)
        while held < count and (chunk := next(self._chunks, None)) is not None:
            parts.append(chunk)
            held += len(chunk)
        if parts[1:]:
            self._ahead = np.concatenate(parts)
        return self._ahead[:count]

    def advance(self, count: int) -> None:
        """Move past samples that `peek` has given."""
        self._ahead = self._ahead[count:]
        self.position += count


def _checked(audio: object, rate: int) -> Array:
    wanted = f"pass the path of a file, or one channel of samples at {rate} Hz"
    try:
        samples = np.asarray(audio)
    except (TypeError, ValueError):
        samples = np.array(None)
    if samples.dtype.kind not in "fiu" or not samples.ndim:
        raise InputError(f"cannot transcribe this {type(audio).__name__}; {wanted}")
    if samples.ndim > 1 and sum(size != 1 for size in samples.shape) > 1:
        raise InputError(
            f"the audio has the shape {list(samples.shape)}; {wanted}, such as the channels' mean"
        )
    if samples.dtype == np.int16:
        samples = samples / np.float32(1 << 15)
    elif samples.dtype.kind != "f":
        raise InputError(f"the audio is {samples.dtype}; pass floats from -1 to 1, or int16")
    with np.errstate(over="ignore"):
        samples = samples.astype(np.float32, copy=False).reshape(-1)
    if not np.isfinite(samples).all():
        raise InputError("the audio holds NaN or infinity; pass floats from -1 to 1")
    if (peak := max(samples.max(initial=0), -samples.min(initial=0))) > _LOUDEST:
        raise InputError(
            f"the audio reaches {peak:g}; pass floats from -1 to 1, such as 16-bit values / 32768"
        )
    return samples


def _decoded(path: Path, rate: int) -> Iterator[Array]:
    """A file's first audio stream, in at least one chunk."""
    with importing():
        import av

    if path.is_dir() or not path.exists():
        problem = "it is a folder" if path.is_dir() else "there is no such file"
        raise InputError(f"cannot read {path}: {problem}")
    empty = True
    try:
        # The protocol keeps FFmpeg from taking a name for a URL, and a playlist from opening one.
        with av.open(f"file:{path}", metadata_errors="ignore") as container:
            if not container.streams.audio:
                raise InputError(f"{path} has no audio")
            # A resampler takes one kind of frame, and recordings that were joined may have several.
            for _, frames in itertools.groupby(_frames(av, container), _kind):
                resampler = av.AudioResampler("s16", "mono", rate, frame_size=rate)
                for frame in itertools.chain(frames, [None]):
                    for resampled in resampler.resample(frame):
                        empty = False
                        yield resampled.to_ndarray()[0] / np.float32(1 << 15)
    except av.FFmpegError as error:
        raise InputError(f"cannot read {path} as audio: {error.strerror}") from None
    if empty:
        raise InputError(f"{path} has no audio: its sound track is empty or damaged")


def _frames(av: Any, container: Any) -> Iterator[Any]:
    for packet in container.demux(container.streams.audio[0]):
        with suppress(av.InvalidDataError):  # Players skip a damaged packet too.
            for frame in packet.decode():
                frame.pts = None  # Samples are counted, so a jump in a file's clock is harmless.
                yield frame


def _kind(frame: Any) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate
