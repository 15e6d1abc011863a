"""Examples that are longer than a block.

An *example* is a document whose targets only make sense beside the rest of it, such as a conversation. Every packing
keeps one whole if it fits a block, so this is the only place where one is cut.
"""

from typing import Any

import numpy as np

from .._util.arrays import run_indices, run_sums, starts_of
from ..errors import DataError, warn_once
from ..tokenization.processors.base import Processor
from .packing.documents import ABSENT, Documents
from .packing.packers import Packer
from .spec import SourceSpec

_ENOUGH_TO_TELL = 10  # examples that are too long


def within_a_block(packer: Packer, documents: Documents, processor: Processor[Any]) -> Documents:
    """Drop or truncate the documents that are longer than a block, and count that. A dropped one stays, as empty.

    By default, one with a prompt is truncated. One that has only targets loses nothing by being cut like plain text.
    """
    tokens, special, too_long = documents.tokens, packer.special, processor.too_long
    has_prompt = np.zeros(len(documents), bool)
    if "trained" in tokens.columns:
        has_prompt = run_sums(~tokens.trained, tokens.lengths) >= processor.least_prompt
    elif too_long in (None, "split") and not documents.is_example.any():
        return documents
    sizes = special.sizes(documents)
    is_long = (sizes > packer.room) & ~documents.is_in_parts
    is_shortened = is_long & (has_prompt if too_long is None else too_long != "split")
    documents.is_example = (documents.is_example | has_prompt) & (is_shortened | ~is_long) & (not special.tail)
    if not is_shortened.any():
        return documents
    has_before = special.around(documents)[0]
    kept = packer.room - has_before
    # A block's first token is never a target.
    targets, starts = np.append(np.flatnonzero(tokens.trained), np.inf), starts_of(tokens.lengths)
    has_target = targets[np.searchsorted(targets[:-1], starts + ~has_before)] < starts + kept
    is_dropped = is_shortened & (~has_target | (too_long == "drop"))
    documents = documents.trimmed(np.zeros_like(sizes), np.where(is_shortened, kept * ~is_dropped, tokens.lengths))
    documents.added[is_shortened, 1] = ABSENT  # an EOS would teach the model to stop too soon
    documents.added[is_dropped] = ABSENT
    documents.lost = sizes - special.sizes(documents)
    tokens.tallies.update(
        truncated_documents=int((is_shortened & ~is_dropped).sum()),
        dropped_documents=int(is_dropped.sum()),
        dropped_tokens=int(documents.lost.sum()),
    )
    return documents


def within_smaller_blocks(packer: Packer, documents: Documents, room: int, processor: Processor[Any]) -> Documents:
    """The rest of a row that came in parts keeps its tokens, so its parts can be too long once the blocks shrink.

    A part with a prompt is truncated. Rearranged text loses its markers, and is then plain text that may be cut.
    """
    if not documents.is_example.any():
        return documents
    buffer = packer.line_up(documents, np.arange(len(documents)), ())
    starts, lengths, sizes = buffer.starts, buffer.lengths, np.diff(buffer.edges)
    if not (is_long := lengths > room).any():
        return documents
    is_left_out, text_rows = np.zeros(buffer.size, bool), np.arange(0)
    if processor.markers:
        rows = documents.rows[buffer.order]
        text_rows = rows[np.searchsorted(buffer.edges, starts[is_long], side="right") - 1]
        is_left_out = np.isin(buffer.columns["ids"][: buffer.size], [*processor.markers, *packer.special.marks])
        is_left_out &= np.repeat(np.isin(rows, text_rows), sizes)
    elif processor.too_long != "split" and "trained" in buffer.columns:
        is_long &= run_sums(~buffer.columns["trained"], lengths) >= processor.least_prompt
        is_left_out[run_indices(starts[is_long] + room, lengths[is_long] - room)] = True
        documents.tokens.tallies.update(truncated_documents=int(is_long.sum()), dropped_tokens=int(is_left_out.sum()))
    pieces = buffer.pieces(*np.flatnonzero(np.diff(is_left_out, prepend=True, append=True)).reshape(-1, 2).T)
    pieces.is_example &= ~np.isin(pieces.rows, text_rows)
    pieces.tokens.tallies = documents.tokens.tallies
    return pieces


def check_lengths(packer: Packer, documents: Documents, source: SourceSpec, may_stop: bool) -> None:
    """Tell a user who has not chosen `too_long` that examples are too long. If most are, and it is early, stop."""
    if source.processor is None or source.processor.too_long is not None:
        return
    is_ours = (documents.sources == source.index) & documents.is_example
    if not (long := int(np.count_nonzero(documents.lost[is_ours]))):
        return
    sizes = np.sort((packer.special.sizes(documents) + documents.lost)[is_ours])
    usual = int(sizes[len(sizes) * 9 // 10])
    fact = f"Of {len(sizes):,} examples read from {source.name}, {long:,} are longer than a block of {packer.room:,}."
    if may_stop and 2 * long > len(sizes) and (long >= _ENOUGH_TO_TELL or 2 * long > len(documents)):
        raise DataError(
            f"{fact} An answer is only trained on beside its prompt, so most would lose their ends. With "
            f"block_size={usual}, nine in ten would fit. To train on their beginnings all the same, give the "
            "processor too_long='truncate'. A function takes that as streampack.Function(function, too_long=...)."
        )
    warn_once(
        f"{fact} Such an example is cut to one block, or left out if its prompt fills that, and stats.dropped_tokens "
        f"counts what is lost. To lose nothing of these, pass block_size={int(sizes[-1])}.",
        topic=f"long examples in {source.name} at {packer.room}",
    )
