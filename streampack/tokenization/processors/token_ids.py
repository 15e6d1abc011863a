"""Rows that are tokenized already."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np

from ..._util.arrays import Array, starts_of
from ..._util.checks import check_fields
from ...formats.fields import missing_column
from ...formats.reader import BadRow
from ...formats.rows import Row, Sample, id_bytes, samples_among
from ..encoded import IGNORED, Encoded
from ..encoder import Encoder
from .base import TOO_LONG, Processed, Processor, ProcessorOptions, Setting
from .loss_flags import flag_of

_MASKS = ("loss_mask", "label_mask", "completion_mask", "assistant_masks", "assistant_mask")
_EDGES = ("seq_lengths", "cu_seqlens", "cu_seq_lens_q")  # of the documents in a packed row


@dataclass(frozen=True)
class TokenIds(ProcessorOptions):
    """Rows with `input_ids`, and perhaps `labels` or a mask such as `loss_mask`, that this very tokenizer made.

    A row gets a BOS and an EOS like any document, unless it has them. With `seq_lengths`, `cu_seqlens`, or
    `position_ids` that start again, it holds several documents. The mask can also be `label_mask`, `completion_mask` or
    `assistant_masks`, and with several, a target has to be in all. Token files need no processor.

    Args:
        too_long: What becomes of a row that is longer than a block, as for `Chat`.
    """

    _: KW_ONLY
    too_long: str | None = None
    name: ClassVar[str] = "token-ids"

    def __post_init__(self) -> None:
        check_fields(self, TokenIds, too_long=TOO_LONG)

    def processor(self, setting: Setting) -> Processor[Any]:
        return _FromRows(setting, self.too_long)


class ReadyTokens(Processor[list[Any]]):
    """Joins rows that are ids already, as those of a token file are."""

    is_exact = True
    least_prompt = 2  # many tools take the label off the first token of plain text

    def encode(self, encoder: Encoder, prepared: list[Any], seeds: Array) -> Processed:
        samples = samples_among(prepared)
        rows = list(map(id_bytes, prepared)) if samples else prepared
        columns = {"ids": np.frombuffer(bytearray().join(rows), np.int32)}
        lengths = np.fromiter(map(len, rows), np.int64, len(rows)) // columns["ids"].itemsize
        starts = starts_of(lengths)
        for name, otherwise in (("trained", True), ("document_starts", False)):
            for row, sample in samples.items():
                if (mask := getattr(sample, name)) is not None:
                    if name not in columns:
                        columns[name] = np.full(len(columns["ids"]), otherwise)
                    columns[name][starts[row] : starts[row] + len(mask)] = mask
        return Processed(Encoded(columns, lengths), None)


class _FromRows(ReadyTokens):
    """Takes the ids from the fields of each row, and checks them."""

    def __init__(self, setting: Setting, too_long: str | None) -> None:
        self._vocabulary, self._takes_masks = len(setting.tokenizer.tokens), setting.takes_masks
        self.convert, self.too_long = self._convert, too_long

    def _convert(self, row: Row, seed: int) -> Sample | BadRow | None:
        fields = row.value if isinstance(row.value, Mapping) else {"input_ids": row.value}
        if "input_ids" not in fields:
            return BadRow(missing_column("input_ids", fields), lacks_column=True)
        try:
            return None if fields["input_ids"] is None or _is_unwanted(fields) else self._sample(fields)
        except ValueError as error:
            return BadRow(str(error))

    def _sample(self, fields: Mapping[str, Any]) -> Sample | None:
        ids = _numbers(fields, "input_ids")
        if len(ids) and not 0 <= ids.min() <= ids.max() < self._vocabulary:
            raise ValueError(
                f"`input_ids` goes from {ids.min():,} to {ids.max():,}, but the tokenizer has {self._vocabulary:,} "
                "tokens. Pass the tokenizer that made these ids"
            )
        given = {
            name: _numbers(fields, name, len(ids))
            for name in (*_MASKS, "labels", "attention_mask")
            if fields.get(name) is not None
        }
        numbers = _document_numbers(fields, ids, given.pop("attention_mask", np.ones(len(ids))))
        is_real = numbers > 0  # padding is no part of a document
        if "labels" in given:
            if ((given["labels"] != IGNORED) & (given["labels"] != ids) & is_real).any():
                raise ValueError(f"each of the `labels` must be its own token's id or {IGNORED}, and not a shifted one")
            given["labels"] = given["labels"] != IGNORED
        trained = np.logical_and.reduce([mask[is_real] != 0 for mask in given.values()]) if given else None
        if trained is not None and not self._takes_masks and not trained.all():
            raise ValueError(
                "the row has a loss mask, which only objective='clm' can heed. Pass text='input_ids' to ignore it"
            )
        if not is_real.any():
            return None
        starts = np.diff(numbers[is_real], prepend=numbers[is_real][0]) != 0
        return Sample(
            "",
            ids=ids[is_real].astype(np.int32),
            trained=trained if self._takes_masks else None,
            document_starts=starts if starts.any() else None,
        )


def _is_unwanted(fields: Mapping[str, Any]) -> bool:
    """Beside token ids, a `label` is mostly a class of the text, and no verdict on it."""
    return flag_of({name: own for name, own in fields.items() if name != "label"}) is False


def _document_numbers(fields: Mapping[str, Any], ids: Array, attention_mask: Array) -> Array:
    """For each token, a number that changes where a document begins, and is 0 on padding."""
    is_real = attention_mask != 0
    is_start = np.diff(attention_mask, prepend=0) != 0  # some packers number the documents there
    if name := next((name for name in _EDGES if fields.get(name) is not None), None):
        edges = _numbers(fields, name).astype(np.int64)
        edges = np.append(0, np.cumsum(edges) if name == "seq_lengths" else edges)
        places = np.arange(len(ids)) if edges[-1] == len(ids) else np.flatnonzero(is_real)
        if (np.diff(edges) < 0).any() or edges[-1] > len(places) or len(set(ids[places[edges[-1] :]].tolist())) > 1:
            raise ValueError(
                f"`{name}` must cover the {len(places):,} tokens of `input_ids`, but for padding at the end"
            )
        is_start[places[edges[edges < len(places)]]] = True
        is_real[places[edges[-1] :]] = False
    elif fields.get("position_ids") is not None and len(ids):
        positions = _numbers(fields, "position_ids", len(ids))
        is_start[1:] |= positions[1:] <= positions[:-1]
        # Padding at the end is one token at one position, again and again.
        same = int(np.logical_and.accumulate(((ids == ids[-1]) & (positions == positions[-1]))[::-1]).sum())
        is_real[len(ids) - same :] &= same == 1
    numbers: Array = np.cumsum(is_start) * is_real
    return numbers


def _numbers(fields: Mapping[str, Any], name: str, count: int | None = None) -> Array:
    try:
        values = np.asarray(fields[name])
    except ValueError:  # lists of several lengths
        values = np.zeros(())
    if values.ndim != 1 or (values.dtype.kind not in ("iu" if count is None else "iubf") and len(values)):
        raise ValueError(f"`{name}` must be a list of whole numbers")
    if count not in (None, len(values)):
        raise ValueError(f"`{name}` has {len(values):,} entries, and `input_ids` has {count:,}")
    return values
