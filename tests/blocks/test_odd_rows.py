"""Rows and labels of unusual shapes keep their text and their padding."""

import pytest

from streampack import PackedDataset
from streampack.formats.rows import Row
from streampack.tokenization.processors.conversations import BadConversationError, conversation_of


@pytest.mark.parametrize("key", ["value", "content"])
def test_a_share_gpt_turn_keeps_its_text(key):
    row = Row({"conversations": [{"from": "human", key: "Hi"}, {"from": "gpt", key: "Hello"}]}, False)
    assert conversation_of(row).messages == [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Hello"},
    ]


@pytest.mark.parametrize("turn", [{"from": "gpt", "text": "Hello"}, {"from": "gpt", "value": None}])
def test_a_share_gpt_turn_without_text_is_a_bad_row(turn):
    with pytest.raises(BadConversationError, match="has no `content`"):
        conversation_of(Row({"conversations": [{"from": "human", "value": "Hi"}, turn]}, False))


def test_boolean_labels_are_padded_with_ignored(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "one two three"}\n')
    dataset = PackedDataset(
        tmp_path, "openai-community/gpt2", 8, objective=lambda ids, seed: {"input_ids": ids, "labels": ids >= 0}
    )
    assert next(iter(dataset))["labels"].tolist() == [1] * 4 + [-100] * 4
