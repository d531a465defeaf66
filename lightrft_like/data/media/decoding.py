"""Media -> pixels and waveforms. Every limit is checked on headers, before the bulk is decoded."""

import base64
import io
import math
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import SAMPLEFORMAT, TiffImageFile

from lightrft_like.config import MediaConfig
from lightrft_like.data.types import Media, RowError
from lightrft_like.errors import first_line

_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_DARK = 32  # of 255: a picture whose brightest pixel is below this looks black


def stored_size(media: Media, limits: MediaConfig) -> int:
    """Bytes, as a hint of how many tokens it will be. This is also the check that it exists and may be read."""
    source = media.source
    if isinstance(source, Path):
        if not source.is_file():
            raise RowError(f"the {media.kind} '{source}' does not exist")
        size = source.stat().st_size
    elif isinstance(source, str) and not source.startswith("data:"):
        if not limits.allow_urls:
            raise RowError(f"the {media.kind} '{media.reference}' is remote; set data.media.allow_urls to fetch it")
        return 0
    elif isinstance(source, Image.Image):
        return source.width * source.height
    elif media.kind == "video" and isinstance(source, list):
        return sum(stored_size(frame, limits) for frame in source)
    elif isinstance(source, str | bytes | list):
        size = len(source)
    elif hasattr(source, "shape"):
        return math.prod(source.shape)
    else:
        raise RowError(f"a {type(source).__name__} cannot be read as {media.kind}")
    _check_limit(media, size / 2**20, limits.max_megabytes, "MB", "max_megabytes")
    return size


def decode_image(media: Media, limits: MediaConfig) -> Image.Image:
    """Upright RGB, with transparency shown on white."""
    with reading(media, limits) as source:
        if hasattr(source, "read"):
            source = Image.open(source, formats=_IMAGE_FORMATS)
        image = source if isinstance(source, Image.Image) else Image.fromarray(_pixels(source))
        _check_limit(media, image.width * image.height, limits.max_pixels, "pixels", "max_pixels")
        image = _eight_bit(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def _eight_bit(image: Image.Image) -> Image.Image:
    """Upright, and with deeper samples scaled to 0..255, which `convert` would only clip."""
    # Both facts are gone once the pixels are loaded.
    deep_colour = any(";16" in str(tile[3]) for tile in getattr(image, "tile", ())) and image.format in ("PNG", "TIFF")
    unsigned = isinstance(image, TiffImageFile) and image.tag_v2.get(SAMPLEFORMAT, (1,))[0] == 1
    upright = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        values = np.asarray(upright)
        if unsigned and values.dtype == np.int32:  # Pillow has no mode for them, and reads the upper half as negative
            values = values.view(np.uint32)
        return Image.fromarray(_grey_levels(values))
    if deep_colour and np.asarray(upright.convert("RGB")).max() < _DARK and not upright.has_transparency_data:
        raise ValueError("it has 16-bit colour and is nearly black in the upper 8 bits; save it with 8 bits")
    return upright


def _grey_levels(values: np.ndarray) -> np.ndarray:
    """On the usual scale for its type. If it has none, or that would leave it nearly black, its range is stretched."""
    low, high = float(values.min()), float(values.max())
    if not math.isfinite(high - low):
        raise ValueError("it has pixels that are not finite")
    if values.dtype.kind == "f" and high <= 1:
        levels = np.rint(values * 255)
    elif high <= 255:
        levels = np.rint(values)
    else:
        levels = values // 256
    if low >= 0 and high < 2**16 and (levels.max() >= _DARK or high == 0):
        return levels.astype(np.uint8)
    if low == high:
        raise ValueError(f"every pixel is {high:g}, on a scale that it does not state; save it with 8 bits")
    return np.rint((values.astype(np.float64) - low) * (255 / (high - low))).astype(np.uint8)


def decode_audio(media: Media, limits: MediaConfig, rate: int) -> np.ndarray:
    """Mono fp32 at `rate`."""
    import torchaudio.functional

    with reading(media, limits) as source:
        wave, source_rate = _read_audio(media, source, limits) if hasattr(source, "read") else (source, media.rate)
        if not source_rate:
            raise RowError("an audio array needs its rate: give {array: ..., sampling_rate: ...}")
        wave = np.asarray(wave)
        if wave.dtype.kind == "i":
            wave = wave / (2**31 if wave.dtype == np.int32 else 2**15)
        mono = wave.mean(int(np.argmin(wave.shape))) if wave.ndim == 2 else wave
        if not len(mono) or not np.isfinite(mono).all():
            raise RowError(f"the audio '{media.reference}' is empty or not finite")
        _check_limit(media, len(mono) / source_rate, limits.max_audio_seconds, "seconds", "max_audio_seconds")
        return torchaudio.functional.resample(torch.tensor(mono, dtype=torch.float32), int(source_rate), rate).numpy()


def decode_video(media: Media, limits: MediaConfig) -> tuple[np.ndarray, dict[str, Any]]:
    """[frames, height, width, 3], and the metadata from which the processor derives each frame's time."""
    with reading(media, limits) as source:
        if hasattr(source, "read"):
            frames, indices, total, fps = _read_video(media, source, limits)
        else:
            total, fps = len(source), media.rate or limits.video_fps
            indices = _frame_indices(media, total, fps, limits)
            stills = [source[i] if isinstance(source[i], Media) else Media("image", source[i]) for i in indices]
            frames = [_shrunk(decode_image(still, limits), limits) for still in stills]
        video = np.stack([np.asarray(frame.resize(frames[0].size)) for frame in frames])
    return video, {"total_num_frames": total, "fps": fps, "duration": total / fps, "frames_indices": indices}


def _check_limit(media: Media, value: float, limit: float, unit: str, key: str) -> None:
    if value > limit:
        raise RowError(f"the {media.kind} '{media.reference}' has {value:g} {unit}; data.media.{key} is {limit:g}")


@contextmanager
def reading(media: Media, limits: MediaConfig) -> Iterator[Any]:
    """An open binary file, or the source itself if it is already decoded."""
    stored_size(media, limits)
    source = media.source
    try:
        if isinstance(source, str) and source.startswith("data:"):
            source = base64.b64decode(source.partition(",")[2])
        elif isinstance(source, str):
            with urllib.request.urlopen(source, timeout=60) as response:
                source = response.read(int(limits.max_megabytes * 2**20) + 1)
            _check_limit(media, len(source) / 2**20, limits.max_megabytes, "MB or more", "max_megabytes")
        if isinstance(source, Path):
            with source.open("rb") as file:
                yield file
        else:
            yield io.BytesIO(source) if isinstance(source, bytes) else source
    except (RowError, MemoryError):
        raise
    except Exception as error:  # on a damaged file, Pillow and FFmpeg raise nearly any class
        raise RowError(f"the {media.kind} '{media.reference}' cannot be read: {first_line(error)}") from error


def _pixels(source: Any) -> np.ndarray:
    pixels = np.asarray(source)
    if pixels.ndim == 3 and pixels.shape[-1] > 4:
        pixels = pixels.transpose(1, 2, 0)  # channels first
    if pixels.dtype.kind in "fb" and pixels.max() <= 1:
        pixels = pixels * 255
    if not (pixels.min() >= 0 and pixels.max() <= 255):  # NaN fails both
        raise ValueError("its values are outside 0..1 and 0..255")
    return (pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).round().astype(np.uint8)


def _container(file: IO[bytes]) -> Any:
    import av

    # A playlist posing as a clip could otherwise make FFmpeg open other files and URLs.
    return av.open(file, "r", options={"protocol_whitelist": "none"})


def _read_audio(media: Media, file: IO[bytes], limits: MediaConfig) -> tuple[np.ndarray, int]:
    import av

    with _container(file) as container:
        _check_limit(media, (container.duration or 0) / 1e6, limits.max_audio_seconds, "seconds", "max_audio_seconds")
        rate = container.streams.audio[0].rate
        planar = av.AudioResampler(format="fltp", rate=rate)
        chunks, samples = [], 0
        for frame in container.decode(audio=0):
            chunks += [piece.to_ndarray().mean(0) for piece in planar.resample(frame)]
            samples += frame.samples  # the header may lack a duration
            _check_limit(media, samples / rate, limits.max_audio_seconds, "seconds or more", "max_audio_seconds")
    return np.concatenate(chunks or [np.zeros(0)]), rate


def _read_video(media: Media, file: IO[bytes], limits: MediaConfig) -> tuple[list[Image.Image], list[int], int, float]:
    with _container(file) as container:
        stream = container.streams.video[0]
        fps = float(stream.average_rate or stream.guessed_rate)
        _check_limit(media, stream.width * stream.height, limits.max_pixels, "pixels", "max_pixels")
        _check_limit(media, (container.duration or 0) / 1e6, limits.max_video_seconds, "seconds", "max_video_seconds")
        # Headers miscount frames (AVI counts dropped ones, WebM none); counting packets decodes nothing.
        total = sum(1 for packet in container.demux(stream) if packet.size and not packet.is_discard)
        if container.duration and stream.duration:
            fps = total / float(stream.duration * stream.time_base)
    indices = _frame_indices(media, total, fps, limits)
    file.seek(0)
    with _container(file) as container:
        frames = {
            index: _shrunk(frame.to_image(), limits).rotate(frame.rotation, expand=True)  # phones store it sideways
            for index, frame in zip(range(indices[-1] + 1), container.decode(video=0), strict=False)
            if index in indices
        }
    if len(frames) < len(set(indices)):
        raise ValueError("it ends before its last frame")
    return [frames[index] for index in indices], indices, total, fps


def _frame_indices(media: Media, total: int, fps: float, limits: MediaConfig) -> list[int]:
    if total == 0:
        raise ValueError("it has no frames")
    _check_limit(media, total / fps, limits.max_video_seconds, "seconds", "max_video_seconds")
    # An even count, because several encoders take frames in pairs.
    count = max(2, min(round(total / fps * limits.video_fps), total, limits.video_max_frames) // 2 * 2)
    return [index * total // count for index in range(count)]


def _shrunk(frame: Image.Image, limits: MediaConfig) -> Image.Image:
    scale = math.sqrt(limits.video_max_pixels / (frame.width * frame.height))
    return frame if scale >= 1 else frame.resize((max(1, int(frame.width * scale)), max(1, int(frame.height * scale))))
