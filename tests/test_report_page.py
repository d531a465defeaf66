"""The reports of real runs, in a browser."""

import io
import json
import shutil
import wave

import chromium
import datasets
import launch
import numpy as np
import pytest
from helpers import ROWS, low_ids, settings_for, trajectories
from PIL import Image
from playwright.sync_api import expect

import lightrft_like
from lightrft_like.tools.report import report

pytestmark = pytest.mark.skipif(not chromium.PATH, reason="there is no `chromium` on PATH")
expect.set_options(timeout=60_000)
MARKUP = '</script><!--<script>document.title="run"</script><img src="x.png" onerror="document.title=\'run\'"><b>b</b>'
COLOUR_OF = """medium => {
    const pen = new OffscreenCanvas(1, 1).getContext("2d");
    pen.drawImage(medium, 0, 0, 1, 1);
    return [...pen.getImageData(0, 0, 1, 1).data.slice(0, 3)];
}"""
PLAYED = """async medium => {
    medium.playbackRate = 8;
    await medium.play();
    await new Promise(done => medium.onended = done);
    return medium.duration;
}"""


@pytest.fixture(scope="module")
def tab():
    with chromium.launched() as browser:
        yield browser.new_page()


@pytest.fixture
def visit(tab):
    """Opens a report. Afterwards, it must have asked for nothing else and raised no error."""
    paths, requests, errors = [], [], []
    listeners = {
        "request": lambda request: requests.append(request.url),
        "pageerror": lambda error: errors.append(error),
        "console": lambda message: errors.append(message.text),  # such as a request that the page's policy blocked
    }
    for event, listener in listeners.items():
        tab.on(event, listener)

    def go(path):
        paths.append(path.as_uri())
        tab.goto(paths[-1])
        return tab

    yield go
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert ([url for url in requests if not url.startswith("data:")], errors) == (paths, [])


@pytest.fixture(scope="module")
def run(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "first"
    settings = settings_for(llama, folder, run__max_steps=3, algorithm__kl_coef=0.01)
    lightrft_like.train(settings, [low_ids, lambda completions, **_: [0.25] * len(completions)], ROWS, ROWS[:2])
    return folder


def opened(page, row):
    group = page.locator(".group", has=page.locator("summary", has_text=f"row {row} ")).first
    if group.get_attribute("open") is None:
        group.locator("summary").click()
    expect(group.locator(".sample")).to_have_count(4)
    return group


def test_curves_filters_and_shading(visit, run):
    page, lines = visit(run / "report.html"), trajectories(run)
    titles = " ".join(page.locator("#curves figcaption").all_inner_texts())
    assert all(name in titles for name in ("by part", "KL", "Entropy", "length", "gap", "phase", "Repetition"))
    expect(page.locator(".verdict")).to_contain_text("too early to tell")
    expect(page.locator(".flag")).to_contain_text("Most answers are truncated")
    page.get_by_text("Other metrics").click()
    expect(page.locator("#others")).to_contain_text("learning_rate")

    def assert_found(keep):
        kept = [line for line in lines if keep(line)]
        expect(page.locator(".group")).to_have_count(len({(line["step"], line["group"]) for line in kept}))
        expect(page.locator("#count")).to_contain_text(f"Found {len(kept)} sample")

    assert_found(lambda line: True)
    page.select_option("[name=step]", "2")
    assert_found(lambda line: line["step"] == 2)
    page.select_option("[name=step]", "")
    low, high = (sorted(line["reward"] for line in lines)[place] for place in (5, 15))
    page.fill("[name=least]", str(low))
    page.fill("[name=most]", str(high))
    assert_found(lambda line: low <= line["reward"] <= high)
    for name, text in (("least", ""), ("most", ""), ("text", "1 AND")):
        page.fill(f"[name={name}]", text)
    assert_found(lambda line: "1 and" in line["prompt"])

    best, *_, worst = sorted((line for line in lines if line["row"] == 2), key=lambda line: -line["reward"])
    cards = opened(page, 2).locator(".sample")
    assert cards.first.locator(".answer span").all_text_contents() == best["tokens"]
    assert cards.first.bounding_box()["y"] == cards.last.bounding_box()["y"]
    hint = f"entropy {worst['entropy'][1]:.3g}, advantage {worst['advantages'][1]:.3g}"
    expect(cards.last.locator(".answer span").nth(1)).to_have_attribute("title", hint)
    page.select_option("[name=shade]", "advantages")
    assert "31 160 84" in cards.first.locator(".answer span").first.get_attribute("style")
    assert "220 52 44" in cards.last.locator(".answer span").first.get_attribute("style")


def test_markup_stays_text(visit, run, tmp_path):
    folder = shutil.copytree(run, tmp_path / "<b>name")
    first, second, *_ = (line | {"prompt": MARKUP, "reference": MARKUP} for line in trajectories(run)[-8:])
    count = len(first["tokens"])
    first |= {
        "tokens": [MARKUP] * count,
        "rewards": {MARKUP: 1, "b": None},
        "extras": {MARKUP: MARKUP},
        "entropy": None,
    }
    second |= {"tokens": None, "completion": f"{MARKUP}\ud800", "reward": None, "media": [MARKUP]}
    (folder / "trajectories/step-000003.jsonl").write_text(f"{json.dumps(first)}\n{json.dumps(second)}\n")
    with (folder / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": 3, f"reward/{MARKUP}": 1}) + "\n")
    page = visit(report([folder], None))
    page.select_option("[name=step]", "3")
    page.locator(".group summary").click()
    expect(page.locator(".answer").first).to_have_text(MARKUP * count)
    expect(page.locator(".answer").last).to_contain_text(MARKUP)
    expect(page.locator(".sample").first).to_contain_text("No entropy")
    assert (page.title(), page.locator("img").count(), page.locator("script").count()) == ("<b>name", 0, 2)
    page.fill("[name=text]", "<B>B</B>")
    expect(page.locator(".group")).to_have_count(1)


def test_runs_compare_on_one_page_with_an_offline_one(visit, run, llama, tmp_path):
    launch.train_case(llama, run.with_name("second"), optim__learning_rate=0.002)
    launch.train_case(llama, run.with_name("pairs"), command="dpo", data="pairs", evaluate=True)
    page = visit(run.with_name("pairs") / "report.html")
    assert page.locator("#curves figcaption").all_inner_texts()[:2] == ["Loss", "Accuracy"]
    expect(page.locator("body")).to_contain_text("There are no samples")
    page = visit(report([run, run.with_name("second"), run.with_name("pairs")], tmp_path / "all.html"))
    expect(page.locator(".verdict .run")).to_have_text(["first", "second", "pairs"])
    expect(page.locator("tr", has_text="optim.learning_rate").locator("td")).to_have_text(["0.001", "0.002", "0.001"])
    expect(page.locator("figure").first.locator("polyline")).to_have_count(3)  # the first run has a held-out curve too
    page.select_option("[name=run]", label="second")
    expect(page.locator(".group .run")).to_have_text(["second"] * 4)


class Hallway(launch.Hallway):
    def reset(self, seed):
        return super().reset(seed, Image.new("RGB", (16, 16), "lime"))


def test_pictures_and_video_of_episodes_show_after_a_move(visit, media_model, tmp_path):
    video = np.zeros((4, 16, 24, 3), np.uint8) + np.uint8([0, 0, 255])
    rows = [{"prompt": "<image>a<video>?", "image": Image.new("RGB", (32, 16), "red"), "video": video}]
    options = {"rollout__max_turns": 3, "rollout__max_new_tokens": 200, "rollout__max_turn_tokens": 3}
    options["rollout__environment"] = "test_report_page:Hallway"
    settings = settings_for(media_model("qwen2.5-vl"), tmp_path / "run", rollout__prompts_per_step=1, **options)
    lightrft_like.train(settings, [low_ids], rows)
    folder = (tmp_path / "run").rename(tmp_path / "moved")
    assert len(list(folder.glob("trajectories/previews/*"))) == 3
    group = opened(visit(report([folder], None)), 0)
    best = max(trajectories(folder)[-4:], key=lambda line: line["reward"])
    card = group.locator(".sample").first
    assert len(answers := card.locator(".answer").all_text_contents()) == 3
    assert "".join(answers) == "".join(best["tokens"])
    assert group.locator("video").evaluate(PLAYED) == pytest.approx(2, abs=0.1)
    media = group.locator(".question img"), card.locator(".observation").last.locator("img"), group.locator("video")
    for medium, colour in zip(media, 255 * np.eye(3), strict=True):
        assert medium.evaluate(COLOUR_OF) == pytest.approx(colour, abs=10)


def test_audio_that_came_as_bytes_in_parquet_plays(visit, media_model, tmp_path):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes((20000 * np.sin(2 * np.pi * 440 * np.arange(8000) / 8000)).astype("<i2").tobytes())
    datasets.Dataset.from_list([{"prompt": "?", "audio": {"bytes": file.getvalue()}}]).to_parquet(
        tmp_path / "a.parquet"
    )
    settings = settings_for(media_model("qwen2-audio"), tmp_path / "run", run__max_steps=1)
    lightrft_like.train(settings, [low_ids], tmp_path / "a.parquet")
    audio = opened(visit(tmp_path / "run" / "report.html"), 0).locator("audio")
    assert audio.evaluate(PLAYED) == pytest.approx(1, abs=0.15)
    heard = audio.evaluate("""async audio => {
        const bytes = Uint8Array.from(atob(audio.src.split(",")[1]), character => character.charCodeAt(0));
        return [...(await new OfflineAudioContext(1, 1, 8000).decodeAudioData(bytes.buffer)).getChannelData(0)];
    }""")
    assert np.abs(np.fft.rfft(heard, 8000)).argmax() == 440
