"""Files as people save them give the same examples as clean ones, or a message that names the cause."""

import gzip
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import qlora_kit
from qlora_kit import UserError
from qlora_kit.data.reading.lines import MAX_ROW

import tiny

ROWS = [("NA", "None"), ("007", "1.10"), ('a, "b"; café', "two\nlines")]
DICTS = [{"prompt": prompt, "completion": completion} for prompt, completion in ROWS]
CSV = 'prompt,completion\nNA,None\n007,1.10\n"a, ""b""; café","two\nlines"\n'
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in DICTS)
EXPECTED = [f"<|im_start|>user\n{p}<|im_end|>\n<|im_start|>assistant\n{c}<|im_end|>\n" for p, c in ROWS]


@pytest.fixture
def texts(config, tmp_path):
    def read(source, content=None, *overrides):
        if content is not None:
            (tmp_path / source).write_bytes(content.encode() if isinstance(content, str) else content)
        config["data"]["train"] = str(tmp_path / source) if isinstance(source, str) else source
        inspection = qlora_kit.inspect(config, *overrides)
        return [inspection.setup.chat.tokenizer.decode(example["input_ids"]) for example in inspection.examples()]

    return read


def with_delimiter(delimiter):
    return CSV.replace(",", delimiter).replace(f"a{delimiter}", "a,")


SAVED = {
    "clean.csv": CSV,
    "bom-crlf.CSV": "\ufeff" + CSV.replace("\n", "\r\n"),
    "semicolons.csv": "sep=;\n" + with_delimiter(";"),
    "tabs.tsv": with_delimiter("\t"),
    "headers.csv": CSV.replace("prompt,completion", " Prompt , COMPLETION"),
    "spaced.csv": 'prompt, completion\nNA, None\n007, 1.10\n"a, ""b""; café", "two\nlines"\n',
    "title.csv": "Support answers, March\n,\n\n" + CSV.replace("007", "\n,\n007") + "\n\n",
    "spare-columns.csv": CSV.replace("completion\n", "completion,,\n").replace("None", "None,,"),
    "clean.jsonl": LINES,
    "bom-blank.jsonl": "\ufeff\r\n" + LINES.replace("}\n", "}\r\n\r\n"),
    "lines.json": LINES,
    "array.json": json.dumps(DICTS, indent=2),
    "wrapped.json": json.dumps({"data": DICTS}, indent=2),
    "zipped.jsonl.gz": gzip.compress(LINES.encode()),
    "zipped.csv.zst": pa.compress(CSV.encode(), "zstd", asbytes=True),
    "minified.json": json.dumps({"version": 2, "data": DICTS}),
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in DICTS),
    "joined.csv": "\ufeff" + CSV.replace("007", "\ufeffprompt,completion\n007"),
    "joined.jsonl": "".join("\ufeff" + line for line in LINES.splitlines(keepends=True)),
    "number.jsonl": LINES.replace('"1.10"', "1.10"),
    "number.json": json.dumps(DICTS).replace('"1.10"', "1.10"),
    "qa.jsonl": LINES.replace("prompt", "Question").replace("completion", "answer"),
    "io.jsonl": LINES.replace("prompt", "input").replace("completion", "output"),
}


@pytest.mark.parametrize("name", SAVED)
def test_the_same_examples(texts, name):
    assert texts(name, SAVED[name]) == EXPECTED


def test_a_quote_is_text_in_a_tsv_file_that_quotes_nothing(marked):
    assert marked("a.tsv", 'prompt\tcompletion\n"Hi" I said\ta\n"open\tb\n') == [
        'U:"Hi" I said¶A:⟦a¶⟧',
        'U:"open¶A:⟦b¶⟧',
    ]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_refused_until_it_is_named(texts, encoding):
    with pytest.raises(UserError, match="encoding"):
        texts("a.csv", CSV.encode(encoding))
    assert texts("a.csv", None, f"data.train.encoding={encoding}") == EXPECTED


def test_whole_emoji_on_one_long_line_are_not_taken_for_halves(marked):
    rows = [{"prompt": "😀" * 30 + "\\ud83d" + "x" * (n % 7), "completion": "a"} for n in range(4000)]
    assert marked("one-line.json", json.dumps(rows)) == [f"U:{row['prompt']}¶A:⟦a¶⟧" for row in rows]


def test_other_sources(texts, tmp_path, monkeypatch):
    pq.write_table(pa.Table.from_pylist(DICTS), tmp_path / "a.parquet")
    dataset = datasets.Dataset.from_list(DICTS)
    dataset.save_to_disk(tmp_path / "saved")
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/README.md").write_text("not data")
    for index, row in enumerate(DICTS):
        tiny.write_jsonl(tmp_path / f"folder/{index}.jsonl", [row])
    for source in ("a.parquet", "saved", "folder", "folder/*.jsonl", DICTS, dataset):
        assert texts(source) == EXPECTED
    asked = []
    monkeypatch.setattr(datasets, "load_dataset", lambda *args, **options: asked.append((args, options)) or dataset)
    assert texts({"path": "some/set", "subset": "en", "split": "test", "revision": "v2"}) == EXPECTED
    assert asked == [(("some/set", "en"), {"split": "test", "revision": "v2"})]


def test_class_labels_are_their_names(texts):
    features = datasets.Features(
        {"prompt": datasets.Value("string"), "completion": datasets.ClassLabel(names=["a", "None"])}
    )
    assert texts(datasets.Dataset.from_list([{"prompt": "NA", "completion": 1}], features)) == EXPECTED[:1]


def test_shapes_agree(texts):
    system = {"role": "system", "content": "S"}
    chat = [system, {"role": "user", "content": "do\n\nthis"}, {"role": "assistant", "content": "A"}]
    parts = [{"type": "text", "text": "do\n\n"}, {"type": "text", "text": "this"}]
    rows = [
        {"messages": chat},
        {"messages": json.dumps(chat), "system": "S"},
        {"messages": [system, {"role": "user", "content": parts}, chat[2]]},
        {"conversations": [{"from": "human", "value": "do\n\nthis"}, {"from": "gpt", "value": "A"}], "system": "S"},
        {"instruction": "do", "input": "this", "output": "A"},
        {"instruction": "do", "context": "this", "response": "A"},
        {"prompt": chat[:2], "completion": chat[2:]},
    ]
    expected = tiny.make_tokenizer().apply_chat_template(chat, tokenize=False)
    assert texts(rows, None, "data.system=S") == [expected] * len(rows)
    assert texts([{"Q": "do\n\nthis", "a": "A"}], None, "data.system=S", "data.columns={prompt: q, completion: a}") == [
        expected
    ]


def call_row(name, arguments, legacy=False):
    function = {"name": name, "arguments": arguments}
    call = {"function_call": function} if legacy else {"tool_calls": [{"type": "function", "function": function}]}
    return {"messages": [{"role": "user", "content": "go"}, {"role": "assistant", "content": None, **call}]}


def test_tool_calls_keep_their_own_arguments_in_any_form(texts, tmp_path):
    calls = [("f", {"city": "Oslo"}), ("g", {"n": 2})]
    expected = texts([call_row(*call) for call in calls])
    assert '{"name": "g", "arguments": {"n": 2}}' in expected[1]
    pq.write_table(pa.Table.from_pylist([call_row(*call) for call in calls]), tmp_path / "a.parquet")
    assert texts("a.parquet") == expected
    assert texts(datasets.Dataset.from_list([call_row(*call) for call in calls])) == expected
    assert texts([call_row(name, json.dumps(arguments, indent=1)) for name, arguments in calls]) == expected
    assert texts([call_row(*call, legacy=True) for call in calls]) == expected
    turns = [
        [{"from": "human", "value": "go"}, {"from": "function_call", "value": json.dumps({"name": n, "arguments": a})}]
        for n, a in calls
    ]
    assert texts([{"conversations": conversation} for conversation in turns]) == expected


BAD = {
    "broken.jsonl": (LINES + '{"prompt": \n', "line 4: not valid JSON"),
    "null.jsonl": (
        "\n" + LINES + '{"prompt": "a", "completion": null}',
        r"row 4 \(line 5\): 'completion' has no value",
    ),
    "missing.jsonl": (LINES + '{"prompt": "a"}', "row 4: the columns match no known shape"),
    "repeated.jsonl": ('{"text": "a", "text": "b"}', "line 1: the key 'text' is repeated"),
    "nested.jsonl": ('{"instruction": "a", "instances": []}', "found: instruction, instances.*accepted: messages"),
    "role.jsonl": ('{"messages": [{"role": "usr", "content": "a"}]}', "row 1: message 1 has the unknown role 'usr'"),
    "image.jsonl": ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "only text"),
    "half-emoji.jsonl": ('{"text": "\\ud83d"}', "row 1: .*surrogates"),
    "half-emoji.json": ('[{"text": "a \\ud83d b"}]', "line 1: .ud83d is half of a character"),
    "deep.jsonl": ('{"text": ' + "[" * 100_000, "line 1: its nesting is over the limit"),
    "deep-answer.jsonl": ('{"prompt": "a", "completion": ' + "[" * 99 + "]" * 99 + "}", "row 1: the nesting"),
    "huge.jsonl": ('{"text": "' + "a" * MAX_ROW + '"}', "line 1: it is over the limit"),
    "commas.csv": (CSV + "one, two,three\n", "line 6: it has 3 cells"),
    "short.csv": (CSV + "one\n", "line 6: it has 1 cells"),
    "quote.csv": (CSV + '"open,a\nb,c\n', "line 6: .*double quotes"),
    "stray.csv": ('prompt,completion\na,"5 inch\nb,c\nd,a 6"\n', "line 2: a double quote here is not closed"),
    "cell-like-a-header.csv": ("text,label\ntext,spam\nhello,ham\n", "unclear what to learn"),
    "escapes.jsonl": ('{"\\u001b[2J": 1}', r"found: \\x1b\[2J"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-12], "Can't read"),
    "garbled.jsonl.gz": (gzip.compress(LINES.encode())[:12] + b"garbled" * 9, "Can't read"),
    "broken.json": (json.dumps(DICTS, indent=2).replace('"007",', '"007"'), "line 8: not valid JSON"),
    "twice.csv": ("prompt,completion,Prompt\na,b,c\n", "two columns are named 'prompt'"),
    "same-twice.csv": ("prompt,completion,prompt\na,b,c\n", "two columns are named 'prompt'"),
    "labelled.csv": ("text,category\na,b\n", "prompt: text, completion: category"),
    "unknown.csv": ("Title\nfoo;bar\na;b\n", "line 2: .*found: foo, bar"),
    "empty.jsonl": ("\n", "has no rows"),
    "sheet.xlsx": ("PK", "no Excel workbook"),
    "old-sheet.xls": ("PK", "can't read '.xls'"),
    "cut.parquet": ("PAR1", "Can't read"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_with_its_row_and_cause(texts, name):
    with pytest.raises(UserError, match=BAD[name][1]) as refusal:
        texts(name, BAD[name][0])
    assert name in str(refusal.value)
