"""Moving over from other trainers: the two scripts of examples/from_trl, and the tables of docs/migration.md."""

import dataclasses
import re
import runpy

import pytest
import shell
import tiny
import trl
from helpers import settings_for, trajectories

import lightrft_like

PAGE = (shell.ROOT / "docs/migration.md").read_text()


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.full)], ids=["tiny", "as-written"])
def test_a_trl_script_moves_over(real, tmp_path, monkeypatch):
    shell.enter(tmp_path, monkeypatch)
    if not real:
        tiny.save_text_model("HuggingFaceTB/SmolLM2-135M-Instruct", hidden_size=64)  # 8 bits start at 4,096 weights
    monkeypatch.syspath_prepend("examples/from_trl")
    trainer = runpy.run_path("examples/from_trl/with_trl.py")["trainer"]
    ours = runpy.run_path("examples/from_trl/with_lightrft_like.py")
    result, theirs = ours["result"], [line for line in trainer.state.log_history if "learning_rate" in line]

    assert trainer.reward_funcs == [ours["correctness"], ours["brevity"]]
    assert trainer.train_dataset is ours["dataset"]
    assert (trainer.optimizer.optimizer.args.optim_bits, len(theirs)) == (8, 8)
    # TRL's warm-up starts at a rate of 0, and ours ends at the peak. After it, the two are the same.
    rates, their_rates = ([line["learning_rate"] for line in lines] for lines in (result.metrics, theirs))
    assert rates[2:] == pytest.approx(their_rates[2:])
    for name, own in (("TRL", their_rates), ("lightrft_like", rates)):
        assert " | ".join([name, *(f"{round(rate * 1e6, 2):g}" for rate in own)]) in PAGE
    defaults = (trainer.args.beta, trainer.args.loss_type, trainer.args.scale_rewards)
    assert defaults == (0, "dapo", "group")  # as our script spells them out

    samples = trajectories(result.output_dir)
    assert len(samples) == 8 * trainer.args.generation_batch_size
    columns = {
        "completions": [[{"role": "assistant", "content": sample["completion"]}] for sample in samples],
        "solution": [trainer.train_dataset[sample["row"]]["solution"] for sample in samples],
    }
    summed = map(sum, zip(*(function(**columns) for function in trainer.reward_funcs), strict=True))
    assert [sample["reward"] for sample in samples] == pytest.approx(list(summed))
    assert samples[0]["prompt_ids"] == trainer.processing_class.apply_chat_template(
        trainer.train_dataset[samples[0]["row"]]["prompt"], add_generation_prompt=True, return_dict=False
    )


def rows_under(heading):
    section = PAGE.split(f" {heading}\n")[1].split("\n#")[0]
    return [line.strip("|").split("|") for line in section.splitlines() if line.startswith("| `")]


def test_the_settings_named_for_trl_exist():
    known = {field.name for field in dataclasses.fields(trl.GRPOConfig)}
    known |= set(trl.GRPOTrainer.__init__.__code__.co_varnames)
    named = {name for row in rows_under("TRL's settings") for name in re.findall(r"`(\w+)", row[0])}
    assert len(named) > 40
    assert not named - known


def test_the_defaults_named_for_trl_are_its_own():
    rows = rows_under("Where the defaults differ")
    defaults = {field.name: field.default for field in dataclasses.fields(trl.GRPOConfig)}
    assert len(rows) > 4
    for name, value in (row[0].strip(" `").split("=") for row in rows):
        assert str(defaults[name]) == value.strip('"'), name


@pytest.mark.parametrize("script", ["with_trl.py", "with_lightrft_like.py"])
def test_the_page_shows_the_scripts_as_they_are(script):
    assert ("python", (shell.ROOT / "examples/from_trl" / script).read_text()) in shell.blocks("docs/migration.md")


VERL_ROW = {
    "prompt": [{"role": "user", "content": "2 + 3?"}],
    "data_source": "sums",
    "reward_model": {"ground_truth": "5"},
    "extra_info": {"index": 3},
}


def test_a_reward_can_name_the_columns_of_verl(llama, tmp_path):
    calls = []

    def reward(completions, data_source, answer, extra_info):
        texts = [reply[-1]["content"] for reply in completions]
        calls.extend(zip(data_source, texts, answer, extra_info, strict=True))
        return list(range(len(texts)))

    lightrft_like.train(settings_for(llama, tmp_path, run__max_steps=1), reward, [VERL_ROW])
    assert calls == [("sums", sample["completion"], "5", {"index": 3}) for sample in trajectories(tmp_path)]


def test_the_scoring_function_for_verl_runs_unchanged(llama, tmp_path):
    names = {}
    exec(shell.blocks("docs/migration.md")[-1][1], names)
    result = lightrft_like.train(settings_for(llama, tmp_path, run__max_steps=1), names["compute_score"], [VERL_ROW])
    samples = trajectories(tmp_path)
    assert [sample["reward"] for sample in samples] == [float("5" in sample["completion"]) for sample in samples]
    lengths = [len(sample["completion"]) for sample in samples]
    assert result.metrics[0]["logged/characters"] == pytest.approx(sum(lengths) / len(lengths))
