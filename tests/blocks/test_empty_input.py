"""Every processor, engine and objective takes no rows, rows with no tokens, and blocks with no text.

The loader hands those over only by chance, as when a split holds out a whole chunk, so they are called directly here.
"""

import numpy as np
import pytest
import unique
from support import BERT, GPT2, T5, pretrained
from transformers import ByT5Tokenizer

from streampack import CausalLM, Chat, Completion, FillInMiddle, MaskedLM, SentencePairs, SpanCorruption, TokenIds
from streampack.blocks.objectives.base import BlockConfig
from streampack.blocks.objectives.custom import BlockFunction, Tokens
from streampack.formats.rows import Sample
from streampack.tokenization.adapter import TokenizerAdapter
from streampack.tokenization.cutting import Cutter
from streampack.tokenization.encoder import Encoder
from streampack.tokenization.processors.base import Setting
from streampack.tokenization.processors.sentences import Sentences
from streampack.tokenization.processors.text import PlainText, WithWordStarts


def processors_of(tokenizer, in_detail):
    """Each with rows that give no token, where it can be handed such."""
    setting = Setting(tokenizer, takes_masks=True)
    yield PlainText(), ["", ""]
    yield Sentences(None, keeps_offsets=in_detail), ["", ""]
    yield FillInMiddle(rate=0, sentinels=[5, 6, 7]).processor(setting), ["", ""]
    if in_detail:
        yield WithWordStarts(PlainText(), tokenizer), ["", ""]
    else:
        yield TokenIds().processor(setting), []
    if tokenizer.reference.name == "tokenizers":
        yield Completion().processor(setting), [Sample("")]
        yield Chat(template=unique.CHAT_TEMPLATE).processor(setting), [Sample("", [])]


@pytest.mark.parametrize(
    ("name", "in_detail", "engine"),
    [
        *((GPT2, in_detail, "built-in") for in_detail in (False, True)),
        *((BERT, in_detail, "built-in") for in_detail in (False, True)),
        ("Mistral", False, "built-in"),
        (T5, False, "built-in"),
        (T5, True, "tokenizers"),
        ("bytes", False, "transformers"),
    ],
)
def test_no_rows_and_rows_without_tokens(mistral, name, in_detail, engine):
    given = mistral if name == "Mistral" else ByT5Tokenizer() if name == "bytes" else pretrained(name)
    tokenizer = TokenizerAdapter(given)
    encoder = Encoder(tokenizer, Cutter(tokenizer), allow_fast=True, in_detail=in_detail)
    assert encoder.engine.name == engine
    assert not len(encoder.engine.encode([]).lengths)
    for processor, blanks in processors_of(tokenizer, in_detail):
        for rows in ([], blanks):
            seeds = np.arange(len(rows), dtype=np.uint64)
            tokens, mistaken, *_ = processor.encode(encoder, processor.prepare(rows), seeds)
            assert tokens.lengths.tolist() == [0] * len(rows) and mistaken is None
            assert not any(map(len, tokens.columns.values()))
            # Or joining them to other rows would turn all the ids or lengths into floats.
            assert tokens.ids.dtype == np.int32 and tokens.lengths.dtype.kind == "i"
            assert ({"offsets", "word_steps"} <= tokens.columns.keys()) == in_detail


@pytest.mark.parametrize("count", [0, 2], ids=["no blocks", "filler"])
@pytest.mark.parametrize(
    "objective",
    [
        CausalLM(),
        CausalLM(shift=True),
        MaskedLM(),
        MaskedLM(whole_word=True),
        SentencePairs(),
        SpanCorruption(),
        Tokens(),
        BlockFunction(lambda ids, seed: {"input_ids": ids, "labels": ids}),
    ],
)
def test_no_blocks_and_blocks_without_text(objective, count):
    config = BlockConfig(16, "concat", isolate=None, first_position=0, extras=())
    _, packer, labeler = objective.stages(TokenizerAdapter(unique.letter_tokenizer()), config)
    columns = {"ids": np.zeros((count, packer.block_size), np.int64), "filled": np.zeros(count, np.int64)}
    columns["word_starts"] = np.zeros((count, 16), bool)
    fields, targets = labeler.render(columns, 0, np.arange(count))
    assert fields["input_ids"].shape == (count, 16) and targets.tolist() == [0] * count
    assert all((values == -100).all() for name, values in fields.items() if "label" in name)
