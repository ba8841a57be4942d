"""What `--data` reads, and the tokens and batches that come of it."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import re
import unicodedata
import zipfile

import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast

from roost._common.errors import InputError
from roost.ft import ShareKey
from roost.train._dataset.cache import TokenCache
from roost.train._dataset.encoding import write_tokens
from roost.train._dataset.files import find_data
from roost.train._dataset.readers.records import MAX_RECORD_CHARACTERS
from roost.train._dataset.tokenizers import load_tokenizer
from roost.train._training.batches import Batches, shuffled

TEXT = "Größe: 5 €\n\n日本語 text\n"
TEXTS = [TEXT, "a\u2028b \N{GRINNING FACE}", ' "a", b;\tc|']
LINES = "".join(json.dumps({"id": [1], "text": each}, ensure_ascii=False) + "\n" for each in TEXTS)
EXPECTED = [token for text in TEXTS for token in (*text.encode(), 257)]


def tokens_of(*paths, field="text", tokenizer=None):
    output = io.BytesIO()
    files = find_data(tuple(map(str, paths))).train
    corpus = write_tokens(files, field, tokenizer or load_tokenizer(None), output)
    return list(memoryview(output.getvalue()).cast("H")), corpus


def zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


def parquet(kind=None, **columns):
    table = pyarrow.table({name: pyarrow.array(values, kind) for name, values in columns.items()})
    pyarrow.parquet.write_table(table, file := io.BytesIO(), row_group_size=2)
    return file.getvalue()


def arrow(new_writer):
    table = pyarrow.table({"id": [1, 2, 3], "text": TEXTS})
    with new_writer(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    return file.getvalue()


def table(delimiter=",", rows=None):
    rows = rows or [("id", "text"), *enumerate(TEXTS)]
    csv.writer(file := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(rows)
    return file.getvalue()


def zipped(**files):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for suffix, data in files.items():
            archive.writestr(f"a.{suffix}", data)
    return file.getvalue()


SAVINGS = {
    "plain": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 BE": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "accents apart": lambda text: unicodedata.normalize("NFD", text).encode(),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "blank lines": lambda text: f"\n \t\n{text}\n\n".encode(),
}
COMPRESSORS = {
    "gz": gzip.compress,
    "zst": zstd,
    "bz2": bz2.compress,
    "XZ": lzma.compress,
    "lz4": lambda data: pyarrow.compress(data, "lz4", asbytes=True),
}


@pytest.mark.parametrize("save", SAVINGS.values(), ids=SAVINGS)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, save):
    (tmp_path / "my nötes [1]").write_bytes(save(TEXT))
    assert tokens_of(tmp_path / "my nötes [1]")[0] == [*TEXT.encode(), 257]
    array = json.dumps([{"text": each} for each in TEXTS], indent=2, ensure_ascii=False)
    for name, text in {"A.JSONL": LINES, "a.json": array, "a.csv": table(";")}.items():
        (tmp_path / name).write_bytes(save(text))
        assert tokens_of(tmp_path / name)[0] == EXPECTED


@pytest.mark.parametrize("ending", COMPRESSORS)
def test_a_packed_file_is_read_whole_or_refused(tmp_path, ending):
    data, pack, file = table().encode("utf-16"), COMPRESSORS[ending], tmp_path / f"a.csv.{ending}"
    file.write_bytes(pack(data[:9]) + pack(data[9:]))
    assert tokens_of(file)[0] == EXPECTED
    for broken in (pack(data)[:-5], data):
        file.write_bytes(broken)
        with pytest.raises(InputError, match="is damaged, cut short or not"):
            tokens_of(file)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", LINES.replace('"text":', '" Text":').replace("\n", "\n\n\ufeff").encode()),
        ("a.json", "\n".join(json.dumps({"TEXT": 1, "text": each}) for each in TEXTS).encode()),
        ("a.parquet", parquet(text=["\ufeff" + each.replace("\n", "\r\n") for each in TEXTS])),
        ("a.parquet", parquet(id=[1, 2, 3], Text=TEXTS)),
        ("a.parquet", parquet(pyarrow.large_binary(), text=[each.encode() for each in TEXTS])),
        ("a.parquet", parquet(pyarrow.dictionary(pyarrow.int8(), pyarrow.string()), text=TEXTS)),
        ("a.json", json.dumps(TEXTS).encode()),
        ("a.json", "".join(json.dumps({"text": each}, indent=1) for each in TEXTS).encode()),
        ("a.arrow", arrow(pyarrow.ipc.new_stream)),
        ("a.feather", arrow(pyarrow.ipc.new_file)),
        ("a.tsv", table("\t").encode()),
        ("a.csv", f"sep=|\n{table('|')}".encode()),
        ("a.csv", f"\n,\n{table()},\n\ufeffid,text\n".encode()),
        ("a.csv", table(";", [["Text"], *zip(TEXTS)]).encode()),
        ("a.csv.zip", zipped(csv=table())),
        ("a.csv", table(";").replace("id", "price, net").encode()),
        ("a.csv", table(";").replace("id;text", "w,h;Text").encode()),
        ("a.jsonl", LINES.replace("[1]", "NaN").encode()),
    ],
    ids=range(18),
)
def test_all_formats_give_the_same_tokens(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert tokens_of(tmp_path / name)[0] == EXPECTED


BROKEN = [
    ("a.txt", b"version https://git-lfs.github.com/spec/v1\nsize 9\n", "git lfs pull"),
    ("a.tsv", b'id\ttext\n1\t"a\n2\tb\n3\tc"\n', "swallows the rows below"),
    ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3, is not JSON: Unterminated string"),
    ("a.jsonl", b'{"text": "a\n{"text": "b"}', "line 1, is not JSON: Unterminated string"),
    ("a.jsonl", b'{"texts": "a"}', "line 1, has no key 'text'.*--text-field texts"),
    ("a.jsonl", b'{"text": "a", "text": "b"}', "line 1, has both 'text' and 'text'"),
    ("a.jsonl", b'{"Text": "a", "TEXT": "b"}', "line 1, has both 'Text' and 'TEXT'"),
    ("a.jsonl", b'{"text": ["a"]}', "line 1, has a list in 'text'"),
    ("a.jsonl", b'{"text": NaN}', "line 1, has a number in 'text'"),
    ("a.jsonl", rb'{"text": "\ud83d"}', "line 1, has half of a surrogate pair"),
    ("a.jsonl", b'{"text": "a"}\n{"text": "\xe9"}', "line 2, is not UTF-8"),
    ("train.bin", bytes([198, 0, 74, 23, 25, 0]), "line 1, has a NUL byte"),
    ("a.txt", TEXT.encode("utf-32"), "line 1, has a NUL byte"),
    ("a.txt", TEXT.encode("utf-16")[:-1], "line 1 or later, is not text in utf-16"),
    ("part-0", b'{"text": "a"}\n', "has records.*jsonl"),
    ("a.txt", table("\t").encode("utf-16"), "has records.*csv"),
    ("a.csv", b"id,text", "is empty"),
    ("a.csv", b"id;body\n1;a", "line 1, has no column 'text', but 'id', 'body'"),
    ("a.csv", b"kind,body\ntext,a\ntext,b", "line 1, has no column 'text', but 'kind'"),
    ("a.csv", b'id,text\n1,"a\nb"\n2,c,d', "line 4, has 3 cells, and the header 2"),
    ("a.csv", b"text,id\na\nb,1", "line 2, has 1 cell,"),
    ("a.csv", b'id,text\n1,"a\n2,b', "line 2, is cut short or wrongly quoted"),
    ("a.csv", b"id,text\n1,\xe9", "line 2, is not UTF-8"),
    ("a.zip", zipped(csv=table()), "is an archive"),
    ("a.csv.zip", zipped(csv=table(), tsv=table()), "is an archive"),
    ("a.arrow", arrow(pyarrow.ipc.new_stream)[:-20], "row 3 or later, is not readable Arrow"),
    ("a.jsonl", b"words", "line 1, is no JSON object"),
    ("a.json", b'[{"text": "a"},\n', "record 2, is cut short"),
    ("a.json", b'[{"text": "a", "text": "b"}]', "record 1, has both 'text' and 'text'"),
    ("a.json", rb'["\ud83d"]', "has half of a surrogate pair"),
    ("a.json", rb'["\ude00"]', "record 1, is cut short or not strict"),
    ("a.json.zst", zstd(b'["a", "' + b"a" * 2 * MAX_RECORD_CHARACTERS), "record 2, is longer"),
    ("a.csv", b"review\nfirst\ntext\nthird", "line 1, has no column 'text', but 'review'"),
    ("a.csv", b"My notes\nid,text\n1,a", "the header must be the first line"),
    ("a.json", b'{"data": [{"text": "a"}]}', "if 'data' has the records"),
    ("a.jsonl", b'["id", "text"]\n["1", "a"]', "record 3, .*trailing garbage"),
    ("a.jsonl", b'{"a":' + b"[" * 10**6, "line 1, is nested too deeply"),
    (
        "a.jsonl.zst",
        zstd(b'\n{"text": "' + b"a" * MAX_RECORD_CHARACTERS) * 400,
        "line 2, is longer",
    ),
    ("a.parquet", parquet(text=TEXTS)[:-9], "is not readable Parquet"),
    ("a.parquet", parquet(body=TEXTS), "has no column 'text', but 'body'"),
    ("a.parquet", parquet(text=[1]), "has int64 in 'text'"),
    ("a.parquet", parquet(text=[b"a", b"\xe9"]), "row 2 or one soon after, is not UTF-8"),
    ("a.parquet", parquet(text=["a", "a" * (MAX_RECORD_CHARACTERS + 1)]), "row 2, is longer"),
]


@pytest.mark.parametrize(("name", "data", "words"), BROKEN, ids=range(len(BROKEN)))
def test_what_is_broken_or_ambiguous_is_named(tmp_path, name, data, words):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=f"{re.escape(name)}.*{words}"):
        tokens_of(tmp_path / name)


def test_records_may_lie_across_the_blocks_of_a_long_line(tmp_path):
    texts = [f"{n}é\\" * (n * 977 % 5000 + 1) for n in range(300)]
    (tmp_path / "a.json").write_text(json.dumps([{"text": each} for each in texts]))
    assert tokens_of(tmp_path / "a.json")[0] == [t for text in texts for t in (*text.encode(), 257)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_line_ends_and_accents_may_lie_across_the_chunks_of_a_large_file(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes(("e\u0301\r\n" * 800_000).encode(encoding))
    assert tokens_of(tmp_path / "a.txt")[0] == [*("é\n" * 800_000).encode(), 257]


def test_a_single_column_may_have_unquoted_commas(tmp_path):
    (tmp_path / "a.csv").write_text('text\na,b\ntext\n"c;d"\n')
    assert tokens_of(tmp_path / "a.csv")[0] == [*b"a,b", 257, *b"text", 257, *b"c;d", 257]


def test_a_list_of_strings_is_data_only_if_it_is_named(tmp_path):
    (tmp_path / "a.jsonl").write_text(LINES)
    (tmp_path / "labels.json").write_text(json.dumps(["\\ud83d"]))
    assert tokens_of(tmp_path / "labels.json")[0] == [*b"\\ud83d", 257]
    with pytest.raises(InputError, match=r"labels\.json, record 1, is a string"):
        tokens_of(tmp_path)


def test_a_table_among_source_code_is_text(tmp_path):
    texts = {"a.py": "import b\n", "b.py": "print()\n", "c.csv": "id,text\n1,a\n"}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    assert tokens_of(tmp_path)[0] == [t for text in texts.values() for t in (*text.encode(), 257)]


def test_special_tokens_become_their_ids_and_are_not_doubled(tmp_path):
    texts = ["<|begin_of_text|>a<|end_of_text|>b<|end_of_text|>", "<|end|>"]
    (tmp_path / "a.json").write_text(json.dumps(texts))
    assert tokens_of(tmp_path / "a.json")[0] == [256, 97, 257, 98, 257, *b"<|end|>", 257]
    (tmp_path / "a.json").write_text(json.dumps(["a<|end_of_text|>" * 50_000 + "a"]))
    assert tokens_of(tmp_path / "a.json")[0] == [97, 257] * 50_001


def test_folders_and_patterns_are_read_in_a_fixed_order(tmp_path):
    long_text = ("word " * 1000 + "\n\n") * 500 + "end"
    texts = {"b.json": "2", "a": long_text, "sub/c": "3", "empty": "", ".git/x": "no"}
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "run/checkpoints").mkdir(parents=True)
    (tmp_path / "run/events.jsonl").write_text("{}")
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    tokens, corpus = tokens_of(tmp_path)
    assert tokens == [t for text in (long_text, "2", "3") for t in (*text.encode(), 10, 257)]
    assert (corpus.empty, corpus.first_empty) == (1, str(tmp_path / "empty"))

    (tmp_path / "sub/loop").unlink()
    (tmp_path / "sub/2.jsonl").write_text('{"é": null}\n{"é": "b"}\n{"é": " "}')
    (tmp_path / "sub/1.jsonl").write_text('{"E\u0301": "a"}')
    with pytest.raises(InputError, match=r"both records .* and text .*sub/\*\*/\*.jsonl'"):
        tokens_of(tmp_path / "sub")
    tokens, corpus = tokens_of(tmp_path / "sub/**/*.jsonl", field="é")
    assert (tokens, corpus.documents, corpus.empty) == ([97, 257, 98, 257], 2, 2)
    assert corpus.first_empty == f"record 1 of {tmp_path / 'sub/2.jsonl'}"


def test_a_pattern_gives_what_its_folder_would(tmp_path):
    folder = tmp_path / "my data [v1]"
    for name in ("a/x.jsonl", "a/_SUCCESS", "run/events.jsonl", "run/checkpoints/y.jsonl"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(LINES)
    (folder / "b").symlink_to("a")
    assert tokens_of(folder / "**/*.jsonl")[0] == tokens_of(folder)[0] == EXPECTED


def test_a_long_document_has_the_tokens_of_the_whole(tmp_path):
    text = "".join(f"line {n} is {n * n}.\n" + "\n" * (n % 3) for n in range(30_001))
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.train_from_iterator(
        [text[:9999]], tokenizers.trainers.BpeTrainer(special_tokens=["<s>", "</s>"])
    )
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    whole = core.encode(text).ids
    core.enable_truncation(8)
    wrapped = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    wrapped.save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "a.txt").write_text(text)
    (tmp_path / "b.jsonl").write_text(json.dumps({"text": "<s>is</s>is</s>"}))
    tokenizer = load_tokenizer(tmp_path / "tokenizer")
    assert tokens_of(tmp_path / "a.txt", tokenizer=tokenizer)[0] == [*whole, 1]
    word = core.encode("is", add_special_tokens=False).ids
    assert tokens_of(tmp_path / "b.jsonl", tokenizer=tokenizer)[0] == [0, *word, 1, *word, 1]
    spelling = load_tokenizer(tmp_path / "tokenizer", reads_special=False)
    assert not {0, 1} & set(tokens_of(tmp_path / "b.jsonl", tokenizer=spelling)[0][1:-1])
    assert spelling.identity() != tokenizer.identity()


def test_the_cache_follows_the_files_and_replaces_damaged_entries(tmp_path):
    def cache(field="text"):
        files = find_data((str(tmp_path / "a.jsonl"),)).train
        return TokenCache(str(tmp_path / "cache"), files, field, load_tokenizer(None))

    (tmp_path / "a.jsonl").write_text('{"text": "one", "title": "1"}')
    assert cache().find() is None
    first = cache().find_or_make()
    assert (cache().find(), cache("title").find()) == (first, None)
    whole = first.path.read_bytes()
    first.path.write_bytes(whole[::-1])
    assert cache().find() is None
    assert cache().find_or_make().path.read_bytes() == whole

    (tmp_path / "a.jsonl").write_text('{"text": "three"}')
    assert cache().find_or_make().corpus.tokens == 6
    with pytest.raises(InputError, match="no key 'title'"):
        cache("title").find_or_make()
    assert not list(tmp_path.glob("cache/*.draft"))

    dead, live, mine = (tmp_path / f"cache/{name}.1f.draft" for name in ("a" * 32, "b" * 32, "my"))
    for draft in (dead, live, mine):
        draft.touch()
        os.utime(draft, None if draft is live else (0, 0))
    cache().find_or_make()
    assert set(tmp_path.glob("cache/*.draft")) == {live, mine}


def test_each_epoch_has_every_sequence_once_but_those_held_out(tmp_path):
    (tmp_path / "tokens").write_bytes(bytes(range(203)))

    def firsts(seed):
        batches = Batches(tmp_path / "tokens", "u1", seq_len=2, share_size=4, seed=seed, held_out=5)
        parts = [each for rank in range(3) for each in batches.validation(rank, 3)]
        assert len(parts) == 3
        held = [row[0] for batch, counted in parts for row in batch[:counted].tolist()]
        trained = [row[0] for n in range(48) for row in batches(ShareKey(n, 0, 0)).tolist()]
        return held, trained[:96], trained[96:]

    held, first, second = firsts(0)
    assert sorted(held + first) == sorted(held + second) == list(range(0, 202, 2))
    assert first != second
    assert firsts(1)[0] == held
    assert firsts(1)[1] != first


@pytest.mark.parametrize("count", [1, 2, 17, 1000])
def test_a_shuffle_is_a_permutation(count):
    assert sorted(shuffled(i, count, "key") for i in range(count)) == list(range(count))


@pytest.mark.parametrize(
    ("delimiter", "other", "text"),
    [
        ("\t", "id", "main() {\n\tprint(1)\n}"),
        ("\t", "size (w,h)", "a"),
        (";", "price,net", "a"),
        (",", "a, b", "  indented"),
        ("|", "a,b,c;d", "a"),
    ],
)
def test_a_delimiter_inside_a_cell_does_not_mislead(tmp_path, delimiter, other, text):
    (tmp_path / "a.csv").write_text(table(delimiter, [("text", other), (text, 1)]))
    assert tokens_of(tmp_path / "a.csv")[0] == [*text.encode(), 257]
