"""Media as users have it -> the same pixels and waveforms; and what is refused."""

import base64
import http.server
import io
import json
import re
import threading
from functools import partial

import av
import datasets
import numpy as np
import pytest
import torch
from helpers import dataset_of, low_ids, settings_for, trajectories, validated
from PIL import Image
from tiny_media import make_media

import lightrft_like
from lightrft_like import UserError
from lightrft_like.config import MediaConfig
from lightrft_like.data.encoding import encoder as encoding
from lightrft_like.data.media.decoding import decode_audio, decode_image, decode_video
from lightrft_like.data.types import Media, RowError

LIMITS, PICTURE = MediaConfig(), make_media("image", 0)


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def write_tone(path, rate, channels=1, seconds=1):
    codec = {".wav": "pcm_s16le", ".flac": "flac", ".mp3": "mp3"}[path.suffix]
    wave = (np.sin(2 * np.pi * 440 * np.arange(rate * seconds) / rate) * 2e4).astype(np.int16)
    layout = "mono" if channels == 1 else "stereo"
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(wave.repeat(channels)[None], "s16", layout)
        frame.sample_rate = rate
        container.mux([*stream.encode(frame), *stream.encode()])
    return path


def write_clip(path, fps=10, frames=30):
    """Each frame's brightness tells its index."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", fps, width=64, height=48)
        for index in range(frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((48, 64, 3), 8 * index, np.uint8), "rgb24")))
        container.mux(stream.encode())
    return path


@pytest.fixture(scope="module")
def omni(media_model):
    return media_model("qwen2.5-omni")


def parts(*content):
    return [{"role": "user", "content": [*content, {"type": "text", "text": "q"}]}]


def test_every_route_gives_the_same_prompt(omni, tmp_path):
    png = encoded(PICTURE)
    uri, pixels = "data:image/png;base64," + base64.b64encode(png).decode(), np.asarray(PICTURE)
    (tmp_path / "a.png").write_bytes(png)
    (tmp_path / "a.webp").write_bytes(encoded(PICTURE, "WEBP", lossless=True))
    in_files = [
        {"prompt": "<image>q", "images": ["a.png"]},
        {"Question": "<image1>q", "Image": "a.webp"},
        {"prompt": "q", "image": uri},
        {"prompt": parts({"type": "image", "image": "a.png"})},
        {"prompt": parts({"type": "image_url", "image_url": {"url": uri}})},
        {"prompt": parts({"type": "image"}), "images": [{"path": "a.png", "bytes": None}]},
        {"conversations": [{"from": "human", "value": "<image>q"}, {"from": "gpt", "value": "a"}], "images": ["a.png"]},
    ]
    (tmp_path / "rows.json").write_text(json.dumps(in_files))
    table = datasets.Dataset.from_list([{"prompt": parts({"type": "image"}), "images": [PICTURE]}])
    table.to_parquet(tmp_path / "rows.parquet")
    arrays = [PICTURE, png, pixels, pixels / 255, torch.tensor(pixels).permute(2, 0, 1)]
    sources = [tmp_path / "rows.json", tmp_path / "rows.parquet", table, [{"prompt": "q", "image": a} for a in arrays]]
    first, *others = [
        data.group(row).prompt for data in map(partial(dataset_of, omni), sources) for row in range(len(data))
    ]
    assert len(others) == 13
    assert all(p.ids == first.ids and torch.equal(p.media["pixel_values"], first.media["pixel_values"]) for p in others)
    assert isinstance(table[0]["images"][0], Image.Image)


def test_numbered_markers_choose_their_image(omni):
    example = dataset_of(omni, [{"prompt": "<image2> or <image1>", "images": ["a.png", "b.png"]}]).example(0)
    assert [media.source.name for media in example.media] == ["b.png", "a.png"]


@pytest.mark.parametrize(
    ("row", "text", "answer"),
    [
        (
            {
                "question": "q<image1><image2>",
                "options": ["x"],
                "answer": "A",
                "level": 1,
                "subject": "s",
                "image": "a.jpg",
            },
            "q<image>\n(A) x",
            "A",
        ),
        ({"audio_id": "./a.wav", "question": "q", "choices": ["x"], "answer": "x"}, "<audio>q\n(A) x", "x"),
        (
            {"prompt": parts({"type": "audio", "audio_url": "a.wav"}), "audio_path": "a.wav", "reference": "x"},
            "<audio>q",
            "x",
        ),
        (
            {
                "prompt": [{"role": "user", "content": "<image>q"}],
                "images": [{"bytes": b"x"}],
                "reward_model": {"ground_truth": "3"},
            },
            "<image>q",
            "3",
        ),
    ],
    ids=["math-vision", "mmau", "avqa", "geo3k"],
)
def test_layouts(omni, row, text, answer):
    example = dataset_of(omni, [row]).example(0)
    assert "".join(part.get("text", f"<{part['type']}>") for part in example.messages[0]["content"]) == text
    assert (len(example.media), example.columns["answer"]) == (1, answer)


def test_images_come_upright_and_legible():
    def decoded(*arguments, **options):
        return decode_image(Media("image", encoded(*arguments, **options)), LIMITS)

    exif = Image.Exif()
    exif[0x0112] = 6
    assert decoded(Image.new("RGB", (24, 16)), "JPEG", exif=exif).size == (16, 24)
    ink = Image.new("RGBA", (2, 1))
    ink.putpixel((0, 0), (0, 0, 0, 255))
    for image in (ink, ink.convert("LA"), ink.convert("P")):
        assert np.asarray(decoded(image))[0].tolist() == [[0] * 3, [255] * 3]
    assert decoded(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG").getpixel((0, 0)) == (255, 0, 0)
    assert decoded(Image.new("I;16", (1, 1), 2**15)).getpixel((0, 0)) == (128,) * 3


@pytest.mark.parametrize("suffix", [".wav", ".flac", ".mp3"])
@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (16000, 2), (44100, 2), (48000, 1)])
def test_a_second_of_440_hz_stays_that(tmp_path, suffix, rate, channels):
    wave = decode_audio(Media("audio", write_tone(tmp_path / f"a{suffix}", rate, channels)), LIMITS, 16000)
    assert 16000 <= len(wave) <= (17200 if suffix == ".mp3" else 16000)  # some FFmpegs leave an MP3's padding in
    assert np.abs(np.fft.rfft(wave[:16000])).argmax() == 440
    assert np.abs(wave[1000:-1000]).max() == pytest.approx(2e4 / 2**15, rel=0.1)


def test_audio_arrays_and_features_keep_their_rate(omni, tmp_path):
    path, stereo = write_tone(tmp_path / "a.wav", 8000), np.zeros((8000, 2))
    table = datasets.Dataset.from_list([{"prompt": "q", "audio": str(path)}]).cast_column("audio", datasets.Audio())
    rows = [
        {"prompt": "q", "audio": a} for a in (path, {"array": [0.0] * 44100, "sampling_rate": 44100}, (stereo, 8000))
    ]
    prompts = [
        data.group(row).prompt for data in (dataset_of(omni, table), dataset_of(omni, rows)) for row in range(len(data))
    ]
    assert len({len(prompt.ids) for prompt in prompts}) == 1


@pytest.mark.parametrize("suffix", [".mp4", ".avi"])
def test_video_frames_follow_the_rate_and_the_limits(tmp_path, suffix):
    media = Media("video", write_clip(tmp_path / f"a{suffix}"))
    frames, timing = decode_video(media, LIMITS)
    assert timing == {"total_num_frames": 30, "fps": 10, "duration": 3, "frames_indices": [0, 5, 10, 15, 20, 25]}
    assert frames.mean((1, 2, 3)) / 8 == pytest.approx(timing["frames_indices"], abs=0.45)
    assert decode_video(media, MediaConfig(video_max_frames=4, video_max_pixels=768))[0].shape == (4, 24, 32, 3)
    with pytest.raises(RowError, match="max_video_seconds"):
        decode_video(media, MediaConfig(max_video_seconds=2))


@pytest.mark.parametrize(
    ("row", "limits", "message"),
    [
        ({"image": "gone.png"}, {}, "gone.png' does not exist"),
        ({"image": "cut.png"}, {}, "cut.png' cannot be read"),
        ({"audio": "cut.png"}, {}, "cut.png' cannot be read"),
        ({"video": "long.wav"}, {}, "long.wav' cannot be read"),
        ({"prompt": "<image><image>", "image": "a.png"}, {}, "2 <image> marker(s) do not match the row's 1"),
        ({"prompt": "<image>", "images": ["a.png"] * 2}, {}, "1 <image> marker(s)"),
        ({"prompt": "<audio>"}, {}, "the row's 0 audio"),
        ({"prompt": "<|image_pad|>"}, {}, "1 of '<|image_pad|>' for 0"),
        ({"prompt": "q" * 75, "image": "a.png"}, {}, "tokens with its media, and the limit is 100"),
        ({"prompt": "q" * 75, "audio": "short.wav"}, {}, "tokens with its media, and the limit is 100"),
        ({"image": "thin.png"}, {}, "processor refuses it"),
        ({"image": "a.png"}, {"max_pixels": 100}, "512 pixels; data.media.max_pixels is 100"),
        ({"image": "a.png"}, {"max_megabytes": 1e-4}, "data.media.max_megabytes"),
        ({"audio": "long.wav"}, {}, "the model hears at most 2"),
        ({"audio": "long.wav"}, {"max_audio_seconds": 1}, "data.media.max_audio_seconds"),
        ({"audio": [0.0, 0.1]}, {}, "needs its rate"),
        ({"image": "http://127.0.0.1/a.png"}, {}, "data.media.allow_urls"),
    ],
)
def test_bad_media_is_named_before_training(omni, tmp_path, row, limits, message):
    PICTURE.save(tmp_path / "a.png")
    Image.new("RGB", (1, 300)).save(tmp_path / "thin.png")
    (tmp_path / "cut.png").write_bytes(encoded(PICTURE)[:99])
    write_tone(tmp_path / "long.wav", 8000, seconds=3), write_tone(tmp_path / "short.wav", 8000)
    (tmp_path / "rows.json").write_text(json.dumps([{"prompt": "q"}, {"prompt": "q", **row}]))
    with pytest.raises(UserError, match=f"rows.json, row 2: .*{re.escape(message)}"):
        validated(dataset_of(omni, tmp_path / "rows.json", limit=100, media=limits))


def test_urls_are_fetched_only_when_allowed(tmp_path):
    PICTURE.save(tmp_path / "a.png")
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.png"
        (tmp_path / "list.m3u8").write_text(f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}.ts\n#EXT-X-ENDLIST\n")
        for decode, media in (
            (decode_image, Media("image", url)),
            (decode_video, Media("video", tmp_path / "list.m3u8")),
        ):
            with pytest.raises(RowError):
                decode(media, LIMITS)
        assert not asked
        assert decode_image(Media("image", url), MediaConfig(allow_urls=True)).tobytes() == PICTURE.tobytes()
        server.shutdown()


@pytest.mark.parametrize("url", ["https://a.example/b@c.png?signature=d@e/f", "https://me:p@ss@a.example/b@c.png#key"])
def test_a_urls_secrets_stay_out_of_outputs_and_errors(url):
    assert Media("image", url).absolute == "https://a.example/b@c.png"
    with pytest.raises(RowError, match=r"'https://a\.example/b@c\.png'.*allow_urls"):
        decode_image(Media("image", url), LIMITS)


def test_start_up_decodes_only_a_few_rows(omni, monkeypatch):
    decoded = []
    monkeypatch.setattr(encoding, "decode_image", lambda *arguments: decoded.append(1) or decode_image(*arguments))
    validated(dataset_of(omni, [{"prompt": "q", "image": PICTURE}] * 500, limit=2000))
    assert len(decoded) < 10


@pytest.mark.parametrize("size", [2, 1], ids=["some rows left", "no rows left"])
def test_a_file_found_corrupt_in_a_step_is_named_and_can_then_be_dropped(omni, tmp_path, size):
    png = encoded(PICTURE)
    rows = [{"prompt": "q", "image": bytes(len(png)) if row == 7 else png} for row in range(8)]
    options = {
        "data__shuffle": False,
        "run__max_steps": 8 // size,
        "run__save_every": 0,
        "rollout__prompts_per_step": size,
    }
    with pytest.raises(UserError, match="data, row 8: the image"):
        lightrft_like.train(settings_for(omni, tmp_path, **options), [low_ids], rows)
    assert (tmp_path / f"checkpoints/step-{8 // size - 1:06d}").exists()
    result = lightrft_like.train(settings_for(omni, tmp_path, data__drop_invalid=True, **options), [low_ids], rows)
    assert [line["dropped_rows"] for line in result.metrics] == [0] * (8 // size - 1) + [1]
    assert {sample["row"] for sample in trajectories(tmp_path)} == set(range(7))
