"""The files that `imbrex check --texts` reads."""

import json

import pytest
import torch
import transformers
from imbrex._cli.check.text_files import read_samples
from imbrex._cli.check.tokenizing import load_tokenizer, tokenised
from imbrex._cli.errors import UsageError

USER, ASSISTANT = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}


def texts_in(path, count, chat_template="{% for message in messages %}[{{ message.content }}]{% endfor %}"):
    tokenizer = transformers.ByT5Tokenizer(chat_template=chat_template)
    ids = tokenised(path, tokenizer, count, 99).typical["input_ids"]
    return sorted(tokenizer.batch_decode(ids, skip_special_tokens=True))


@pytest.mark.parametrize(
    ("name", "contents", "expected"),
    [
        ("a.txt", "\ufeffé one\r\n\r\ntwo\r\n", ["two", "é one"]),
        ("a.txt", "\n".join("abcdefgh"), list("abcdefgh")),
        ("a.txt", "a\nb", ["a", "a", "b", "b"]),
        ("a.CSV", '\ufeffid,text\r\n1,"one, and\r\nmore"\r\n2,two\r\n3,\r\n', ["one, and\nmore", "two"]),
        ("a.tsv", "prompt\tcompletion\none,\t two\n", ["one, two"]),
        ("a.json", json.dumps([{"text": "one"}, "two"], indent=2), ["one", "two"]),
        ("a.json", '{"text": "one"}\n\n{"prompt": "t", "completion": "wo"}\n', ["one", "two"]),
        ("a.jsonl", json.dumps({"messages": [USER, ASSISTANT]}), ["[a][b]"]),
        ("a.jsonl", json.dumps({"prompt": [USER], "completion": [ASSISTANT]}), ["[a][b]"]),
        ("a.ndjson", '\ufeff{"Text": "one"}\r\n \r\n{"text": "two"}\r\n', ["one", "two"]),
        ("a.json", json.dumps({"text": "one"}, indent=2), ["one"]),
        ("a.jsonl", json.dumps({"text": "one", "messages": [USER]}), ["[a]"]),
        ("a.txt", 'one \r"two', ['"two', "one"]),
        ("a.csv", "id;text\n1;one, two, three\n2;NA\n", ["NA", "one, two, three"]),
        ("a.csv", "id\ttext\n1\tone; two\n2\t007\n", ["007", "one; two"]),
        ("a.csv", '\n"Id";" TEXT "\n1;"one ""two"""\n', ['one "two"']),
        ("a.csv", 'id, text\n1, "one, two"\n  \n,\nid, text\n2, it\'s\n', ["it's", "one, two"]),
        ("a.csv", 'text\nGood, but late\n"one; two"\n', ["Good, but late", "one; two"]),
        ("a.csv", ",text,label\n0,one\n1,two,1\n", ["one", "two"]),
        ("a.csv", "messages,text\n3,one\n", ["one"]),
        ("a.csv", 'messages\n"[{""role"": ""user"", ""content"": ""a""}]"\n', ["[a]"]),
        ("a.tsv", 'name, first\ttext\n1\t"one\ntwo"\n2\tsix "inches\n', ["one\ntwo", 'six "inches']),
    ],
)
def test_the_batch_has_the_files_texts(name, contents, expected, tmp_path):
    (tmp_path / name).write_bytes(contents.encode())
    assert texts_in(tmp_path / name, len(expected)) == expected


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.txt", None, "No such file"),
        ("a.txt", b" \n", "has no text"),
        ("a.txt", "one".encode("utf-16"), "not text in UTF-8"),
        ("a.jsonl", b'{"text": "one"}\n\n{text}', "line 3 is not JSON"),
        ("a.jsonl", b'{"text": "one"}\n{"text": null}', "record 2 needs"),
        ("a.jsonl", b'{"instruction": "one"}', "instruction"),
        ("a.csv", b"sentence,label\none,1", "sentence"),
        ("a.txt", "one".encode("utf-16-le"), "NUL characters"),
        ("a.csv", b"My texts\nid,text\n1,one", "first line must name the columns.*My texts"),
        ("a.csv", b"text,label\none,1\nGood, but late,1", "line 3 has 3 cells"),
        ("a.csv", b"id,text\n1,one\nand more", "line 3 needs"),
        ("a.csv", b"text,Text\none,two", '"text" more than once'),
        ("a.csv", b"messages\n[{'role': 'user'}]", 'chat in "messages" of line 2 is not JSON'),
        ("a.tsv", b'id\ttext\n1\t"Wow\n2\ttwo\n', "line 2 starts with a quote"),
        ("a.tsv", b'id\ttext\n1\tone\n2\t"Wow" he said\n', "line 3 starts with a quote"),
        ("a.tsv", b'id\ttext\n1\t"Wow\n2\ttwo"\n', "quote on line 2 stays open"),
        ("a.json", b'{"text": ["one", "two"]}', "record 1 needs"),
        ("a.jsonl", b'{"messages": [{"from": "human", "value": "one"}]}', 'needs a "role"'),
        ("a.json", b"[1]", "record 1 needs"),
        ("a.jsonl", json.dumps({"messages": [USER]}).encode(), "no chat template"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(name, contents, message, tmp_path):
    if contents is not None:
        (tmp_path / name).write_bytes(contents)
    with pytest.raises(UsageError, match=message):
        texts_in(tmp_path / name, 2, chat_template=None)


@pytest.mark.parametrize("samples", [300, 5000])
def test_the_batches_stand_for_an_epoch(samples, tmp_path):
    lengths = torch.empty(samples).exponential_(1 / 12, generator=torch.Generator().manual_seed(0)).long() + 1
    lengths[-1] = 200
    (tmp_path / "a.txt").write_text("\n".join("a" * length for length in lengths.tolist()))
    found = tokenised(tmp_path / "a.txt", transformers.ByT5Tokenizer(), count=4, length=999)
    epoch, mask = lengths.view(-1, 4).double() + 1, found.typical["attention_mask"]  # Each text gets an end token.
    assert mask.shape[1] == pytest.approx(epoch.amax(1).mean().item(), rel=0.1)
    assert mask.sum().item() == pytest.approx(epoch.sum(1).mean().item(), rel=0.1)
    assert (found.longest["input_ids"].shape, found.samples) == ((4, 201), samples)


def test_a_cell_may_be_long(tmp_path):
    (tmp_path / "a.csv").write_text("id,text\n1," + "a" * 200_000)
    assert read_samples(tmp_path / "a.csv") == ["a" * 200_000]


def test_a_folder_with_no_tokenizer_is_refused(tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="--texts needs"):
        load_tokenizer(str(tmp_path))
