"""`eval`: its estimates, its benchmarks' layouts, which model it takes, and pair accuracy."""

import csv
import itertools
import json
import os
import shutil
from collections import Counter
from pathlib import Path
from statistics import fmean

import launch
import numpy as np
import pytest
import tiny
import tiny_media
import torch
import transformers
from helpers import ROWS, dataset_of, low_ids, read_lines, settings_for, stock_model
from launch import PAIRS

import lightrft_like
from lightrft_like import UserError
from lightrft_like.algorithms.accuracy import pass_at, share_interval
from lightrft_like.cli import main
from lightrft_like.config.inference import load_inference
from lightrft_like.evaluation import run as evaluation
from lightrft_like.rewards import get, grading

QUESTIONS = [{"question": f"{n}?", "answer": f"So it is.\n#### {n % 3}"} for n in range(7)]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def evaluated(path, folder, data, rewards=None, **settings):
    tree = {"model": {"path": str(path), "precision": "fp32"}, "run": {"output_dir": str(folder)}}
    overrides = {key.replace("__", "."): value for key, value in settings.items()}
    result = lightrft_like.evaluate(tree, rewards, data, overrides=overrides)
    assert json.loads((result.output_dir / "summary.json").read_text()) == result.summary
    return result.summary, read_lines(result.output_dir / "samples.jsonl")


@pytest.fixture(scope="module")
def guesser(tmp_path_factory):
    """It writes little but the digits 0 to 2."""
    path = tiny.save_text_model(tmp_path_factory.mktemp("guesser"), "phi-head-bias")
    model = transformers.AutoModelForCausalLM.from_pretrained(path)
    model.lm_head.bias.data[[*tiny.make_tokenizer().convert_tokens_to_ids(list("012")), 2]] += 20
    model.save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def run(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    (folder / "mine.py").write_text("def low(completion_ids): return [ids[0] / 300 for ids in completion_ids]")
    data = {"train": write_rows(folder / "train.jsonl", ROWS), "eval": write_rows(folder / "test.jsonl", ROWS[:3])}
    config = {
        "model": {"path": llama, "precision": "fp32", "lora_rank": 2},
        "data": data | {"system_prompt": "Be brief."},
        "rewards": [f"{folder}/mine.py:low"],
        "rollout": {"max_new_tokens": 5, "group_size": 4, "temperature": 0.9},
        "optim": {"learning_rate": 0.3},
        "run": {"output_dir": str(folder / "out")},
    }
    (folder / "run.yaml").write_text(json.dumps(config))
    return lightrft_like.train(folder / "run.yaml")


def test_with_one_sample_the_interval_is_wilsons():
    # Newcombe, Statistics in Medicine 17 (1998), table II.
    assert share_interval([1] * 81 + [0] * 182) == pytest.approx((0.2553, 0.3662), abs=5e-5)
    assert share_interval([0] * 20) == pytest.approx((0, 0.1611), abs=5e-5)


@pytest.mark.parametrize(("a", "b", "questions"), [(0.05, 0.1, 30), (0.3, 2, 30), (20, 20, 10), (1, 1, 200)])
def test_the_interval_covers_the_truth_however_alike_a_questions_samples_are(a, b, questions):
    random = np.random.default_rng(0)
    shares = random.binomial(16, random.beta(a, b, (600, questions))) / 16
    intervals = np.array([share_interval(own.tolist()) for own in shares])
    assert ((intervals[:, 0] <= a / (a + b)) & (a / (a + b) <= intervals[:, 1])).mean() > 0.93
    if questions == 200:  # and it is no wider than it need be
        assert np.diff(intervals).mean() == pytest.approx(2 * 1.96 * shares.mean(1).std(), rel=0.12)


def test_pass_at_k_is_the_mean_over_all_subsets():
    for right, k in itertools.product(range(6), range(1, 6)):
        subsets = itertools.combinations([True] * right + [False] * (5 - right), k)
        assert pass_at(k, right, 5) == pytest.approx(fmean(map(any, subsets)))


@pytest.mark.parametrize(
    ("texts", "answer", "choices", "expected"),
    [
        (["\\boxed{0.5}", "\\boxed{\\frac{1}{2}}", "It is 1/2", "\\boxed{3}", "\\boxed{3}"], "0.5", None, 1),
        (["\\boxed{0.5}", "\\boxed{\\frac{1}{2}}", "It is 1/2", "\\boxed{3}", "\\boxed{3}"], "3", None, 0),
        (["1,000", "1000.0", "7", "7"], "7", None, 0.5),
        (["I give up.", "I give up.", "", "", "\\boxed{7}"], "7", None, 1),
        (["B", "The answer is (B).", "a cat", "A", "A"], "a cat", ["a dog", "a cat"], 1),
        (["\\boxed{\\text{Paris}}", "paris.", "Rome"], "Paris", None, 1),
        (["silent", "listen", "enlist"], "listen", None, 1 / 3),
    ],
)
def test_equivalent_answers_vote_together(texts, answer, choices, expected):
    right = get("accuracy")(texts, [answer] * len(texts), [choices] * len(texts))
    kind = grading.kind_of(answer, choices)
    answers = [grading.answer_in(text, kind, choices) for text in texts]
    assert grading.majority(answers, list(map(bool, right)), kind) == pytest.approx(expected)


def test_the_summary_follows_from_the_samples(guesser, tmp_path):
    summary, lines = evaluated(guesser, tmp_path, QUESTIONS, rollout__group_size=6, rollout__max_new_tokens=2)
    assert [(line["row"], line["sample"]) for line in lines] == list(itertools.product(range(7), range(6)))
    values = [
        [int(line["completion"]) if line["completion"] else None for line in lines[6 * n :][:6]] for n in range(7)
    ]
    right = [[value == n % 3 for value in own] for n, own in enumerate(values)]
    assert 0 < summary["accuracy"] == pytest.approx(np.mean(right))
    assert summary["pass@2"] == pytest.approx(fmean(any(b) for own in right for b in itertools.combinations(own, 2)))
    assert summary["pass@6"] == pytest.approx(fmean(map(any, right)))
    votes = [Counter(value for value in own if value is not None) for own in values]
    wins = [(c[n % 3] == max(c.values())) / list(c.values()).count(max(c.values())) for n, c in enumerate(votes) if c]
    assert 0 < summary["majority"] == pytest.approx(sum(wins) / 7)
    assert 0 < summary["truncated"] == fmean(len(line["completion"]) == 2 for line in lines) < 1


def test_greedy_answers_are_those_of_transformers_and_a_format_reward_is_no_accuracy(llama, tmp_path):
    rewards = [lambda completions: [1.0] * len(completions), "math"]
    summary, lines = evaluated(llama, tmp_path, ROWS[:2], rewards, rollout__max_new_tokens=4)
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    for row, line in zip(ROWS, lines, strict=False):
        inputs = tokenizer.apply_chat_template([{"role": "user", "content": row["prompt"]}], add_generation_prompt=True)
        ids = stock_model(llama).generate(torch.tensor([inputs["input_ids"]]), max_new_tokens=4, do_sample=False)
        assert line["completion"] == tokenizer.decode(ids[0, -4:], skip_special_tokens=True)
    assert (summary["graded_by"], summary["accuracy"], summary["reward"]) == ("math", 0, 1)


def test_a_graded_reward_has_an_accuracy_only_with_a_threshold(llama, tmp_path):
    assert "accuracy" not in evaluated(llama, tmp_path, ROWS, [low_ids], rollout__max_new_tokens=4)[0]
    summary, lines = evaluated(llama, tmp_path, ROWS, [low_ids], rollout__max_new_tokens=4, eval__threshold=0.4)
    assert summary["accuracy"] == fmean(line["reward"] >= 0.4 for line in lines)
    assert sorted(path.name for path in (tmp_path / "eval").iterdir()) == ["data", "data-2"]


def test_an_environments_reward_decides(llama, tmp_path):
    settings = {"rollout__environment": "launch:Hallway", "rollout__max_turn_tokens": 3, "rollout__group_size": 2}
    summary, lines = evaluated(llama, tmp_path, ["a", "b"], eval__threshold=0.85, **settings)
    earned = [sum(len(set(t["content"])) / 10 for t in line["turns"] if t["role"] == "assistant") for line in lines]
    assert summary["graded_by"] == "environment" and summary["accuracy"] == fmean(value >= 0.85 for value in earned)


def test_an_adapter_and_a_result_of_ilql_answer_as_in_their_runs(run, llama, tmp_path):
    options = {"rollout__max_new_tokens": 5, "data__system_prompt": "Be brief."}
    merged = evaluated(run.model_dir, tmp_path, ROWS, **options)[1]
    assert evaluated(llama, tmp_path, ROWS, model__adapter=str(run.output_dir / "adapter"), **options)[1] == merged
    settings = settings_for(llama, tmp_path / "ilql", True, ilql__guidance=50, rollout__max_new_tokens=5)
    guided = lightrft_like.ilql(settings, launch.SCORED, ROWS, [low_ids])
    summary, _ = evaluated(guided.output_dir, tmp_path, ROWS, [low_ids], rollout__max_new_tokens=5)
    assert summary["reward"] == pytest.approx(guided.metrics[-1]["eval/reward"])


def _on_ranks(ranks, model, data, folder, *flags):
    flags = ("--model.path", model, "--data.eval", data, "--run.output_dir", folder, *flags)
    process = launch.start(ranks, "-m", "lightrft_like", "eval", "--model.precision", "fp32", *flags)
    output = launch.finish(process)
    assert process.returncode == 0 and output.count("The results are in") == 1, output[-4000:]
    (result,) = Path(folder, "eval").iterdir()
    return json.loads((result / "summary.json").read_text()), read_lines(result / "samples.jsonl")


@pytest.mark.parametrize(("ranks", "rows"), [(2, 7), pytest.param(3, 2, marks=pytest.mark.full)])
def test_ranks_and_chunks_change_nothing(guesser, tmp_path, monkeypatch, ranks, rows):
    data = write_rows(tmp_path / "test.jsonl", QUESTIONS[:rows])
    monkeypatch.setattr(evaluation, "_SAMPLES_AT_ONCE", 9)
    alone, expected = evaluated(guesser, tmp_path / "one", data, rollout__group_size=3, rollout__max_new_tokens=2)
    together, lines = _on_ranks(ranks, guesser, data, tmp_path, "--rollout.group_size=3", "--rollout.max_new_tokens=2")
    assert lines == expected
    assert (together["questions"], together["accuracy_interval"]) == (rows, alone["accuracy_interval"])


@pytest.mark.full
@pytest.mark.parametrize(("engine", "split"), [("vllm", 2), ("sglang", 1)])
def test_other_engines_give_the_same_greedy_answers(media_model, tmp_path, engine, split):
    model = media_model("qwen2.5-vl-wide")
    tiny_media.make_media("image", 0).save(tmp_path / "a.png")
    data = write_rows(tmp_path / "test.jsonl", [*QUESTIONS[:2], QUESTIONS[2] | {"image": "a.png"}])
    _, expected = evaluated(model, tmp_path / "native", data, rollout__max_new_tokens=4)
    flags = f"--rollout.engine {engine} --rollout.tensor_parallel {split} --rollout.cache_gb 0.05"
    flags += " --rollout.max_new_tokens 4 --data.max_prompt_tokens 300"
    assert _on_ranks(2, model, data, tmp_path, *flags.split())[1] == expected


def test_gpqas_options_are_shuffled_by_the_seed_and_graded_by_letter(llama, tmp_path):
    with (tmp_path / "gpqa.csv").open("w") as file:
        header = ["Pre-Revision Question", "Question", "Correct Answer", *(f"Incorrect Answer {n}" for n in "123")]
        csv.writer(file).writerows([header, *(["old", f"Q{n}", "C\n", "A", "B", "0"] for n in range(24))])
    first, again, other = (
        evaluated(llama, tmp_path, tmp_path / "gpqa.csv", rollout__max_new_tokens=1, run__seed=seed)[1]
        for seed in (0, 0, 1)
    )
    assert first == again and [line["prompt"] for line in first] != [line["prompt"] for line in other]
    assert {line["reference"] for line in first} == {"(A)", "(B)", "(C)", "(D)"}
    assert all(f"\n{line['reference']} C\n" in line["prompt"] and "letter" in line["prompt"] for line in first)
    columns = dataset_of(llama, tmp_path / "gpqa.csv").example(0).columns
    for name in ("accuracy", "choice", "math"):
        scores = get(name)(
            [f"\\boxed{{{c}}}" for c in "ABCD"], [columns["answer"]] * 4, choices=[columns["choices"]] * 4
        )
        assert scores == [option == "C" for option in columns["choices"]]


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_a_key_with_two_readings_is_refused_unless_the_columns_tell(llama, tmp_path, suffix):
    def file_of(row):
        path = tmp_path / f"test.{suffix}"
        if suffix == "jsonl":
            return write_rows(path, [row])
        with path.open("w") as file:
            csv.writer(file).writerows([row.keys(), row.values()])
        return path

    row = {"question": "2 - 2?", "choices": ["4", "2", "0", "6"], "answer": 2}
    with pytest.raises(lightrft_like.UserError, match="text or index"):
        evaluated(llama, tmp_path, file_of(row), rollout__max_new_tokens=1)
    seen = []

    def given_the_options(completions, answer, choices, **columns):
        seen.extend(get("choice")([letter], answer, choices, **columns)[0] for letter in "ABCD")
        return [0]

    for columns in ({"subject": "algebra"}, {"answer_is": "index"}):
        evaluated(llama, tmp_path, file_of(row | columns), ["choice", given_the_options], rollout__max_new_tokens=1)
    assert seen == [0, 0, 1, 0] * 2


def test_each_benchmark_is_asked_and_graded_in_its_own_way(media_model, tmp_path):
    clip, picture = tiny_media.make_media("audio", 0), tiny_media.make_media("image", 0)
    asked = [{"from": "user", "value": "q"}]
    cases = [
        ({"question": "q", "answer": "4 + 4\n#### 1,008"}, "final answer", "\\boxed{1008}"),
        ({"prompt": asked, "final_answer": "\\frac{1}{2}"}, "final answer", "\\boxed{0.5}"),
        ({"Problem": "q", "Solution": "long", "Answer": "025"}, "final answer", "\\boxed{25}"),
        ({"problem": "<image>q", "images": [picture], "answer": "48"}, "final answer", "\\boxed{48}"),
        ({"question": "q", "audio": clip, "choices": ["Man", "Woman"], "answer": "Woman"}, "(B) Woman\n\nPut", "B"),
        ({"prompt": "Say it after ####.", "answer": "Paris"}, "####.<|end|>", "#### paris"),
        ({"prompt": asked, "choices": ["so", "not"], "final_answer": "A"}, ") so\n", None),
    ]
    rows, model = [row for row, *_ in cases], media_model("qwen2.5-omni")
    summary, lines = evaluated(model, tmp_path, rows, rollout__max_new_tokens=1)
    assert summary["questions"] == len(cases) and f"{lines[-1]['reference']} so" in lines[-1]["prompt"]
    for (row, words, reply), line in zip(cases, lines, strict=True):
        assert words in line["prompt"]
        reply = reply or line["reference"]
        assert get("accuracy")([reply, "\\boxed{9}"], [line["reference"]] * 2, [row.get("choices")] * 2) == [1, 0]


def test_a_runs_configuration_evaluates_its_result_and_leaves_the_run_alone(run, llama, capsys):
    def contents():
        return {p: p.read_bytes() for p in run.output_dir.rglob("*") if p.is_file() and "eval" not in p.parts[-3:]}

    before, stored, own = contents(), run.output_dir / "config.yaml", run.output_dir.with_name("run.yaml")
    first, last = (record["eval/reward"] for record in (run.metrics[0], run.metrics[-1]))
    assert abs(first - last) > 1e-3
    for config, path, expected in ((stored, None, last), (own, run.output_dir, last), (stored, llama, first)):
        result = lightrft_like.evaluate(config, overrides={"model.path": str(path)} if path else None)
        assert (result.summary["reward"], result.summary["samples_per_question"]) == (pytest.approx(expected), 1)
        assert result.output_dir.parent == run.output_dir / "eval"
    assert main(["eval", "--config", str(own)]) == 2
    assert "say which model you mean" in capsys.readouterr().err
    several = lightrft_like.evaluate(stored, overrides={"rollout.group_size": 2}).summary
    assert several["config"]["rollout.temperature"] == 0.9
    assert contents() == before
    assert lightrft_like.train(own).metrics == run.metrics


def test_a_stale_result_is_pointed_out_and_a_result_keeps_its_system_prompt(run, tmp_path):
    shutil.copytree(run.output_dir, folder := tmp_path / "run")
    assert not load_inference("eval", folder / "config.yaml").warnings
    os.utime(folder / "model", (0, 0))
    inference = load_inference("eval", {"model": {"path": folder}})
    (stale,) = inference.warnings
    assert "checkpoint that is newer" in stale and inference.config.data.system_prompt == "Be brief."
    assert (
        load_inference("eval", {"model": {"path": folder}}, {"data.system_prompt": None}).config.data.system_prompt
        is None
    )
    shutil.rmtree(folder / "model")
    with pytest.raises(UserError, match="has no result yet"):
        load_inference("eval", folder / "config.yaml")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--optim.learning_rate 1", "optim.learning_rate has no effect in `eval`"),
        ("--rollout.group_size 2 --rollout.temperature 0", "all samples are the same"),
        ("--rollout.top_p 0.5", "no effect in greedy decoding"),
        ("--eval.reward maths", "the rewards are ['accuracy']"),
        ("--eval.head a", "no effect on a model that writes"),
        ("--data.columns {answer:\tnull}", "row 1 (line 1): the reward 'accuracy' needs an 'answer'"),
        ("--run.output_dir test.jsonl", "cannot write"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(llama, tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    flags = [flag.replace("\t", " ") for flag in flags.split(" ")]
    assert main(["eval", "--model.path", llama, "--data.eval", write_rows("test.jsonl", ROWS), *flags]) == 2
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


def test_several_sources_are_also_summed_up_one_by_one(guesser, tmp_path, capsys):
    sources = [write_rows(tmp_path / f"{name}.jsonl", QUESTIONS[:count]) for name, count in (("a", 2), ("b", 3))]
    flags = ["--data.eval", json.dumps(sources), "--run.output_dir", str(tmp_path), "--rollout.max_new_tokens", "1"]
    assert main(["eval", "--model.path", guesser, *flags, "--data.max_eval_rows", "2"]) == 0
    shown = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [words[1] for words in shown if words[:1] == ["questions"]] == ["4", "2", "2"]
    assert sum(words[:1] == ["accuracy"] and "interval" in words for words in shown) == 3


def test_a_scalar_models_pair_accuracy(llama, tmp_path):
    trained = lightrft_like.reward(settings_for(llama, tmp_path, True), PAIRS, PAIRS)
    assert evaluated(tmp_path, tmp_path, PAIRS)[0]["accuracy"] == trained.metrics[-1]["eval/accuracy"]
    texts = [("yes", "no", "A"), ("yes", "no", "B"), ("a", "b", "A"), ("same", "same", "A"), ("a", "b", "tie")]
    rows = [{"prompt": "?", "response1": a, "response2": b, "label": label} for a, b, label in texts]
    summary, lines = evaluated(trained.model_dir, tmp_path, rows)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(trained.model_dir)
    turns = ([{"role": "user", "content": "?"}, {"role": "assistant", "content": text}] for text in "ab")
    tokenizer = transformers.AutoTokenizer.from_pretrained(trained.model_dir)
    a, b = (model(**tokenizer.apply_chat_template(own, return_tensors="pt")).logits.item() for own in turns)
    assert lines[2]["scores"]["reward"] == pytest.approx([a, b], abs=1e-5)
    assert (summary["accuracy"], summary["ties"], summary["equal_scores"]) == ((1.5 + (a > b)) / 4, 1, 1)
    with pytest.raises(UserError, match=r"rollout\.group_size has no effect on a scalar"):
        evaluated(trained.model_dir, tmp_path, rows, rollout__group_size=2)


@pytest.mark.full
def test_a_scalar_model_with_several_heads_on_more_ranks_than_pairs(llama, tmp_path):
    rows = [PAIRS[0] | {"tone_label": "B"}, PAIRS[1] | {"tone_label": "A"}]
    trained = lightrft_like.reward(
        settings_for(llama, tmp_path / "run", True, reward_model__heads=["preference", "tone"]), rows, rows
    )
    summary, lines = _on_ranks(3, trained.model_dir, write_rows(tmp_path / "pairs.jsonl", rows), tmp_path)
    assert len(lines) == 2 and summary["accuracy/tone"] == trained.metrics[-1]["eval/accuracy/tone"]


def test_a_judge_that_always_takes_the_first_side_is_right_half_of_the_time(llama, tmp_path):
    sure = [{"prompt": "Response 1: a or b? " * (7 + n), "completion": "1"} for n in range(4)]
    settings = settings_for(llama, tmp_path, True, optim__learning_rate=0.03, run__max_steps=25, data__rows_per_step=4)
    model = lightrft_like.sft(settings, sure).model_dir
    rows = [{"prompt": "?", "response1": "a", "response2": "b", "label": label} for label in ("A", "B", "tie", "A")]
    summary, lines = evaluated(
        model, tmp_path, rows, data__judge=True, rollout__max_new_tokens=1, data__max_eval_rows=3
    )
    assert [line["correct"] for line in lines] == [True, False, False, True, False, False]
    assert "Response 1:\nb" in lines[1]["prompt"]
    expected = {"pairs": 3, "ties": 1, "accuracy": 0.5, "accuracy_in_both_orders": 0, "position_bias": 1}
    assert {name: summary[name] for name in expected} == expected
    assert summary["accuracy_with_ties"] == pytest.approx(1 / 3)
    assert summary["accuracy_interval"] == list(share_interval([0.5, 0.5]))


def test_of_several_own_rewards_the_one_that_grades_must_be_named(llama, tmp_path):
    def tidy(completions):
        return [1.0] * len(completions)

    with pytest.raises(UserError, match=r"eval\.reward: say which"):
        evaluated(llama, tmp_path, QUESTIONS, [tidy, low_ids], rollout__max_new_tokens=2)


def test_options_are_added_only_to_a_prompt_that_gives_them_no_letters(llama, tmp_path):
    rows = [
        {"prompt": "Which?\nA. Paris\nB. Rome", "choices": ["(A) Paris", "(B) Rome"], "answer": "(A) Paris"},
        {"prompt": "Which is larger: 12 or 21?", "choices": ["12", "21"], "answer": "21"},
    ]
    listed, unlisted = (line["prompt"] for line in evaluated(llama, tmp_path, rows, rollout__max_new_tokens=2)[1])
    assert listed.count("Paris") == 1 and "\n(A) " in unlisted


@pytest.mark.parametrize(
    ("reply", "answer", "choices"),
    [("C", "Man", ["Man", "Child", "Man"]), ("B", "['a', 'b']", ["['b', 'a']", "['a', 'b']"]),
     ("p-q", "p - q", None), ("\\frac{x}{y}", "x/y", None), ("X-ray", "x-ray", None)],
)  # fmt: skip
def test_awkward_references_are_graded_right(reply, answer, choices):
    assert get("accuracy")([f"\\boxed{{{reply}}}", "\\boxed{7}"], [answer] * 2, [choices] * 2) == [1, 0]


def test_a_qlora_configuration_evaluates_the_model_that_it_starts_from(llama):
    tree = {"model": {"path": llama, "lora_rank": 2, "load_in_4bit": True}, "data": {"train": "a.jsonl"}}
    assert not load_inference("eval", tree).config.model.load_in_4bit
