"""Reading, searching and comparing on the report page, in a browser. The runs are made up, so no model is needed."""

import io
import json
import random

import chromium
import pytest
import yaml
from PIL import Image
from playwright.sync_api import expect

from lightrft_like.runs.report.page import _shortened
from lightrft_like.runs.report.previews import preview
from lightrft_like.tools.report import report

pytestmark = pytest.mark.skipif(not chromium.PATH, reason="there is no `chromium` on PATH")
expect.set_options(timeout=30_000)
SYSTEM = "You are a careful assistant. Think first, and check your work before you reply. " * 3
SUFFIX = " Explain each step that you take, and then put the final answer, and nothing else, in a box on its own line."
CITIES = ["Oslo", "Lima", "Rome", "Pune"]


def sample(step, group, member):
    question = f"Consider the following question about the geography of the world: where is {CITIES[group]}?{SUFFIX}"
    tokens = ["<think>", "It", " is", " nor", "th" if (group, member) == (1, 1) else "mal", "</think>", f"{member}"]
    return {
        "step": step,
        "row": group,
        "group": group,
        "prompt": f"<|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>user\n{question}<|im_end|>\n",
        "media": [],
        "completion": "".join(tokens),
        "completion_ids": list(range(len(tokens))),
        "tokens": tokens,
        "entropy": [place / 10 for place in range(len(tokens))],
        "advantages": [member - 0.5] * len(tokens),
        "reward": member * group / 4,
        "rewards": {},
        "finish_reason": "stop",
    }


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def write_run(folder, steps=10, data=None, rewards=(), extra=(), edit=lambda line: line):
    """The reward of step s is s / 100. Evaluation ran at the start and the end."""
    (folder / "trajectories" / "previews").mkdir(parents=True)
    settings = {"model": {"path": "made-up"}, "data": {"train": data or ["a.jsonl"]}, "rewards": list(rewards)}
    (folder / "config.yaml").write_text(yaml.safe_dump(settings | {"algorithm": {"name": "grpo"}}))
    records = [{"step": 0, "eval/reward": 0.25}]
    records += [{"step": step, "reward": step / 100, "kl": 0.1} for step in range(1, steps + 1)]
    records[-1]["eval/reward"] = 0.75
    write_lines(folder / "metrics.jsonl", [record | dict(extra).get(record["step"], {}) for record in records])
    for step in (1, 2):
        lines = [edit(sample(step, group, member)) for group in range(4) for member in range(2)]
        write_lines(folder / "trajectories" / f"step-{step:06d}.jsonl", lines)
    return folder


@pytest.fixture(scope="module")
def browser():
    with chromium.launched() as own:
        yield own


@pytest.fixture
def visit(browser, tmp_path):
    """Opens the report of some runs. Afterwards, the page must have raised no error."""
    errors, pages = [], []

    def go(*folders, **options):
        pages.append(page := browser.new_page(**options))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(report(folders, tmp_path / "page.html").as_uri())
        return page

    yield go
    for page in pages:
        page.close()
    assert not errors


PHONE = {"viewport": {"width": 380, "height": 740}, "has_touch": True}


def position_of(chart, step, last):
    """Within the chart's svg, from where its first line of the grid begins and ends."""
    svg, grid = chart.locator("svg").bounding_box(), chart.locator("line").first.bounding_box()
    return {"x": grid["x"] - svg["x"] + grid["width"] * step / last, "y": svg["height"] / 2}


def legend_at(chart, step, last):
    chart.locator("svg").hover(position=position_of(chart, step, last))
    return chart.locator(".legend span").all_inner_texts()


def test_long_settings_show_where_they_differ_and_no_secret(visit, tmp_path):
    shards = [f"/data/a/rather/long/path/to/the/shard-{number:05d}.jsonl" for number in range(40)]
    variants = [shards, [*shards[:5], "early.jsonl", *shards[6:]], [*shards[:-1], "late.jsonl"]]
    folders = [
        write_run(tmp_path / str(n), data=data, rewards=[{"name": "remote", "url": f"http://me:HUSH{n}@a/?key=HUSH"}])
        for n, data in enumerate(variants)
    ]
    cells = visit(*folders).locator("tr", has_text="data.train").locator("td").all_inner_texts()
    assert "shard-00005" in cells[0] and "shard-00039" in cells[0]
    assert "early.jsonl" in cells[1] and "late.jsonl" in cells[2]
    assert max(map(len, cells)) < 400
    assert "HUSH" not in (tmp_path / "page.html").read_text()


def test_values_that_differ_anywhere_never_look_equal():
    generator = random.Random(0)
    for _ in range(300):
        base = "".join(generator.choices("abcdefgh", k=generator.randint(150, 900)))
        places = [generator.randint(0, len(base)) for _ in range(4)]
        values = [base, *(base[:place] + generator.choice(["", "X", "Y" + base[place:]]) for place in places)]
        assert len({_shortened(value, values) for value in values}) == len(set(values))


def test_a_curve_gives_no_value_for_a_step_that_has_none(visit, tmp_path):
    long, short = write_run(tmp_path / "long"), write_run(tmp_path / "short", steps=4)
    chart = visit(long).locator("figure").first
    assert legend_at(chart, 5, 10) == ["reward 0.05", "eval/reward no value"]
    assert legend_at(chart, 0, 10) == ["reward no value", "eval/reward 0.25"]
    chart = visit(long, short).locator("figure").first
    assert chart.locator(".legend span").all_inner_texts()[2] == "short 0.04 (step 4)"
    assert legend_at(chart, 8, 10) == [
        "long 0.08",
        *(f"{n} no value" for n in ("long held-out", "short", "short held-out")),
    ]


def test_a_mean_of_several_steps_names_them(visit, tmp_path):
    chart = visit(write_run(tmp_path / "run", steps=1200)).locator("figure").first
    chart.locator("svg").press("Home")
    chart.locator("svg").press("ArrowRight")
    expect(chart.locator(".legend span").first).to_have_text("reward 0.02 (steps 1 to 3)")


def test_filters_hold_after_a_reload_and_after_going_back(visit, tmp_path):
    folders = write_run(tmp_path / "a"), write_run(tmp_path / "b & c")
    page = visit(*folders)
    chosen = {"run": "b & c", "step": "2", "shade": "advantages"}
    typed = {"least": "0.1", "most": "0.3", "text": "is L"}
    for name, value in chosen.items():
        page.select_option(f"[name={name}]", value)
    for name, value in typed.items():
        page.fill(f"[name={name}]", value)

    def assert_held():
        expect(page.locator("#count")).to_have_text("Found 1 sample in 1 group.")
        assert {name: page.input_value(f"[name={name}]") for name in chosen | typed} == chosen | typed

    page.reload()
    assert_held()
    page.goto(report(folders[:1], None).as_uri())
    page.go_back()
    assert_held()
    (folders[1] / "trajectories" / "step-000002.jsonl").unlink()
    (folders[0] / "trajectories" / "step-000002.jsonl").unlink()
    report(folders, tmp_path / "page.html")
    page.reload()
    expect(page.locator("#count")).to_contain_text("Found 0 samples")
    assert page.input_value("[name=step]") == "2"


def tab_to(page, locator):
    for _ in range(40):
        page.keyboard.press("Tab")
        if locator.evaluate("node => node === document.activeElement"):
            return
    pytest.fail("Tab does not reach it")


def test_the_keyboard_reads_curves_and_tokens(visit, tmp_path):
    page = visit(write_run(tmp_path / "run"))
    chart, card = page.locator("figure").first, page.locator(".sample").first
    tab_to(page, chart.locator("svg"))
    for _ in range(3):
        page.keyboard.press("ArrowLeft")
    expect(chart.locator("figcaption")).to_have_text("Reward at step 7")
    expect(chart.locator("svg")).to_have_attribute("aria-valuetext", "step 7: reward 0.07, eval/reward no value")
    tab_to(page, card.locator(".answer"))
    expect(card.locator("output")).to_have_text('Token 1, "<think>": entropy 0, advantage 0.5')
    page.keyboard.press("End")
    page.keyboard.press("ArrowLeft")
    expect(card.locator("output")).to_have_text('Token 6, "</think>": entropy 0.5, advantage 0.5')
    expect(card.locator(".answer")).to_have_text("<think>It is north</think>1")


def test_a_finger_reads_curves_and_tokens(visit, tmp_path):
    page = visit(write_run(tmp_path / "run"), **PHONE)
    chart, card = page.locator("figure").first, page.locator(".sample").last
    chart.locator("svg").tap(position=position_of(chart, 3, 10))
    expect(chart.locator(".legend span").first).to_have_text("reward 0.03")
    card.locator(".answer span").nth(3).tap()
    expect(card.locator("output")).to_have_text('Token 4, " nor": entropy 0.3, advantage -0.5')


@pytest.mark.parametrize("options", [{}, PHONE], ids=["desktop", "phone"])
def test_a_detailed_picture_can_be_enlarged(visit, tmp_path, options):
    copy = preview("image", Image.new("RGB", (2000, 1500), "red"))
    assert Image.open(io.BytesIO(copy.content)).size == (1280, 960)
    folder = write_run(tmp_path / "run", edit=lambda line: line | {"media": ["map.png"], "previews": [copy.name]})
    (folder / "trajectories" / "previews" / copy.name).write_bytes(copy.content)
    page = visit(folder, **options)
    page.get_by_role("button", name="Enlarge map.png").press("Enter")
    picture, window = page.locator("dialog img"), page.viewport_size
    assert picture.bounding_box()["width"] > 0.9 * window["width"]
    page.get_by_role("button", name="Zoom in").click()
    assert picture.bounding_box()["width"] > 1000
    page.keyboard.press("Escape")
    expect(picture).to_be_hidden()


def test_matches_are_open_and_marked_and_the_system_prompt_is_none(visit, tmp_path):
    page = visit(write_run(tmp_path / "run"))

    def marks(name, value):
        page.fill(f"[name={name}]", value)
        assert page.locator(".group:not([open])").count() == 0
        return page.locator("mark").all_inner_texts()

    assert marks("text", "NORTH") == ["nor", "th"] * 2  # across two tokens, at both steps
    assert page.locator(".sample").count() == 2
    assert marks("text", "rome?") == ["Rome?"] * 2
    assert page.locator(".sample").count() == 4
    assert marks("text", "careful") == []
    expect(page.locator("#count")).to_contain_text("Found 0 samples in 0 groups. Matches in text that every prompt has")
    assert marks("text", "think") == ["think"] * 2 * 16  # in the answers' tags, and not in the system prompt
    page.fill("[name=text]", "")
    assert marks("least", "0.5") == ["Reward 0.5", "Reward 0.75"] * 2


def test_a_match_deep_in_a_long_answer_is_in_sight(visit, tmp_path):
    tokens = ["word\n"] * 200 + ["needle"] + ["word\n"] * 200
    long = {"tokens": tokens, "completion_ids": [1] * len(tokens), "entropy": None, "advantages": None}
    page = visit(write_run(tmp_path / "run", edit=lambda line: line | long))
    page.fill("[name=text]", "needle")
    card, mark = page.locator(".sample").first.bounding_box(), page.locator("mark").first.bounding_box()
    assert card["y"] < mark["y"] < card["y"] + card["height"]


def test_a_narrow_window_tells_prompts_apart(visit, tmp_path):
    page = visit(write_run(tmp_path / "a_run_with_a_rather_long_name"), write_run(tmp_path / "b"), **PHONE)
    for label, city in zip(page.locator(".asked").all()[:4], CITIES, strict=True):
        box = label.bounding_box()
        assert city in label.inner_text() and 0 <= box["x"] <= box["x"] + box["width"] <= 380
        assert label.evaluate("node => node.scrollWidth <= node.clientWidth")
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_a_step_at_which_code_changed_is_marked_and_named(visit, tmp_path):
    page = visit(write_run(tmp_path / "run", extra={6: {"changed": ["<b>mine</b>", "other"]}}))
    expect(page.locator(".verdict")).to_contain_text("The code of <b>mine</b>, other changed at step 6")
    charts = page.locator("#curves figure")
    assert page.locator("line.change").count() == charts.count() == 2
    x = charts.first.locator("svg").bounding_box()["x"] + position_of(charts.first, 6, 10)["x"]
    assert charts.first.locator("line.change").bounding_box()["x"] == pytest.approx(x, abs=2)
