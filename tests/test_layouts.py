"""Every column that a row holds for the model reaches it, or the row is refused."""

import json
import re
from pathlib import Path

import datasets
import pytest
from helpers import dataset_of

from lightrft_like.config import DataConfig
from lightrft_like.data.files.sources import open_object
from lightrft_like.data.layouts.pair_formats import PairTable
from lightrft_like.data.layouts.rows import Layouts
from lightrft_like.data.types import RowError
from lightrft_like.errors import UserError


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def system(text):
    return {"role": "system", "content": text}


def reply(text):
    return [{"role": "assistant", "content": text}]


def read(row, supervised=False, **settings):
    return Layouts(DataConfig(**settings), supervised, ()).example(row, Path())


def read_pair(rows, has_template=True, **settings):
    table = PairTable(open_object(rows, "train", "data"), False)
    pair, _ = table.pair(0, table.row(0), Layouts(DataConfig(**settings), False, (), has_template=has_template))
    return pair.prompt.messages, *pair.candidates


@pytest.mark.parametrize(
    ("row", "first", "second"),
    [
        ({"prompt": "Be brief.", "messages": [system("Be brief."), *turns("Why?")]}, "prompt", "messages"),
        ({"prompt": "Hi", "messages": json.dumps(turns("Hi", "Hello", "Why?"))}, "prompt", "messages"),
        ({"prompt": "Hi", "messages": turns("Hi", "Hello", "Why?", "So."), "answer": "So."}, "prompt", "messages"),
        ({"prompt": "Solve it.", "question": "Why?"}, "prompt", "question"),
        ({"instruction": "Solve it.", "problem": "Why?"}, "instruction", "problem"),
        ({"prompt": "Translate.", "input": "Why?"}, "prompt", "input"),
        ({"question": "Who?", "text": "Why?"}, "question", "text"),
    ],
)
def test_two_prompts_that_disagree_are_named_and_can_be_chosen_from(row, first, second):
    with pytest.raises(RowError, match=f"'{first}' and '{second}' could each be the prompt"):
        read(row)
    assert read(row, columns={"prompt": first}).prompt == row[first]
    assert read(row, columns={"prompt": second, "context": None}).messages[-1]["content"] == "Why?"


@pytest.mark.parametrize(
    ("row", "asked"),
    [
        ({"prompt": turns("Why  so?\nThink."), "question": "<image>Why so?"}, "Why  so?\nThink."),
        ({"prompt": "Why?", "messages": turns("Why?", "So.")}, "Why?"),
        ({"prompt": "Why?", "messages": turns("Why?", "So.", "Really?", "Yes.")}, "Why?"),
        ({"problem": "Why?", "messages": turns("Why?", "So.")}, "Why?"),
        ({"instruction": "Add.", "input": "1, 2", "text": "### Task\nAdd.\n### Input\n1, 2\n3"}, "Add.\n1, 2"),
        ({"question": "Why?", "query": "Hint: think.\nWhy?"}, "Why?"),
        ({"prompt": "It rains. Why?", "context": "It rains."}, "It rains. Why?"),
        ({"prompt": '[{"id": 1, "role": "user", "content": "Why?"}]', "question": "why ?"}, "Why?"),
        ({"prompt": "Why?", "question": 17, "input": {"seed": 1}}, "Why?"),
        ({"question": "Why?", "answer": "So 1,200.\n#### 1,200", "ground_truth": 1200, "solution": "Long."}, "Why?"),
    ],
)
def test_columns_that_repeat_each_other_are_no_clash(row, asked):
    assert [(turn["role"], turn["content"]) for turn in read(row).messages] == [("user", asked)]


ASKED = {"question": "Why?"}
DIALOGUE = {"messages": turns("Why?", "So.")}


@pytest.mark.parametrize(
    ("row", "supervised", "reason"),
    [
        ({"prompt": "Why?", "context": "It rains."}, False, "'context' has text that is not in 'prompt'"),
        ({"messages": [system("A"), *turns("Why?")], "system": "Be brief."}, False, "other text in the column"),
        (ASKED | {"system": "Be brief.", "system_prompt": "Rhyme."}, False, "'system' and 'system_prompt'"),
        (ASKED | {"system": ["Be brief."]}, False, "system prompt must be text"),
        (ASKED | {"answer": "12", "ground_truth": "1"}, False, "'answer' and 'ground_truth' could each be the answer"),
        (ASKED | {"output": "So.", "response": "No."}, True, "'output' and 'response' could each be the completion"),
        (ASKED | {"tools": [{"name": "a"}], "functions": [{"name": "b"}]}, False, "'tools' and 'functions'"),
        (ASKED | {"tools": ["search"]}, False, "a tool must be described"),
        (ASKED | {"history": "A cough."}, False, "'history' must be a list"),
        (ASKED | {"choices": [str(number) for number in range(27)]}, False, "27 choices"),
        (ASKED | {"chat_template_kwargs": "enable_thinking=false"}, False, "must be a JSON object"),
        (DIALOGUE | {"response": "No."}, True, "'response' holds another reply"),
        ({"messages": turns("Say no.", "I know."), "response": "no"}, True, "'response' holds another reply"),
        (DIALOGUE | {"prompt": "Who?"}, True, "'messages' and 'prompt' could each be the prompt"),
        (DIALOGUE | {"label": False}, True, "KTO"),
        ({"messages": turns("A", "B", "C", "D"), "reasoning": "Hm."}, True, "one reply's reasoning"),
        (ASKED | {"output": "<think>Ah.</think>So.", "reasoning": "Hm."}, True, "none of its own"),
        ({"messages": turns("Find it.", "<bbox>"), "objects": {"ref": [], "bbox": [[1, 2]]}}, True, "<bbox>"),
        ({"messages": '[{"id": 1, "role": "user", "content": "cut'}, False, "text or a list of messages"),
    ],
)
def test_a_column_that_would_be_lost_is_refused(row, supervised, reason):
    with pytest.raises(RowError, match=re.escape(reason)):
        read(row, supervised)


def test_a_context_is_joined_on_request():
    row = {"prompt": "Why?", "context": "It rains."}
    assert read(row, columns={"context": "context"}).prompt == "It rains.\n\nWhy?"
    assert read(row, columns={"context": None}).prompt == "Why?"
    with pytest.raises(RowError, match="cannot be joined"):
        read(row | {"prompt": turns("Why?")}, columns={"context": "context"})


def test_a_system_column_does_not_silently_replace_the_setting():
    row = ASKED | {"system": "linux"}
    with pytest.raises(RowError, match=r"data\.system_prompt and the column 'system'"):
        read(row, system_prompt="Rhyme.")
    assert read(row, system_prompt="Rhyme.", columns={"system": None}).messages[0] == system("Rhyme.")
    assert read(row, system_prompt="Rhyme.", columns={"system": "system"}).messages[0] == system("linux")


@pytest.mark.parametrize("history", [[["A", "B"]], '[["A", "B"]]', turns("A", "B")])
@pytest.mark.parametrize("asked", [{"query": "C"}, {"instruction": "C"}, {"prompt": "C"}, {"messages": turns("C")}])
def test_history_comes_before_any_prompt(asked, history):
    assert read(asked | {"history": history, "system": "S"}).messages == [system("S"), *turns("A", "B", "C")]


def test_history_that_a_dialogue_holds_is_not_repeated():
    assert read({"messages": turns("A", "B", "C"), "history": [["A", "B"]]}).messages == turns("A", "B", "C")


def test_a_reasoning_column_is_trained_and_never_shown_in_a_prompt():
    row = ASKED | {"reasoning": "Hm.", "answer": "So."}
    assert read(row, True).messages[-1] == {"role": "assistant", "content": "So.", "reasoning_content": "Hm."}
    assert read(row).messages == turns("Why?")
    assert read(row | {"reasoning": "off"}, True).messages == turns("Why?", "So.")
    assert read(row, True, columns={"completion": "reasoning"}).messages == turns("Why?", "Hm.")


@pytest.mark.parametrize("cell", [{"enable_thinking": False, "effort": None}, '{"enable_thinking": false}'])
def test_the_column_of_template_arguments(cell):
    row = ASKED | {"chosen": "So.", "rejected": "No.", "chat_template_kwargs": cell}
    table = PairTable(open_object([row], "train", "data"), False)
    pair, _ = table.pair(0, row, Layouts(DataConfig(), False, ()))
    assert read(row).template_kwargs == pair.prompt.template_kwargs == {"enable_thinking": False}


def test_names_written_as_words():
    row = {"Question": "Why?", "System Prompt": "S", "Ground-Truth": 1, "Chat Template Kwargs": '{"effort": "low"}'}
    example = read(row)
    assert (example.messages[0], example.columns["answer"]) == (system("S"), 1)
    assert example.template_kwargs == {"effort": "low"}


OPENING = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Tea?\n\nAssistant:"
ASKING = turns("Hi", "Hello", "Tea?")
GOOD, BAD = reply("I say yes."), reply("I say no.")
TRANSCRIPTS = {"chosen": f"{OPENING} I say yes.", "rejected": f"{OPENING} I say no."}


def as_llama_factory(messages):
    return [
        {"role": turn["role"], "content": [{"type": "text", "value": turn["content"]}], "loss_weight": index % 2}
        for index, turn in enumerate(messages)
    ]


@pytest.mark.parametrize(
    "row",
    [
        TRANSCRIPTS,
        {name: text.strip() for name, text in TRANSCRIPTS.items()},
        TRANSCRIPTS | {"prompt": OPENING},
        TRANSCRIPTS | {"prompt": "Tea?"},
        {"prompt": OPENING, "chosen": " I say yes.", "rejected": " I say no."},
        {"prompt": f"{OPENING} I say", "chosen": " yes.", "rejected": " no."},
        {"prompt": "Hi", "chosen": ASKING + GOOD, "rejected": ASKING + BAD, "messages": ASKING + GOOD},
        {"chosen_messages": as_llama_factory(ASKING + GOOD), "rejected_messages": as_llama_factory(ASKING + BAD)},
        {"messages": ASKING + GOOD, "rejected_response": "I say no."},
        {"messages": ASKING + GOOD, "rejected_response": BAD},
        {"messages": ASKING + GOOD, "rejected_messages": ASKING + BAD},
        {"query": "Tea?", "history": [["Hi", "Hello"]], "response": "I say yes.", "rejected_response": "I say no."},
    ],
)
def test_pairs_in_each_format(row):
    prompt, *sides = read_pair([row])
    assert prompt == ASKING
    for side, expected in zip(sides, (GOOD, BAD), strict=True):
        assert side in (expected, reply([{"type": "text", "text": expected[0]["content"]}]))


def test_a_transcript_stays_text_without_a_chat_template():
    expected = (turns(f"{OPENING} I say"), reply(" yes."), reply(" no."))
    assert read_pair([TRANSCRIPTS], has_template=False) == expected
    assert read_pair([TRANSCRIPTS | {"prompt": OPENING}], chat_template=False) == expected


def test_a_transcript_as_a_prompt():
    example = read({"prompt": OPENING})
    assert (example.messages, example.prompt, example.plain) == (ASKING, OPENING, False)
    trained = read({"prompt": OPENING, "response": " I say yes."}, True).messages
    assert [turn for turn in trained if turn.get("weight") != 0] == GOOD


def test_a_finished_transcript_is_a_dialogue():
    assert read(TRANSCRIPTS, True, columns={"prompt": "chosen"}).messages == ASKING + GOOD
    example = read(TRANSCRIPTS, columns={"prompt": "chosen"})
    assert (example.prompt, example.columns["answer"]) == (ASKING, "I say yes.")


def test_the_shared_turns_of_a_pair_meet_its_prompt_column():
    row = {"task": "Tea?", "chosen": ASKING + GOOD, "rejected": ASKING + BAD}
    assert read_pair([row], columns={"prompt": "task"})[0] == ASKING
    row = row | {"prompt": "Coffee?"}
    with pytest.raises(RowError, match="'chosen' and 'prompt' could each be the prompt"):
        read_pair([row])
    assert read_pair([row], columns={"prompt": None})[0] == ASKING
    assert read_pair([row], columns={"prompt": "prompt"})[0] == turns("Coffee?")


def test_calls_in_the_sides_of_a_pair_from_arrow():
    def calling(**arguments):
        return [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}]}]

    prompt = [*turns("Go"), *calling(a=0), {"role": "tool", "content": "0"}]
    rows = [{"prompt": prompt, "chosen": calling(a=1), "rejected": calling(b=1)}]
    rows.append({"prompt": prompt, "chosen": calling(c=1), "rejected": calling(d=1)})
    _, *sides = read_pair(datasets.Dataset.from_list(rows))
    assert [side[0]["tool_calls"] for side in sides] == [
        [{"id": "call00002", "type": "function", "function": {"name": "f", "arguments": {key: 1}}}] for key in "ab"
    ]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (ASKED | {"chosen": "So.", "rejected": ASKING + BAD}, "do not begin alike"),
        ({"chosen": "So.", "rejected": "No."}, "it has no prompt"),
        (ASKED | {"chosen": reply([{"type": "image", "image": "a.png"}]), "rejected": BAD}, "media only in the turns"),
        (ASKED | {"chosen": [GOOD[0] | {"weight": 2}], "rejected": BAD}, "loss weight 2"),
        (ASKED | {"rejected_response": "No."}, "no chosen reply"),
        (DIALOGUE | {"rejected_response": "No.", "rejected_images": ["a.png"]}, "'rejected_images'"),
    ],
)
def test_a_pair_that_cannot_be_kept_whole_is_refused(row, reason):
    with pytest.raises(RowError, match=reason):
        read_pair([row])


def test_a_letter_for_choices_that_the_prompt_does_not_show_is_refused(llama):
    row = {"prompt": "Which is red?", "choices": ["grass", "blood"], "answer": "B"}
    with pytest.raises(UserError, match="row 1: its answer names one of the choices, which the prompt does not show"):
        dataset_of(llama, [row]).example(0)
    for changes in ({"answer": "blood"}, {"prompt": "Which is red? (A) grass (B) blood"}):
        assert dataset_of(llama, [row | changes]).example(0)


def test_a_class_label_is_the_index_of_an_option(llama):
    rows = datasets.Dataset.from_list([{"question": "2 + 4?", "choices": ["4", "2", "6", "0"], "answer": 2}])
    rows = rows.cast_column("answer", datasets.ClassLabel(names=list("ABCD")))
    assert dataset_of(llama, rows).example(0).columns["answer_is"] == "index"


def test_a_reasoning_column_that_may_be_a_category_is_refused_unless_it_is_named(llama):
    rows = [{"question": "?", "response": "4", "reasoning": "deductive"}]
    with pytest.raises(UserError, match="may be a label or the reply's reasoning"):
        dataset_of(llama, rows, supervised=True).example(0)
    named = dataset_of(llama, rows, supervised=True, columns={"reasoning": "reasoning"})
    assert named.example(0).messages[-1]["reasoning_content"] == "deductive"


@pytest.mark.parametrize(("answer", "other"), [("4", "-4"), ("5", "2.5")])
def test_answers_that_are_different_numbers_disagree(llama, answer, other):
    with pytest.raises(UserError, match="disagree"):
        dataset_of(llama, [{"question": "?", "answer": answer, "ground_truth": other}]).example(0)
