import json

import pytest

from shoal.services.evaluation.files import MOST_PROMPTS, read_prompts, read_squad
from shoal.services.infra.errors import ShoalError

RECORDS = [
    {"prompt": "Café\u2028au lait", "answer": 7},
    {"messages": [{"role": "user", "content": "The key is 4. What is it?"}], "keep": "key is 4"},
]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
SAVED = {
    "plain": LINES.encode(),
    "bom": LINES.encode("utf-8-sig"),
    "crlf": LINES.replace("\n", "\r\n").encode(),
    "blank lines": ("\n" + LINES.replace("\n", "\n \n")).encode(),
    "utf-16": LINES.replace("\n", "\r\n").encode("utf-16"),
    "joined files": LINES.replace("\n", "\n\ufeff").encode(),
    "array": json.dumps(RECORDS, indent=2).encode(),
}
ASKED = {"question": "Who?", "answers": [{"text": "Ada"}, {"text": "Lovelace"}]}
UNANSWERABLE = {"question": "Why?", "answers": []}


@pytest.mark.parametrize("name", ["prompts.jsonl", "prompts.txt"])
@pytest.mark.parametrize("form", SAVED)
def test_prompts_read_the_same_however_they_were_saved(tmp_path, form, name):
    (tmp_path / name).write_bytes(SAVED[form])
    first, second = read_prompts([tmp_path / name])
    assert (first.text, first.answers) == ("Café\u2028au lait", ["7"])
    assert (second.turns, second.keep) == ([("user", "The key is 4. What is it?")], ["key is 4"])


def test_a_text_file_is_one_prompt(tmp_path):
    (tmp_path / "a.txt").write_text("[1] One\r\n\r\nTwo\r\n", "utf-16", newline="")
    assert [prompt.text for prompt in read_prompts([tmp_path / "a.txt"])] == ["[1] One\n\nTwo"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "open"', "not JSON"),
        ('{"prompt": "open', "not JSON"),
        ('{"promt": "a"}', "did you mean prompt"),
        ('{"prompt": 5}', "prompt must be text"),
        ('{"prompt": "\\ud800"}', "prompt must be text"),
        ('{"messages": ["hello"]}', "messages must be a list"),
        ('{"messages": [{"role": "User", "content": "a"}]}', "unknown role 'User'"),
        ('{"prompt": "a", "answer": {}}', "answer must be text"),
        ("[" * 100_000, "too deep"),
    ],
    ids=lambda value: value[:24],
)
def test_a_broken_record_is_named_with_its_line(tmp_path, line, cause):
    (tmp_path / "a.jsonl").write_text(f"{LINES}\n{line}\n{LINES}")
    with pytest.raises(ShoalError, match=rf"a\.jsonl, line 4: .*{cause}"):
        read_prompts([tmp_path / "a.jsonl"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" \n", "has no prompt"),
        ('["a", "b"', "must end with"),
        ('"a"\n' * (MOST_PROMPTS + 1), "at most"),
    ],
    ids=["empty", "cut short", "too many"],
)
def test_a_file_that_cannot_be_used(tmp_path, text, cause):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(ShoalError, match=cause):
        read_prompts([tmp_path / "a.json"])


def test_a_prompt_must_fit_and_hold_what_it_keeps(tmp_path, tokenizer):
    records = [{"prompt": "word " * 500}, {"prompt": "one two", "keep": "three"}]
    (tmp_path / "a.json").write_text("\n".join(map(json.dumps, records)))
    long, lacking = read_prompts([tmp_path / "a.json"])
    with pytest.raises(ShoalError, match="line 1: the prompt is over the limit of 448 tokens"):
        long.question(tokenizer, 512, render=None)
    with pytest.raises(ShoalError, match="line 2: keep has text that is not in the prompt"):
        lacking.question(tokenizer, 512, render=None)


@pytest.mark.parametrize(
    "record",
    [
        {"data": [{"paragraphs": [{"context": "By Ada.", "qas": [ASKED, UNANSWERABLE]}]}]},
        {"context": "By Ada.", "question": "Who?", "answers": {"text": ["Ada", "Lovelace"]}},
    ],
)
def test_squad_as_published_and_as_the_hub_exports_it(tmp_path, record):
    (tmp_path / "a.json").write_text(json.dumps(record, indent=1), "utf-16")
    [passage] = read_squad(tmp_path / "a.json")
    assert (passage.text, passage.questions) == ("By Ada.", [("Who?", ["Ada", "Lovelace"])])


def test_another_format_is_not_taken_for_squad(tmp_path):
    (tmp_path / "a.json").write_text(LINES)
    with pytest.raises(ShoalError, match="line 1: not in SQuAD's format: 'data' is missing"):
        read_squad(tmp_path / "a.json")


def test_a_logged_conversation_is_read_as_the_gateway_reads_it(tmp_path):
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]},
    ]
    (tmp_path / "a.json").write_text(json.dumps({"messages": messages, "model": "any"}))
    [prompt] = read_prompts([tmp_path / "a.json"])
    assert prompt.turns == [("system", "Be brief."), ("assistant", "")]


def test_a_broken_squad_question_is_named(tmp_path):
    asked = [ASKED, {"id": "q2", "question": None, "answers": []}]
    (tmp_path / "a.json").write_text(json.dumps({"paragraphs": [{"context": "A", "qas": asked}]}))
    with pytest.raises(ShoalError, match="the question 'q2'"):
        read_squad(tmp_path / "a.json")
