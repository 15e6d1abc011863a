"""Documents of trained and untrained parts: a prompt and its completion, a function's, or a conversation's."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import accumulate, pairwise
from typing import Any, ClassVar

import numpy as np

from ..._util.arrays import Array, run_indices, run_sums, starts_of
from ..._util.checks import check_fields
from ..._util.threads import cached
from ...formats.fields import missing_column
from ...formats.reader import BadRow
from ...formats.rows import Convert, Row, Sample, Seeded
from ..adapter import TokenizerAdapter
from ..encoded import Encoded
from ..encoder import Encoder
from ..engines import PythonTokenizer
from ..quoting import Quoting
from .base import TOO_LONG, Processed, Processor, ProcessorOptions, Setting
from .loss_flags import flag_of
from .marks import replaced


@dataclass(frozen=True)
class Completion(ProcessorOptions):
    """Rows with the strings `prompt` and `completion`. The loss is on the completion and the EOS after it.

    The two are joined and tokenized as one text. For other columns, pass a `text=` function that returns such a dict.

    Args:
        too_long: What becomes of a row that is longer than a block, as for `Chat`.
    """

    _: KW_ONLY
    too_long: str | None = None
    name: ClassVar[str] = "completion"

    def __post_init__(self) -> None:
        check_fields(self, Completion, too_long=TOO_LONG)

    def processor(self, setting: Setting) -> Processor[Any]:
        self.check_takes_masks(setting)
        return MaskedText(setting.tokenizer, _completion, self.too_long)


@dataclass(frozen=True)
class Function(ProcessorOptions):
    """Your own processor. You can also pass the function itself as `processor=`.

    ```python
    def question_and_answer(row, seed):
        return [(row["question"], False), (row["answer"], True)]
    ```

    The texts are joined and tokenized as one. Draw any random numbers from `seed`, so that a resume gives the same
    tokens. The name of a special token is that token where the function writes it, and text where it comes from the
    row.

    Args:
        function: It gets a row and a seed. It returns pairs of a text and whether to train on it, or None to drop the
            row.
        too_long: What becomes of a row that is longer than a block, as for `Chat`.
    """

    function: Callable[[Any, int], Iterable[tuple[str, bool]] | None]
    _: KW_ONLY
    too_long: str | None = None
    name: ClassVar[str] = "function"

    def __post_init__(self) -> None:
        check_fields(self, Function, too_long=TOO_LONG)

    def processor(self, setting: Setting) -> Processor[Any]:
        self.check_takes_masks(setting)
        return MaskedText(
            setting.tokenizer, Seeded(_by_function, self.function, setting.tokenizer.control_pattern), self.too_long
        )


def _completion(row: Row, seed: int) -> Sample | BadRow | None:
    fields = row.value if isinstance(row.value, Mapping) else {}
    if missing := [name for name in ("prompt", "completion") if name not in fields]:
        cause = missing_column(missing[0], fields).removesuffix("the right one")
        return BadRow(f"{cause}a function that gives a dict with `prompt` and `completion`, or processor=Chat()")
    if flag_of(fields) is False:
        return None
    prompt, completion = fields["prompt"], fields["completion"]
    if isinstance(prompt, list) or isinstance(completion, list):
        return BadRow("`prompt` and `completion` are lists of messages. Pass processor=Chat() for those")
    if not (isinstance(prompt, str) and isinstance(completion, str) and completion):
        return BadRow("`prompt` and `completion` must be strings, and the completion must not be empty")
    return Sample(prompt + completion, (len(prompt), len(prompt) + len(completion)))


def _by_function(
    function: Callable[[Any, int], Any], names: re.Pattern[str], row: Row, seed: int
) -> Sample | BadRow | None:
    """The function is like a template: the control tokens that it writes are real, and those in its row are text."""
    sample = _call(function, row.value, seed)
    if not isinstance(sample, Sample):
        return sample
    found, quotes = list(names.finditer(sample.text)), []
    in_row = str(row.value) if found else ""
    for name in {each[0] for each in found if each[0] in in_row}:
        # Where the name is still there once the row does not hold it, it is the function's own.
        blanked = replaced(row.value, re.compile(re.escape(name)), lambda each: f"?{each[0][1:]}")
        own = again.text if isinstance(again := _call(function, blanked, seed), Sample) else ""
        spans = [each.span() for each in found if each[0] == name]
        if len(own) == len(sample.text):
            quotes += [span for span in spans if not own.startswith(name, span[0])]
        elif own.count(name) < len(spans):
            quotes += spans
    return sample._replace(quotes=quotes)


def _call(function: Callable[[Any, int], Any], value: Any, seed: int) -> Sample | BadRow | None:
    try:
        parts = list(function(value, seed) or ())
    except Exception as error:
        return BadRow(f"the processor raised {error!r}", error)
    edges, end = [], 0
    for part in parts:
        if not (isinstance(part, tuple | list) and len(part) == 2 and isinstance(part[0], str) and _is_flag(part[1])):
            return BadRow(f"the processor must return a list of (text, is_trained) pairs, and one item is {part!r:.60}")
        end += len(part[0])
        edges += [end - len(part[0]), end] if part[1] else []
    return Sample("".join(text for text, _ in parts), edges, quotes=()) if end else None


def _is_flag(value: Any) -> bool:
    return getattr(value, "ndim", 0) == 0 and value in (0, 1)


class MaskedText(Processor[list[Sample]]):
    """Tokenizes the samples that `convert` makes, each as a whole, and adds the column `trained`.

    That marks each token that overlaps a trained part, as transformers does.

    The fast engine gives no offsets. But a byte-level token stands for as many bytes as it has characters, so its
    offset is a sum. A text whose tokens do not add up to it goes through `tokenizers`.
    """

    is_example = False  # whether even a sample that is all targets must stay whole

    def __init__(self, tokenizer: TokenizerAdapter, convert: Convert, too_long: str | None) -> None:
        if isinstance(tokenizer.reference, PythonTokenizer):
            raise ValueError("A loss mask needs a tokenizer with a `tokenizers` backend, and this one has none.")
        self._tokenizer, self.convert, self.too_long = tokenizer, convert, too_long
        self._normalizer = type(getattr(tokenizer.reference.backend, "normalizer", None)).__name__

    def encode(self, encoder: Encoder, prepared: list[Sample], seeds: Array) -> Processed:
        texts = [
            Quoting.of(sample.text, sample.quotes) if sample.quotes and not encoder.parses else sample.text
            for sample in prepared
        ]
        if any(sample.quotes is not None for sample in prepared):
            encoder = encoder.parsing
        # Where each text's trained parts start and end, in characters.
        edges = [(0, len(sample.text)) if sample.edges is None else sample.edges for sample in prepared]
        if encoder.in_detail or self._token_bytes is None:
            tokens = self._by_offsets(encoder, texts, edges)
        else:
            tokens = self._by_bytes(encoder, texts, edges, self._token_bytes)
        is_framed = np.array([sample.is_framed for sample in prepared], bool)
        return Processed(tokens, encoder.spot_check(texts, tokens), is_framed, self.is_example)

    def _by_bytes(self, encoder: Encoder, texts: list[str], edges: list[Sequence[int]], token_bytes: Array) -> Encoded:
        tokens = encoder.encode(texts)
        sizes = token_bytes[tokens.ids]
        in_bytes = [
            [*own, len(text)] if text.isascii() else _in_bytes(text, own)
            for text, own in zip(texts, edges, strict=True)
        ]
        totals = run_sums(sizes, tokens.lengths)
        is_odd = totals != [own.pop() for own in in_bytes]
        if self._normalizer == "NFC":
            is_odd |= [not unicodedata.is_normalized("NFC", text) for text in texts]
        odd = np.flatnonzero(is_odd).tolist()
        for row in odd:
            in_bytes[row] = []
        ends = np.cumsum(sizes)
        tokens.columns["trained"] = trained = _overlapping(ends - sizes, ends, starts_of(totals), in_bytes)
        if odd:
            exact = self._by_offsets(encoder, [texts[row] for row in odd], [edges[row] for row in odd])
            trained[run_indices(starts_of(tokens.lengths)[odd], tokens.lengths[odd])] = exact.trained
        return tokens

    def _by_offsets(self, encoder: Encoder, texts: list[str], edges: list[Sequence[int]]) -> Encoded:
        tokens = encoder.encode_in_detail(texts)
        origins = starts_of(np.array([len(text) + 1 for text in texts], np.int64))
        starts, ends = np.maximum.accumulate(tokens.columns["offsets"] + np.repeat(origins, tokens.lengths)[:, None]).T
        tokens.columns = tokens.columns if encoder.in_detail else {"ids": tokens.ids}
        tokens.columns["trained"] = _overlapping(starts, ends, origins, edges)
        return tokens

    @cached
    def _token_bytes(self) -> Array | None:
        """By id. None unless the tokenizer is byte-level, and can only shorten a text that is in normal form."""
        if not self._tokenizer.is_byte_level or self._normalizer not in ("NoneType", "NFC"):
            return None
        sizes, tokens = self._tokenizer.token_bytes.copy(), self._tokenizer.tokens
        for id in self._tokenizer.special_ids:
            sizes[id] = len(tokens[id].encode())
        return sizes if sizes[self._tokenizer.reference.encode(["a"]).ids].sum() == 1 else None


def _in_bytes(text: str, edges: Sequence[int]) -> list[int]:
    """The edges, and then the text's end."""
    return list(accumulate(len(text[start:end].encode()) for start, end in pairwise([0, *edges, len(text)])))


def _overlapping(starts: Array, ends: Array, origins: Array, edges: Sequence[Sequence[int]]) -> Array:
    """The tokens' `starts` and `ends` count through all the texts, which begin at `origins`."""
    counts = np.fromiter(map(len, edges), np.int64, len(edges))
    spans = (np.array([edge for own in edges for edge in own], np.int64) + np.repeat(origins, counts)).reshape(-1, 2)
    spans = spans[spans[:, 0] < spans[:, 1]]
    firsts, lasts = np.searchsorted(ends, spans[:, 0], side="right"), np.searchsorted(starts, spans[:, 1])
    trained = np.zeros(len(starts), bool)
    trained[run_indices(firsts, np.maximum(0, lasts - firsts))] = True
    return trained
