"""`PackedDataset`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset

from . import cluster, objectives
from .arrays import Columns
from .callers import Callers, find_callers
from .checks import check_choice, check_count, check_text
from .errors import StateError, StreamPackError, warn_once
from .inspection.estimate import Estimate, estimate
from .objectives import Objective
from .objectives.recipe import EXTRAS, ISOLATIONS, Shape
from .packing.packers import PACKINGS
from .positions import Positions
from .ranks import PEER_TIMEOUT, Ranks
from .sources.iterables import IterableCorpus
from .sources.opening import sources_of
from .sources.source import Text
from .stream.definition import Order, Stream
from .stream.loop import Loop, Seat
from .stream.progress import Progress
from .tensors import to_batch
from .tokenization.vocabulary import Vocabulary
from .workers import Mailbox, hidden_worker, this_worker

State = Mapping[str, Any] | Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Location:
    """Where a document came from."""

    source: str
    file: str
    row: int  # from 0: the line in a JSONL, CSV or text file, and the row in anything else
    start: int  # the characters before it in its file, for a piece of a long text file; otherwise 0


class PackedDataset(IterableDataset[dict[str, torch.Tensor]]):
    """Streams raw text as blocks of `block_size` tokens. An item is one block: a dict of int64 tensors.

    Args:
        source: A path, glob, folder or URL, or a list of them; a `datasets.Dataset` or `IterableDataset`;
            a function that returns an iterable; a `Source`; or a list of weighted `Source`s, to mix.
        tokenizer: A Hub name, a folder, a transformers tokenizer or a `tokenizers.Tokenizer`.
        block_size: Tokens in a block.
        text: The column, or a function from a row to its text; None from that drops the row.
        objective: "clm", "mlm", "mlm-nsp", or a `CausalLM`, `MaskedLM` or `SentencePairs`.
        packing: "concat", "best-fit" or "none".
        isolate: Keep a block's documents apart, with "positions", "flash" or "mask".
        first_position: The position id of a document's first token, when isolating. RoBERTa needs 2.
        separator: The token, or its id, after each document. By default, the tokenizer's own.
        shuffle: Whether to shuffle segments of files, documents and blocks.
        seed: Of the order and the masks. The same on every rank.
        epochs: How often one `for` loop goes through the corpus. None repeats for ever.
        buffer_bytes: The text in one window. More shuffles better and takes more memory.
        extras: Any of "offsets", "word_ids", "special_tokens_mask", "document_ids" and "source_ids".
        engine: "auto", or "tokenizers" to switch the fast engines off.
        lanes: How many sequences of blocks are interleaved. By default, one a consumer at the first start.
        rank: The data-parallel rank. By default, from torch.distributed or the launcher.
        world_size: The number of data-parallel ranks, given together with `rank`.
    """

    def __init__(
        self,
        source: Any,
        tokenizer: Any,
        block_size: int = 1024,
        *,
        text: Text = "text",
        objective: str | Objective = "clm",
        packing: str = "concat",
        isolate: str | None = None,
        first_position: int = 0,
        separator: str | int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        epochs: int | None = 1,
        buffer_bytes: int = 8 << 20,
        extras: Sequence[str] = (),
        engine: str = "auto",
        lanes: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        extras = (extras,) if isinstance(extras, str) else tuple(dict.fromkeys(extras))
        for extra in extras:
            check_choice("An extra", extra, EXTRAS)
        if not isinstance(objective, Objective):
            check_choice("objective", objective, tuple(objectives.BY_NAME))
            objective = objectives.BY_NAME[objective]()
        check_choice("packing", packing, PACKINGS)
        check_choice("isolate", isolate, (None, *ISOLATIONS))
        check_choice("engine", engine, ("auto", "tokenizers"))
        check_count("block_size", block_size)
        check_count("first_position", first_position, least=0)
        check_count("seed", seed, least=0)
        check_count("buffer_bytes", buffer_bytes)
        check_count("epochs", epochs, optional=True)
        check_count("lanes", lanes, optional=True)
        check_text(text)

        self._ranks = Ranks(rank, world_size)
        self._stream = Stream(
            sources_of(source),
            text,
            Vocabulary(tokenizer, separator),
            objective,
            Shape(block_size, packing, isolate, first_position, extras),
            Order(bool(shuffle), seed, epochs, buffer_bytes),
            allow_fast=engine == "auto",
        )
        self._positions = Positions(self._stream, lanes)
        self._mailbox = Mailbox()
        self._is_read_ahead = False

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        if self._stream.shape.isolate == "flash":
            raise StreamPackError(
                "isolate='flash' describes a whole batch, which a DataLoader cannot. Use PackedLoader."
            )
        self._check_callers(find_callers())
        if (worker := this_worker()) is None:
            self._mailbox.post(self._positions.own.pass_number)
            self._begin(self._positions.own, is_single=True)
            self._positions.note_training(self._positions.own)
            return self._blocks(hide_worker=False)
        rank, world_size = self._ranks.find(in_worker=True)
        if world_size > 1 and self._stream.order.epochs is not None and worker.id == 0:
            warn_once(
                "with DataLoader workers, ranks can get different numbers of batches, and training then hangs at the "
                "end of the pass. Use PackedLoader, or epochs=None and a fixed number of steps."
            )
        self._mailbox.begin_loop(self._positions, worker.id)
        seat = Seat(rank * worker.num_workers + worker.id, world_size * worker.num_workers, is_worker=True)
        self._positions.own.begin(
            Loop(seat, cluster.default_threads(worker.num_workers), self._presenter(is_single=True))
        )
        return self._blocks(hide_worker=any(isinstance(corpus, IterableCorpus) for corpus in self._stream.corpora))

    def _blocks(self, hide_worker: bool) -> Iterator[dict[str, torch.Tensor]]:
        with hidden_worker() if hide_worker else nullcontext():
            while (block := self._positions.own.take(1)) is not None:
                yield block

    def set_epoch(self, epoch: int) -> None:
        """Select a pass. Does nothing if already in it, and never rewinds a state that was just loaded."""
        check_count("epoch", epoch, least=0)
        self._check_callers(find_callers())
        self._mailbox.catch_up(self._positions)
        for progress in self._positions.all:
            progress.select(epoch)
        self._mailbox.post(self._positions.own.pass_number)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last block handed out, in plain JSON types."""
        own = self._positions.own
        if this_worker():
            return own.state()
        if self._mailbox.workers_have_run:
            raise StateError(
                "DataLoader workers read their own copies of this dataset, so it does not know their position. "
                "Use PackedLoader, or torchdata's StatefulDataLoader and its state_dict()."
            )
        if find_callers().is_torchdata:
            return own.state()
        if (progress := self._positions.in_use()) is own and self._is_read_ahead:
            raise StateError(
                "Accelerate or Lightning reads this dataset's DataLoader one batch ahead, so a resume would skip "
                "that batch. Use PackedLoader."
            )
        return progress.state()

    def load_state_dict(self, state: State) -> None:
        """Continue from a state, or from the list of all ranks' states. Raises StateError if it does not fit."""
        for progress in self._positions.all:
            progress.load(state)
        self._mailbox.post_load(self._positions.own.pass_number)

    def estimate(self, *, full: bool = False) -> Estimate:
        """The tokens and blocks in one epoch over all ranks, from a sample; with `full`, from reading everything."""
        return estimate(self._stream, full)

    def locate(self, document_id: int | torch.Tensor) -> Location:
        """The origin of an entry of the extra `document_ids`. This may read the file up to that row."""
        if int(document_id) < 0:
            raise ValueError(f"{int(document_id)} marks padding or a block's frame, which come from no document")
        index, part, place = self._stream.locate(int(document_id))
        reader = self._stream.corpora[index].reader(part)
        return Location(self._stream.names[index], reader.label, *reader.locate(place))

    def _check_callers(self, callers: Callers) -> None:
        self._is_read_ahead |= callers.splits or callers.is_lightning
        if callers.splits and self._ranks.find(this_worker() is not None)[1] > 1:
            raise StreamPackError(
                "This PackedDataset gives each rank its own share, and Accelerate (or the stock Trainer) would split "
                "that again and train on a fraction. Use streampack.integrations.trainer.PackedTrainer; with "
                "Accelerate, prepare a PackedLoader instead of a DataLoader."
            )
        if callers.is_lightning and not callers.evaluates:
            warn_once("Lightning cannot resume a DataLoader over a PackedDataset exactly. Give it a PackedLoader.")
        elif callers.splits and not callers.is_torchdata:
            warn_once(
                "Accelerate and the stock Trainer do not save this dataset's position, so a resume replays or repeats "
                "data. Use PackedLoader, or streampack.integrations.trainer.PackedTrainer."
            )

    def _begin(
        self,
        progress: Progress,
        is_single: bool,
        threads: int | None = None,
        timeout: float = PEER_TIMEOUT,
        looks_ahead: Callable[[], bool] = lambda: False,
    ) -> None:
        seat, meet = self._ranks.take_seat(self._stream, timeout)
        progress.begin(Loop(seat, threads or cluster.default_threads(), self._presenter(is_single), meet, looks_ahead))

    def _presenter(self, is_single: bool) -> Callable[[Columns], dict[str, Any]]:
        # Not a method: a cycle through `self` would keep a dropped dataset's threads running.
        ranks, shape, is_causal = self._ranks, self._stream.shape, self._stream.is_causal

        def present(fields: Columns) -> dict[str, Any]:
            ranks.check_unchanged()
            return to_batch(fields, shape, is_causal, is_single)

        return present
