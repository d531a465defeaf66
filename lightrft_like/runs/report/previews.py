"""Small copies of what the model saw and heard, in formats that browsers play."""

import io
import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import numpy as np
from PIL import Image

from lightrft_like.runs.files import Attachment

# In pixels, on the longer side.
_LARGEST_PICTURE_SIDE = 1280
_SMALLEST_PICTURE_SIDE = 640
_VIDEO_SIDE = 320
_AUDIO_SAMPLE_RATE = 16_000
_AUDIO_BIT_RATE = 32_000
_VIDEO_BIT_RATE = 200_000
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
    file = io.BytesIO()
    small.save(file, "WEBP", quality=80, method=1)
    return Attachment(file.getvalue(), "webp")


def _sound(wave: np.ndarray, rate: int) -> Attachment:
    import av

    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(wave[None]), format="fltp", layout="mono")
    frame.sample_rate = rate
    return _encoded("mp3", "libmp3lame", [frame], rate=_AUDIO_SAMPLE_RATE, layout="mono", bit_rate=_AUDIO_BIT_RATE)


def _video(pixels: np.ndarray, timing: dict[str, Any]) -> Attachment:
    """Only the frames that the model was given, each at its own time. `pixels` is [frames, height, width, 3]."""
    import av

    scale = min(1, _VIDEO_SIDE / max(pixels.shape[1:3]))
    height, width = (max(2, round(side * scale / 2) * 2) for side in pixels.shape[1:3])  # the codec needs even sides
    milliseconds = [round(1000 * index / timing["fps"]) for index in timing["frames_indices"]]
    pictures = dict(zip(milliseconds, pixels, strict=True))
    pictures.setdefault(round(1000 * timing["duration"]), pixels[-1])  # so that the last frame stays until the end
    frames = []
    for time, picture in pictures.items():
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), format="rgb24")
        frame.pts = time
        frame.time_base = _MILLISECOND
        frames.append(frame)
    options = {"deadline": "realtime", "cpu-used": "8", "crf": "16", "threads": "1"}
    sizes = {"width": width, "height": height, "time_base": _MILLISECOND, "bit_rate": _VIDEO_BIT_RATE}
    return _encoded("webm", "libvpx", frames, options=options, **sizes)


def _encoded(container: str, codec: str, frames: Iterable[Any], **settings: Any) -> Attachment:
    import av

    file = io.BytesIO()
    # Without `bitexact` each file gets a random id, and equal clips would not be stored once.
    with av.open(file, "w", container, {"fflags": "+bitexact"}) as output:
        stream = output.add_stream(codec, **settings)
        for frame in [*frames, None]:  # None flushes the encoder
            output.mux(stream.encode(frame))
    return Attachment(file.getvalue(), container)
