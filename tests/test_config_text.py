"""What the text of a configuration may hold: backslashes and aliases."""

import re

import pytest
import yaml

from lightrft_like import UserError, load_config
from lightrft_like.cli import main

MODEL = {"model": {"path": "x"}}


def config_file(folder, text):
    (folder / "config.yaml").write_text("model: {path: x}\n" + text)
    return folder / "config.yaml"


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        (r"Answer in \boxed{}.", "backspace"),
        (r"Write \frac{a}{b}.", "form feed"),
        (r"Units go in \text{}.", "tab"),
        (r"2\times3", "tab"),
        (r"Use $\tau$.", "tab"),
        (r"The density is \rho.", "carriage return"),
        (r"The frequency is \nu.", "newline"),
        (r"$h\nu$", "newline"),
        (r"x \neq y", "newline"),
        (r"\alpha", "bell"),
        (r"\epsilon", "escape"),
        (r"\vec{v}", "vertical tab"),
        (r"\Lambda", "line separator"),
    ],
)
def test_a_backslash_that_became_a_control_character_is_refused(tmp_path, typed, name):
    command = re.search(r"\\[A-Za-z]+", typed)[0]
    message = rf"data\.system_prompt: .*\({name}, U\+.*{re.escape(command)} seems.*single quotes"
    with pytest.raises(UserError, match=message):
        load_config(config_file(tmp_path, f'data: {{system_prompt: "{typed}"}}'))
    misread = yaml.safe_load(f'"{typed}"')
    with pytest.raises(UserError, match=message):
        load_config(MODEL | {"data": {"system_prompt": misread}})
    with pytest.raises(UserError, match=message):
        load_config(MODEL, {"data.system_prompt": misread})
    assert load_config(config_file(tmp_path, f"data: {{system_prompt: '{typed}'}}")).data.system_prompt == typed


@pytest.mark.parametrize(
    "text",
    [
        "Think.\nuse few words\n\nequal ones\nnot others",
        "Let\nu = speed\ne = energy",
        "$$\nu = 3\n$$",
        "Pick: \ne) none\n",
        "from\tto\tan\textra",
        "Windows\r\nlines\r\n",
        "\x1b[1mbold\f\n",
    ],
)
def test_tabs_and_line_ends_that_are_meant_stay(text):
    assert load_config(MODEL | {"data": {"system_prompt": text}}).data.system_prompt == text


def test_every_text_setting_is_checked_and_an_unknown_escape_gets_the_same_advice(tmp_path, capsys):
    assert main(["train", "--model.path", "x", "--rollout.stop", r'["a", "\boxed"]']) == 2
    assert "rollout.stop.1: it holds a control character (backspace" in capsys.readouterr().err
    with pytest.raises(UserError, match="single quotes"):
        load_config(config_file(tmp_path, r'data: {system_prompt: "\sqrt{2}"}'))


def test_the_record_of_a_run_that_was_trained_on_a_backspace_still_opens(tmp_path):
    (tmp_path / "metrics.jsonl").touch()
    assert load_config(config_file(tmp_path, r'data: {system_prompt: "\boxed"}')).data.system_prompt == "\x08oxed"


def test_aliases_and_merges_work_and_an_override_changes_one_place(tmp_path):
    text = "rewards: [&a {name: math, weight: 2}, *a, {<<: *a, weight: 3}]"
    config = load_config(config_file(tmp_path, text), {"rewards.1.name": "choice", "rewards.2.name": "exact"})
    assert [(entry.name, entry.weight) for entry in config.rewards] == [("math", 2), ("choice", 2), ("exact", 3)]


def test_a_configuration_that_contains_itself_is_refused(tmp_path):
    looped = dict(MODEL)
    looped["data"] = looped
    for source in (looped, config_file(tmp_path, "data: &a {train: *a}")):
        with pytest.raises(UserError, match="nested more than 32 deep"):
            load_config(source)


def test_a_syntax_error_gives_its_place_but_not_its_line(tmp_path):
    with pytest.raises(UserError, match="line 2, column") as caught:
        load_config(config_file(tmp_path, "rewards: [{name: remote, url: http://me:PW@h/?key=K}]"))
    assert "PW" not in str(caught.value)
