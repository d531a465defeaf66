"""Messages, tool calls and tool descriptions from every source come out in one form."""

import copy
import json
import random
import re
from pathlib import Path

import datasets
import pytest

from lightrft_like.config import DataConfig
from lightrft_like.data.files.sources import open_object
from lightrft_like.data.layouts.rows import Layouts
from lightrft_like.data.types import RowError


def read(row, supervised=True, kinds=()):
    return Layouts(DataConfig(), supervised, kinds).example(row, Path("/data"))


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(call_id, name, **arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def typed(role, weight, *parts):
    return say(role, [{"type": kind, "value": value} for kind, value in parts], loss_weight=weight)


ASK, DONE = say("user", "Rain?"), say("assistant", "Dry.")
OSLO, ROME = ({"name": "rain", "arguments": {"city": city}} for city in ("Oslo", "Rome"))
OSLO_AS_TEXT = {"name": "rain", "arguments": '{"city": "Oslo"}'}
RAIN = {"name": "rain", "description": "Rainfall.", "parameters": {"type": "object", "properties": {"city": {}}}}


@pytest.mark.parametrize(
    "turns",
    [
        [say("assistant", None, tool_calls=[{"type": "function", "function": OSLO_AS_TEXT}]), say("tool", "0")],
        [say("assistant", None, function_call=OSLO_AS_TEXT, refusal=None), say("function", "0", name="rain")],
        [{"role": "assistant", "tool_calls": json.dumps([OSLO])}, say("ipython", 0)],
        [say("assistant", "", tool_calls=[{"name": "rain", "parameters": "{'city': 'Oslo'}"}]), say("tool", "0")],
        [{"from": "function_call", "value": json.dumps(OSLO)}, {"from": "observation", "value": "0"}],
        [{"from": "function_call", "value": f"<tool_call>\n{json.dumps(OSLO)}\n</tool_call>"}, say("tool", "0")],
        [say("tool_call", json.dumps(OSLO_AS_TEXT)), say("tool_response", "0")],
        [typed("assistant", 1.0, ("tool_call", json.dumps(OSLO))), typed("tool", 0.0, ("text", "0"))],
    ],
)
def test_one_call_in_each_format(turns):
    expected = [
        ASK,
        say("assistant", "", tool_calls=[call("call00001", "rain", city="Oslo")]),
        say("tool", "0", tool_call_id="call00001", name="rain"),
        DONE,
    ]
    row = {"messages": [ASK, *turns, DONE]}
    untouched = copy.deepcopy(row)
    assert read(row).messages == expected
    assert read({"messages": json.dumps(row["messages"])}).messages == expected
    assert row == untouched


@pytest.mark.parametrize(
    "turns",
    [
        [say("tool_call", json.dumps(OSLO)), say("tool_call", json.dumps(ROME)), say("tool", "0"), say("tool", "7")],
        [say("function_call", json.dumps([OSLO, ROME])), say("observation", "[0, 7]")],
        [say("function_call", json.dumps([OSLO, ROME])), say("observation", "0"), say("observation", "7")],
    ],
)
def test_parallel_calls_join_the_words_before_them(turns):
    calls = [call("call00001", "rain", city="Oslo"), call("call00002", "rain", city="Rome")]
    assert read({"messages": [ASK, say("assistant", "Checking."), *turns, DONE]}).messages[1:-1] == [
        say("assistant", "Checking.", tool_calls=calls),
        say("tool", "0", tool_call_id="call00001", name="rain"),
        say("tool", "7", tool_call_id="call00002", name="rain"),
    ]


def test_results_find_their_calls_by_id_or_name_in_any_order():
    calls = [call("a", "rain"), call("b", "wind"), call(None, "snow"), call(None, "hail")]
    results = [{"tool_call_id": "b"}, {"name": "hail"}, {"tool_call_id": "own"}, {}]
    turns = [ASK, say("assistant", "", tool_calls=calls), *(say("tool", "x", **keys) for keys in results), DONE]
    messages = read({"messages": turns}).messages
    assert [made["id"] for made in messages[1]["tool_calls"]] == ["a", "b", "own", "call00002"]
    answered = [(turn["tool_call_id"], turn["name"]) for turn in messages[2:-1]]
    assert answered == [("b", "wind"), ("call00002", "hail"), ("own", "snow"), ("a", "rain")]


def test_ids_are_distinct_across_prompt_and_completion():
    calling = say("assistant", "", tool_calls=[OSLO])
    messages = read({"prompt": [ASK, calling, say("tool", {"mm": "ø"})], "completion": [calling]}).messages
    ids = [made["id"] for turn in messages for made in turn.get("tool_calls", ())]
    assert len(set(ids)) == 2 and all(re.fullmatch("[A-Za-z0-9]{9}", own) for own in ids)
    assert messages[2]["content"] == '{"mm": "ø"}'


@pytest.mark.parametrize(
    "turn",
    [
        say("assistant", "Dry.", reasoning_content="Hm."),
        say("assistant", "Dry.", reasoning="Hm.", reasoning_content="Hm.", tool_calls=[]),
        say("assistant", "Dry.", thinking="Hm.", reasoning=""),
        say("assistant", None, refusal="Dry.", thinking="Hm."),
        say("assistant", [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Dry."}]),
        typed("assistant", 1.0, ("reasoning", "Hm."), ("text", "Dry.")),
    ],
)
def test_reasoning(turn):
    assert read({"messages": [ASK, turn]}).messages[1] == DONE | {"reasoning_content": "Hm."}


def test_inline_thinking_stays_in_the_content():
    turn = read({"messages": [ASK, say("function_call", f"<think>Hm.</think>\n{json.dumps(OSLO)}")]}).messages[1]
    assert turn == say("assistant", "<think>Hm.</think>", tool_calls=[call("call00001", "rain", city="Oslo")])


@pytest.mark.parametrize("key", ["weight", "loss", "loss_weight", "train"])
@pytest.mark.parametrize(("off", "on"), [(0, 1), (False, True), (0.0, 1.0), ("false", "True")])
def test_turns_that_are_not_trained(key, off, on):
    messages = read({"messages": [ASK, DONE | {key: off}, ASK, DONE | {key: on}]}).messages
    assert [turn.get("weight", 1) for turn in messages[1::2]] == [0, 1]
    assert all(turn.keys() <= {"role", "content", "weight"} for turn in messages)


def test_llama_factory_media_parts_and_swift_exchanges():
    example = read({"messages": [typed("user", 0, ("image_url", "a.png"), ("text", "Rain?")), DONE]}, kinds=["image"])
    assert example.messages[0] == say("user", [{"type": "image", "image": ""}, {"type": "text", "text": "Rain?"}])
    assert [media.source for media in example.media] == [Path("/data/a.png")]
    assert read({"conversation": [{"assistant": "Dry.", "human": "Rain?"}] * 2}).messages == [ASK, DONE] * 2


@pytest.mark.parametrize(
    ("turns", "reason"),
    [
        ([DONE | {"loss_weight": 0.5}], "loss weight 0.5"),
        ([DONE | {"weight": 1, "loss": False}], "loss weights that differ"),
        ([DONE | {"loss": "maybe"}], "'loss' must be 0, 1"),
        ([DONE | {"loss": False}, say("tool_call", json.dumps(OSLO))], "different loss weights"),
        ([DONE | {"thinking": "A", "reasoning": "B"}], "two reasonings"),
        ([DONE | {"refusal": "No."}], "both a content and a 'refusal'"),
        ([DONE | {"function_calls": "rain()"}], "'function_calls', which would not reach the model"),
        ([ASK | {"images": ["a.png"]}, DONE], "'images', which would not reach the model"),
        ([DONE | {"channel": "analysis"}], "reasoning in a form that is not read"),
        ([ASK | {"thinking": "Hm."}, DONE], "only the assistant's turns"),
        ([say("assistant", None)], "has no content"),
        ([say("function_call", "rain(Oslo)")], "must be an object with a name"),
        ([say("function_call", '{"name": "rain", "params": {"a": 1}}')], "has 'params'"),
        ([DONE | {"tool_calls": [{"name": "rain", "arguments": '{"city": '}]}], "must be a JSON object"),
        ([DONE | {"tool_calls": [call("a", "rain")]}, say("tool", "0", tool_call_id="b"), DONE], "the id 'b'"),
        ([typed("assistant", 1, ("tool_call", json.dumps(OSLO)), ("text", "Dry."))], "text after a tool call"),
        ([typed("assistant", 1, ("text", "Dry."), ("reasoning", "Hm."))], "reasoning after its text"),
        ([typed("assistant", 1, ("file", "a.pdf"))], "unknown message part"),
    ],
)
def test_what_cannot_be_kept_is_refused(turns, reason):
    with pytest.raises(RowError, match=re.escape(reason)):
        read({"messages": [ASK, *turns]})


@pytest.mark.parametrize(
    "columns",
    [
        {"tools": [{"type": "function", "function": RAIN}]},
        {"tools": [RAIN]},
        {"tools": RAIN},
        {"tools": json.dumps([RAIN])},
        {"tools": [json.dumps(RAIN)]},
        {"functions": [RAIN]},
        {"tools": [{"type": "function", **RAIN}]},
        {"tools": [RAIN | {"parameters": json.dumps(RAIN["parameters"])}]},
        {"tools": [{"name": "rain", "description": "Rainfall.", "input_schema": RAIN["parameters"]}]},
        {"tools": [RAIN | {"parameters": {"type": "object", "properties": {"city": {}, "other": None}}}]},
    ],
)
def test_tool_descriptions(columns):
    assert read({"messages": [ASK, DONE], **columns}).tools == [{"type": "function", "function": RAIN}]


def test_a_python_function_describes_itself():
    def rain(city: str):
        """Rainfall.

        Args:
            city: Where.
        """

    (tool,) = read({"messages": [ASK, DONE], "tools": [rain]}).tools
    assert tool["function"]["parameters"]["properties"] == {"city": {"type": "string", "description": "Where."}}


def random_row(rng):
    """Its keys vary from row to row at every depth, so Arrow pads all of them."""
    values = {"a": 1, "b": "x", "c": {rng.choice("de"): True}, "f": [{rng.choice("gh"): 2}]}
    arguments = {key: value for key, value in values.items() if rng.random() < 0.5}
    schema = {"type": "object", "properties": {key: {rng.choice(["type", "title"]): "string"} for key in arguments}}
    turn = say("assistant", "", tool_calls=[{"function": {"name": "f", "arguments": arguments}}])
    turn |= rng.choice([{}, {"thinking": "Hm."}, {"loss": False}])
    return {
        "messages": [ASK, turn, say("tool", "0"), DONE],
        "tools": [{"name": "f", "parameters": schema}],
        "chat_template_kwargs": rng.choice([{"enable_thinking": False}, {"effort": "low"}, {"own": arguments}]),
    }


def test_arrow_rows_equal_the_rows_that_they_were_made_from(tmp_path):
    rng = random.Random(0)
    rows = [random_row(rng) for _ in range(40)]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "a.parquet")
    stored = datasets.Dataset.from_parquet(str(tmp_path / "a.parquet"), cache_dir=str(tmp_path))
    assert None in stored[0]["messages"][0].values()
    table, frame = open_object(stored, "train", "data"), open_object(stored.to_pandas(), "train", "data")
    for index, row in enumerate(rows):
        padded, clean = read(table.row(index)), read(row)
        assert (padded.messages, padded.tools) == (clean.messages, clean.tools)
        assert padded.template_kwargs == row["chat_template_kwargs"]
        assert read(frame.row(index)).messages == clean.messages


def test_a_null_that_was_written_stays():
    row = {"messages": [ASK, say("assistant", "", tool_calls=[call("a", "rain", z=None, city="Oslo")])]}
    exact = datasets.Dataset.from_list([row], features=datasets.Features(messages=datasets.List(datasets.Json())))
    for given in (row, open_object(exact, "train", "data").row(0)):
        arguments = read(given).messages[1]["tool_calls"][0]["function"]["arguments"]
        assert list(arguments.items()) == [("z", None), ("city", "Oslo")]
