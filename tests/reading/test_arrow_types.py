"""A column gives the same batches from a file as from the `Dataset` that wrote it, whatever its Arrow type."""

from collections import Counter

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import digests, documents, expected_counts, expected_stream, needs, real_tokens, stream_of

from streampack import Chat, DataError, PackedDataset, PackedLoader, Source

TEXTS = [f'{text} "quoted" a/b \\ \t' for text in documents(40)]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{% for call in m.tool_calls or [] %}"
    "{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def conversation(number):
    call = {"type": "function", "function": {"name": "look", "arguments": {f"key{number % 3}": [number, "é"]}}}
    answer = {"role": "assistant", "content": TEXTS[number], **({"tool_calls": [call]} if number % 2 else {})}
    return [{"role": "user", "content": f"Question {number}"}, answer]


@needs("datasets", "5")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"text": "meta.body"},
        {"text": "parts.1"},
        {"text": lambda row: row["meta"]["body"]},
        {"processor": Chat(template=TEMPLATE)},
    ],
    ids=["column", "inside JSON", "inside a list", "function", "conversations"],
)
def test_the_json_type_of_datasets(tmp_path, small, options):
    json = datasets.Json()
    table = datasets.Dataset.from_list(
        [
            {
                "text": text if number % 9 else None,
                "meta": {"body": text},
                "parts": [number, text],
                "messages": conversation(number),
            }
            for number, text in enumerate(TEXTS)
        ],
        features=datasets.Features(text=json, meta=json, parts=datasets.List(json), messages=datasets.List(json)),
    )
    table.to_parquet(tmp_path / "a.parquet")
    table.save_to_disk(tmp_path / "saved")
    wanted, *found = (
        digests(PackedLoader(PackedDataset(Source(data, **options), small, 2048, shuffle=False), 8))
        for data in (table, table.to_iterable_dataset(), tmp_path / "a.parquet", tmp_path / "saved")
    )
    assert found == [wanted] * 3
    if "text" in options:
        assert stream_of(Source(tmp_path / "a.parquet", **options), small) == expected_stream(small, TEXTS)


COLUMNS = {
    "runs": ("text", lambda: pa.RunEndEncodedArray.from_arrays(range(1, len(TEXTS) + 1), TEXTS)),
    "binary views": ("text", lambda: pa.array(map(str.encode, TEXTS), pa.binary_view())),
    "views in a list": ("text.0", lambda: pa.array([[text] for text in TEXTS], pa.large_list(pa.string_view()))),
    "list views": ("text.0", lambda: pa.array([[text] for text in TEXTS], pa.list_view(pa.string()))),
    "map": ("text.en", lambda: pa.array([{"en": text} for text in TEXTS], pa.map_(pa.string(), pa.string()))),
    "dictionary": ("text", lambda: pa.array(TEXTS).dictionary_encode()),
    "other extension": ("text", lambda: pa.opaque(pa.string(), "name", "vendor").wrap_array(pa.array(TEXTS))),
    "extension of a struct": (
        "text.a",
        lambda: pa.opaque((rows := pa.array({"a": text} for text in TEXTS)).type, "name", "vendor").wrap_array(rows),
    ),
}


@needs("pyarrow", "21")
@pytest.mark.parametrize("name", COLUMNS)
def test_other_types_are_shared_among_lanes(tmp_path, small, name):
    text, column = COLUMNS[name]
    table = pa.table({"text": column()})
    with pa.ipc.new_stream(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    dataset = PackedDataset(tmp_path / "a.arrow", small, 64, text=text, lanes=3)
    assert Counter(real_tokens(PackedLoader(dataset, 8))) == expected_counts(small, TEXTS)


@needs("pyarrow", "21")
def test_parquets_own_json_type_and_a_cell_that_is_no_json(tmp_path, small):
    column = pa.array(['"one \\"1\\""', "two", "null"], pa.json_())
    pq.write_table(pa.table({"text": column}), path := tmp_path / "a.parquet", store_schema=False)
    with pytest.raises(DataError, match="row 1: a column of the type JSON"):
        stream_of(path, small)
    assert stream_of(Source(path, on_error="skip"), small) == expected_stream(small, ['one "1"'])
