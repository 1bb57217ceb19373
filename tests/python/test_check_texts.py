"""The files that `imbrex check --texts` reads."""

import json

import pytest
import transformers
from imbrex._cli.errors import UsageError
from imbrex._cli.texts import load_tokenizer, tokenised

USER, ASSISTANT = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}


def texts_in(path, count, chat_template="{% for message in messages %}[{{ message.content }}]{% endfor %}"):
    tokenizer = transformers.ByT5Tokenizer(chat_template=chat_template)
    return sorted(tokenizer.batch_decode(tokenised(path, tokenizer, count, 99)["input_ids"], skip_special_tokens=True))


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
        ("a.json", b"[1]", "record 1 needs"),
        ("a.jsonl", json.dumps({"messages": [USER]}).encode(), "no chat template"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(name, contents, message, tmp_path):
    if contents is not None:
        (tmp_path / name).write_bytes(contents)
    with pytest.raises(UsageError, match=message):
        texts_in(tmp_path / name, 2, chat_template=None)


def test_a_folder_with_no_tokenizer_is_refused(tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="--texts needs"):
        load_tokenizer(str(tmp_path))
