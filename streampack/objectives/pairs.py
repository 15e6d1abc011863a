"""Predicting masked tokens, and whether a second segment follows the first."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np

from ..arrays import Array, Columns, starts_of
from ..errors import DataError, warn_once
from ..packing.documents import Documents
from ..packing.layout import Layout
from ..packing.packers import Runs
from ..packing.table import Table
from ..tokenization.encoded import Encoded
from ..tokenization.encoder import Encoder
from ..tokenization.pieces import lead_of
from ..tokenization.vocabulary import Vocabulary
from .masked import Masked, MaskedLM
from .pairing import make_pairs
from .recipe import IGNORED, Packed, Recipe, Shape


@dataclass(frozen=True)
class SentencePairs(MaskedLM):
    """Masked language modelling with next-sentence prediction. It takes the arguments of `MaskedLM`, and:

    Args:
        sentences: A function from a document to its sentences. By default, its lines.
        short_probability: How often a document's pairs aim at a random, shorter length.
        random_next_probability: How often the second segment comes from another document, given a choice.
    """

    _: KW_ONLY
    sentences: Callable[[str], Iterable[str]] | None = None
    short_probability: float = 0.1
    random_next_probability: float = 0.5
    name: ClassVar[str] = "mlm-nsp"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (0 <= self.short_probability <= 1 and 0 <= self.random_next_probability <= 1):
            raise ValueError("short_probability and random_next_probability must lie between 0 and 1")

    def _recipe(self, vocabulary: Vocabulary, shape: Shape) -> Recipe:
        return _Pairs(self, vocabulary, shape)


class _Pairs(Masked):
    objective: SentencePairs

    def __init__(self, objective: SentencePairs, vocabulary: Vocabulary, shape: Shape) -> None:
        if shape.packing != "concat" or shape.isolate:
            raise ValueError("Sentence pairs fill their blocks themselves: leave out packing= and isolate=.")
        super().__init__(objective, vocabulary, shape, separates=False)
        self.columns.add("sentence_starts")
        self.room -= 1  # a second separator
        if self.room < 2:
            raise ValueError(f"block_size={shape.block_size} leaves no room for two segments")

    def encode(self, encoder: Encoder, texts: list[str]) -> tuple[Encoded, int | None]:
        texts = [text[lead_of(text) :] for text in texts]
        split = [self._split(text) for text in texts]
        counts = np.fromiter(map(len, split), np.int64, len(split))
        encoded, wrong = super().encode(encoder, [sentence for sentences in split for sentence in sentences])
        encoded.columns["sentence_starts"] = np.zeros(len(encoded.ids), bool)
        encoded.columns["sentence_starts"][starts_of(encoded.lengths)[encoded.lengths > 0]] = True
        starts = np.zeros(len(encoded.lengths), np.int64)
        if "offsets" in self.columns:
            starts[:] = [start for pair in zip(texts, split, strict=True) for start in _find_all(*pair)]
        wrong = None if wrong is None else int(np.searchsorted(np.cumsum(counts), wrong, side="right"))
        return encoded.joined(counts, starts), wrong

    def _split(self, text: str) -> list[str]:
        if self.objective.sentences is None:
            return list(filter(str.strip, text.replace("\r\n", "\n").split("\n")))
        sentences = self.objective.sentences(text)
        if isinstance(sentences, str):
            raise TypeError("sentences= must return a list of strings, not one string")
        return list(sentences)

    def _lack(self, documents: Documents) -> str | None:
        filled = documents.tokens.lengths > 0
        if len(np.unique(_identities(documents)[filled])) < 2:
            return "fewer than two documents, so no random segment can come from another"
        if np.count_nonzero(documents.tokens.columns["sentence_starts"]) <= np.count_nonzero(filled):
            return "no document with two sentences, so no segment has a true next one"
        return None

    def is_enough(self, documents: Documents, could_be_more: bool) -> bool:
        return not could_be_more or self._lack(documents) is None

    def check_first(self, documents: Documents) -> None:
        if lack := self._lack(documents):
            raise DataError(
                f"Sentence pairs cannot be made: the text read has {lack}. Put one sentence on a line and a blank "
                "line between documents, or pass SentencePairs(sentences=a_function_that_splits_them). A tiny "
                "corpus may also need fewer lanes."
            )

    def pack(self, table: Table, documents: Documents, key: int, is_last: bool) -> Packed:
        if not is_last and (lack := self._lack(documents)):
            warn_once(f"a window of sentence pairs has {lack}; its labels are one-sided. Raise buffer_bytes.")
        filled = table.lengths > 0
        edges = np.append(np.flatnonzero(table.columns["sentence_starts"][: table.size]), table.size)
        firsts = np.searchsorted(edges, np.append(table.starts[filled], table.size))
        identities = _identities(documents)[table.order[filled]]
        chances = self.objective.short_probability, self.objective.random_next_probability
        starts, lengths, is_random, dropped = make_pairs(edges, firsts, identities, self.room, key, *chances)
        runs = Runs(np.repeat(np.arange(len(starts)), 2), starts.ravel(), lengths.ravel(), np.zeros(starts.size, bool))
        layout = Layout.of(table, runs, self.marks, self.shape.block_size)
        layout.per_block |= {"second": len(self.marks.head) + lengths[:, 0] + 1, "is_random": is_random}
        return Packed(layout, dropped_tokens=dropped)

    def label(self, columns: Columns, key: int, numbers: Array) -> tuple[Columns, Array]:
        fields, targets = super().label(columns, key, numbers)
        is_second = np.arange(self.shape.block_size) >= columns.get("second", columns["filled"])[:, None]
        fields["token_type_ids"] = (is_second & ~self.is_padding(columns)).astype(np.int64)
        fields["next_sentence_label"] = columns.get("is_random", np.full(len(targets), IGNORED)).astype(np.int64)
        return fields, targets


def _find_all(text: str, sentences: list[str]) -> Iterable[int]:
    end = 0
    for sentence in sentences:
        if (start := text.find(sentence, end)) < 0:
            raise DataError("With the extra `offsets`, sentences= must return parts of the text unchanged, in order.")
        end = start + len(sentence)
        yield start


def _identities(documents: Documents) -> Array:
    """Equal for the pieces of one file, and for a document that a window holds twice."""
    return np.where(documents.opens, documents.ids, documents.ids % documents.id_step)
