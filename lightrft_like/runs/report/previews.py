"""Small copies of what the model saw and heard, in formats that browsers play."""

import io
import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import numpy as np
from PIL import Image

from lightrft_like.runs.files import Attachment

_LARGEST_PICTURE_SIDE, _SMALLEST_PICTURE_SIDE, _VIDEO_SIDE = 1280, 640, 320
_AUDIO_RATE, _AUDIO_BITS, _VIDEO_BITS = 16_000, 32_000, 200_000
_MILLISECOND = Fraction(1, 1000)


def preview(kind: str, decoded: Any, count: int = 1) -> Attachment:
    """`decoded` is an item of `Prompt.decoded`. `count` items, with this one, share a group's room on the page."""
    if kind == "image":
        return _picture(decoded, count)
    return _sound(*decoded) if kind == "audio" else _video(*decoded)


def _picture(image: Image.Image, count: int) -> Attachment:
    side = max(_SMALLEST_PICTURE_SIDE, round(_LARGEST_PICTURE_SIDE / math.sqrt(count)))
    small = image.copy()
    small.thumbnail((side, side))
    small.save(file := io.BytesIO(), "WEBP", quality=80, method=1)
    return Attachment(file.getvalue(), "webp")


def _sound(wave: np.ndarray, rate: int) -> Attachment:
    import av

    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(wave[None]), format="fltp", layout="mono")
    frame.sample_rate = rate
    return _encoded("mp3", "libmp3lame", [frame], rate=_AUDIO_RATE, layout="mono", bit_rate=_AUDIO_BITS)


def _video(pixels: np.ndarray, timing: dict[str, Any]) -> Attachment:
    """Only the frames that the model was given, each at its own time."""
    import av

    scale = min(1, _VIDEO_SIDE / max(pixels.shape[1:3]))
    height, width = (max(2, round(side * scale / 2) * 2) for side in pixels.shape[1:3])
    times = {
        round(1000 * index / timing["fps"]): own for index, own in zip(timing["frames_indices"], pixels, strict=True)
    }
    times.setdefault(round(1000 * timing["duration"]), pixels[-1])  # or the last frame would not stay on
    frames = [av.VideoFrame.from_ndarray(np.ascontiguousarray(own), format="rgb24") for own in times.values()]
    for frame, time in zip(frames, times, strict=True):
        frame.pts, frame.time_base = time, _MILLISECOND
    options = {"deadline": "realtime", "cpu-used": "8", "crf": "16", "threads": "1"}
    sizes = {"width": width, "height": height, "time_base": _MILLISECOND, "bit_rate": _VIDEO_BITS}
    return _encoded("webm", "libvpx", frames, options=options, **sizes)


def _encoded(container: str, codec: str, frames: Iterable[Any], **settings: Any) -> Attachment:
    import av

    # Without `bitexact` each file gets a random id, and equal clips would not be stored once.
    with av.open(file := io.BytesIO(), "w", container, {"fflags": "+bitexact"}) as output:
        stream = output.add_stream(codec, **settings)
        for frame in [*frames, None]:
            output.mux(stream.encode(frame))
    return Attachment(file.getvalue(), container)
