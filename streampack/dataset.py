"""`PackedDataset`."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NoReturn

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from ._util import limits
from ._util.arrays import Columns
from ._util.checks import BLOCK_SIZE, FROM_0, NOT_EMPTY, OWN, Between, check_batch, checked
from ._util.hints import FixedSettings, NoLength
from ._util.threads import watched
from .blocks import objectives
from .blocks.objectives.base import EXTRAS, ISOLATIONS, BlockConfig, Objective
from .blocks.packing.packers import PACKERS
from .blocks.spec import OrderConfig, StreamSpec
from .config import Request
from .corpus.open_corpus import sources_of
from .errors import ArgumentError, StreamPackError
from .formats.options import Text
from .inspection.estimate import Estimate, estimate, steps_in_pass
from .inspection.page import corpus_view, step_view
from .inspection.portions import split
from .inspection.replay import blocks_of_step
from .recipes.recipe import Config, Recipe
from .runtime.cluster import share_lookups
from .runtime.dataset_runtime import DatasetRuntime
from .runtime.frameworks import refuse_accelerates_dataloader
from .runtime.iterator import Batches
from .runtime.loop import Caller
from .runtime.ranks import Ranks
from .runtime.splits import SplitLink, read_held_out_early
from .runtime.tensors import Constant, on_tensor, to_batch
from .state.diff import KINDS
from .state.resume import State
from .state.run import ResumedRun, Run
from .tokenization.adapter import TokenizerAdapter

_MASK_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_UNSAID = Constant(0)  # the usual first position, told from a 0 that the user has chosen


@dataclass(frozen=True)
class Location:
    """Where a document came from."""

    source: str
    file: str
    row: int  # from 0: the line in a JSONL, CSV or text file, and the row in anything else
    start: int  # for a piece of a long text file or document of tokens: the characters or tokens before it; else 0


@dataclass(frozen=True)
class Step:
    """What one step of a run trained on."""

    batch: dict[str, Any]  # the blocks of all ranks, without filler, and with the extra `document_ids`
    _spec: StreamSpec = field(repr=False)
    _fields: Columns = field(repr=False)
    _number: int = field(repr=False)

    def _repr_html_(self) -> str:
        """For a notebook."""
        return step_view(self._spec, self._fields, self._number)

    def locate(self, document_id: int | torch.Tensor) -> Any:
        """As `PackedDataset.locate`, for `batch["document_ids"]`."""
        return _locate_all(self._spec, document_id)


def _locate_all(spec: StreamSpec, given: Any) -> Any:
    try:
        ids = torch.as_tensor(given)
    except (TypeError, ValueError, RuntimeError):
        ids = None
    if ids is None or (ids.numel() and ids.dtype not in (torch.int64, torch.int32)):
        raise ArgumentError("document_id must be an entry of a batch's 'document_ids', or a tensor of those.")
    if ids.numel() == 1:
        return _locate(spec, int(ids))
    # In order, so that each file is read through once.
    distinct, places = np.unique(ids.cpu().numpy(), return_inverse=True)
    found = np.array([_locate(spec, id) if id >= 0 else None for id in distinct.tolist()], object)
    return found[places.reshape(ids.shape)].tolist()


def _locate(spec: StreamSpec, document_id: int) -> Location:
    if document_id < 0:
        raise ValueError(f"The document_id {document_id} marks padding or a block's frame, which come from no document")
    source, reader, place = spec.locate(document_id)
    return watched(
        lambda: Location(source.name, reader.label_of(place), *reader.locate(place)), f"reading {reader.label}"
    )


class PackedDataset(FixedSettings, IterableDataset[dict[str, torch.Tensor]]):
    """Streams raw text as blocks of `block_size` tokens. An item is one block: a dict of int64 tensors.

    Args:
        source: A path, glob, folder or URL, or a list of them; a `datasets.Dataset` or `IterableDataset`;
            a function that returns an iterable; a `Source`; or a list of weighted `Source`s, to mix.
        tokenizer: A Hub name, a folder, a transformers tokenizer, a `tokenizers.Tokenizer`, a `tiktoken.Encoding`,
            or a `SentencePieceProcessor` or the path of its `.model` file.
        block_size: Tokens in a block.
        text: The column, or a function from a row to its text; None from that drops the row.
        processor: How rows become tokens, for the sources that name none; see `Source`. By default, as plain text.
        objective: "clm", "mlm", "mlm-nsp", "t5", or a `CausalLM`, `MaskedLM`, `SentencePairs` or `SpanCorruption`;
            "tokens" for no labels; or a function `(token_ids, seed) -> dict` that makes one block's inputs.
        packing: "concat", "best-fit" or "none". Each keeps an example, such as a conversation, in one block.
        isolate: Keep a block's documents apart, with "positions", "flash", "flex" or "mask".
        max_documents: With isolate="flash": the documents for each block that a batch's boundaries have room for. By
            default 8, and one more for every 64 tokens. A batch with more gets longer boundaries, and a warning.
        first_position: The position id of a document's first token, when isolating. By default 0, or 2 with
            RoBERTa's tokenizer unless the objective is "clm".
        mask_dtype: The type of the mask that isolate="mask" gives; float32 by default. A transformers model gets it
            in its own type either way.
        bos: True starts each document with the tokenizer's start token, and False with none. Or name a token, or its
            id. By default, as the tokenizer does by itself. A BOS that is the EOS too stands once between documents.
        separator: The token, or its id, after each document. By default, the tokenizer's own. False is none.
        shuffle: Whether to shuffle segments of files, documents and blocks.
        seed: Of the order and the masks. The same on every rank.
        epochs: How often one `for` loop goes through the corpus. None repeats for ever.
        buffer_bytes: The text in one window. More shuffles better and takes more memory.
        extras: Any of "offsets", "word_ids", "special_tokens_mask", "document_ids" and "source_ids".
        skip_repetition: Take the labels off each block in which 1 to 13 tokens repeat 32 times in a row.
        engine: "auto", or "tokenizers" to switch the fast engines off.
        allow_changes: What may differ from the dataset of a loaded state. True, or any of "weights", "sources",
            "files", "block_size", "filters", "packing", "epochs" and "objective". The run then goes on with it.
        lanes: How many sequences of blocks are interleaved. By default, one a consumer at the first start.
        rank: The data-parallel rank. By default, from the loader's mesh, torch.distributed or the launcher.
        world_size: The number of data-parallel ranks, given together with `rank`.
    """

    _settable = ("runtime",)

    @checked(
        block_size=BLOCK_SIZE,
        text=NOT_EMPTY,
        objective=objectives.BY_NAME,
        packing=PACKERS,
        isolate=ISOLATIONS,
        max_documents=BLOCK_SIZE,
        first_position=Between(0, limits.BLOCK_TOKENS),
        bos=FROM_0,
        separator=FROM_0,
        seed=Between(0, limits.SEED),
        buffer_bytes=Between(1, limits.WINDOW_BYTES),
        extras=EXTRAS,
        engine=("auto", "tokenizers"),
        allow_changes=KINDS,
        lanes=Between(1, limits.LANES),
        rank=Between(0, limits.LANES - 1),
        world_size=Between(1, limits.LANES),
    )
    def __init__(
        self,
        source: Any,
        tokenizer: Any,
        block_size: int = 1024,
        *,
        text: Text = "text",
        processor: Any = None,
        objective: str | Objective | Callable[[torch.Tensor, int], Mapping[str, Any]] = "clm",
        packing: str = "concat",
        isolate: str | None = None,
        max_documents: int | None = None,
        first_position: int = _UNSAID,
        mask_dtype: torch.dtype | None = None,
        bos: bool | str | int | None = None,
        separator: str | int | Literal[False] | None = None,
        shuffle: bool = True,
        seed: int = 0,
        epochs: int | None = 1,
        buffer_bytes: int = 8 << 20,
        extras: str | Sequence[str] = (),
        skip_repetition: bool = False,
        engine: str = "auto",
        allow_changes: bool | str | Collection[str] = False,
        lanes: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        extras = (extras,) if isinstance(extras, str) else tuple(dict.fromkeys(extras))
        allowed = (
            KINDS if allow_changes is True else [allow_changes] if isinstance(allow_changes, str) else allow_changes
        )
        if isinstance(objective, type):
            raise ArgumentError(f"objective must be an object, and not its class. Pass {objective.__name__}().")
        if callable(objective):
            objective = objectives.BlockFunction(partial(on_tensor, objective))
        elif isinstance(objective, str):
            objective = objectives.BY_NAME[objective]()
        if mask_dtype not in (None, *_MASK_DTYPES):
            raise ArgumentError(f"mask_dtype must be one of {', '.join(map(str, _MASK_DTYPES))}, not {mask_dtype}.")

        adapter = TokenizerAdapter(tokenizer, separator, bos)
        if first_position is _UNSAID:  # a causal model is seldom a RoBERTa, whichever tokenizer it has
            first_position = 0 if isinstance(objective, objectives.CausalLM) else adapter.first_position

        ranks = Ranks(rank, world_size)
        share_lookups()
        request = Request(
            sources_of(source),
            text,
            processor,
            adapter,
            objective,
            BlockConfig(block_size, packing, isolate, first_position, extras, skip_repetition, max_documents),
            OrderConfig(shuffle, seed, epochs, buffer_bytes),
            allow_fast=engine == "auto",
        )
        self.runtime = DatasetRuntime(request, lanes, tuple(allowed or ()), ranks, mask_dtype)

    @classmethod
    @checked()
    def from_config(cls, config: Config, /, **overrides: Any) -> "PackedDataset":
        """The dataset of a recipe: a YAML, TOML or JSON file, or a mapping. No code in it is ever run.

        Its keys are the names of the Python arguments, and `overrides` take their place. Relative paths start at the
        file's folder. With the key `validation` this is the side to train on, and `held_out()` gives the other.
        """
        return cls.from_recipe(Recipe(config, PackedDataset, overrides))

    __len__ = NoLength()

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> NoReturn:
        raise TypeError(
            "A PackedDataset is a stream, so it has no index. To look at its first block, use next(iter(dataset))."
        )

    def __repr__(self) -> str:
        request = self.runtime.request
        settings = {"block_size": request.blocks.block_size, "objective": request.objective.name}
        settings |= {"packing": request.blocks.packing, "isolate": request.blocks.isolate}
        settings |= {name: getattr(request.order, name) for name in ("shuffle", "seed", "epochs")}
        lines = [
            *(listed.describe() for listed in request.sources),
            ", ".join(f"{name}={value!r}" for name, value in settings.items()),
        ]
        return "PackedDataset(\n" + "".join(f"  {line}\n" for line in lines) + ")"

    def _repr_html_(self) -> str:
        """For a notebook: the page of `streampack inspect --html`. It reads a sample, and moves no position."""
        run = Run(self.runtime.request)
        return watched(partial(corpus_view, run, self.ranks.world_size), "reading a sample of the corpus")

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        runtime, own = self.runtime, self.runtime.registry.own
        if (isolate := runtime.spec.blocks.isolate) in ("flash", "flex"):
            raise StreamPackError(
                f"isolate={isolate!r} describes a whole batch, which a DataLoader cannot. Use PackedLoader."
            )
        if get_worker_info():
            return Batches(own, runtime.begin_in_worker())
        runtime.begin(own, runtime.is_evaluation, Caller(runtime.ranks))
        return Batches(own, partial(own.take, 1))

    @checked(epoch=FROM_0)
    def set_epoch(self, epoch: int) -> None:
        """Select a pass. Does nothing if already in it, and never rewinds a state that was just loaded."""
        refuse_accelerates_dataloader()  # it calls this in the parent, whatever kind of workers it has
        if not self.runtime.is_evaluation:
            self.runtime.registry.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last block handed out, in plain JSON types."""
        return self.runtime.state()

    def load_state_dict(self, state: State) -> None:
        """Continue from a state, or from the list of all ranks' states. Raises StateError if it does not fit."""
        self.runtime.registry.load(self.runtime.restore(state))

    @checked()
    def estimate(self, *, full: bool = False) -> Estimate:
        """The tokens and blocks in one epoch over all ranks, from a sample; with `full`, from reading everything."""
        return watched(partial(estimate, self.runtime.run.as_new, full), "reading the corpus for an estimate")

    def locate(self, document_id: int | torch.Tensor) -> Any:
        """The `Location` of an entry of the extra `document_ids`. This may read the file up to that row.

        A tensor of several ids gives lists of its shape, with None for padding.
        """
        return _locate_all(self.runtime.spec, document_id)

    @checked(validation=Between(0, remedy="It is a share above 0 and below 1, or a number of tokens."))
    def split(self, *, validation: float | Mapping[str, float]) -> tuple["PackedDataset", "PackedDataset"]:
        """A dataset to train on, and one with some of each source, whatever its weight, which is ready for evaluation.

        `validation` is a share of each source, such as 0.001; a number of tokens from each, such as 1_000_000; or a
        dict with either for each source's name. The first dataset also leaves out exact copies of held-out documents.
        """
        if self.runtime.request.side:
            raise ValueError("This dataset is one side of a split already.")
        if isinstance(self.runtime.run, ResumedRun):
            raise ValueError("Split the dataset first, and then load the state into its training side.")
        sides = watched(partial(split, self.runtime.request, validation), "choosing the rows to hold out")
        link = SplitLink(sides[0])
        train, held_out = (self.with_request(side, link) for side in sides)
        read_held_out_early(train.runtime.run)
        return train, held_out

    def held_out(self) -> "PackedDataset":
        """The other side of the split that this dataset is the training side of."""
        request = self.runtime.request
        if not request.side or request.is_held_out:
            raise ValueError("This dataset holds nothing out. Call split(), or give its recipe the key 'validation'.")
        portions = {listed.index: listed.portion for listed in request.sources}
        return self.with_request(request.on_side(replace(request.side, is_held_out=True), portions))

    def by_source(self) -> dict[str, "PackedDataset"]:
        """A dataset for each source, whatever its weight, by its name. Each begins at its start."""
        request = self.runtime.request.with_idle_sources()
        request.check_measured_sources()
        sources = (listed for listed in request.sources if listed.measured and listed.measured.segments)
        return {listed.name: self.with_request(request.only(listed)) for listed in sources}

    @checked(state=OWN)
    def peek(self, state: State, step: int, global_batch_size: int) -> Step:
        """Any step of the run that `state` belongs to, counted from 1. The dataset's own position does not move."""
        check_batch("global_batch_size", global_batch_size, self.spec.blocks.block_size)
        position = self.runtime.position_in(state)
        spec, fields = watched(
            partial(blocks_of_step, position, step, {1: global_batch_size}, "document_ids"), "replaying the run"
        )
        return Step(to_batch(fields, spec.stages.labeler, self.runtime.mask_dtype or torch.float32), spec, fields, step)

    # The rest is for the package's own use, and no part of the public API.

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> "PackedDataset":
        dataset = cls(**recipe.arguments)
        return dataset if recipe.validation is None else dataset.split(validation=recipe.validation)[0]

    @property
    def spec(self) -> StreamSpec:
        return self.runtime.spec

    @property
    def ranks(self) -> Ranks:
        return self.runtime.ranks

    @property
    def mask_dtype(self) -> torch.dtype | None:
        return self.runtime.mask_dtype

    def start_engine(self) -> None:
        """It then loads while the program makes its model."""
        self.runtime.request.encoder.start_loading()

    def estimate_steps(self, passes: Iterable[int], size: int) -> tuple[list[int], float]:
        """The steps in each of these passes, with `size` blocks a step over all ranks, and their relative error."""
        found = self.estimate()
        return [steps_in_pass(self.runtime.run.as_new, found, number, size) for number in passes], found.error

    def with_extra(self, extra: str) -> "PackedDataset":
        return self.with_request(self.runtime.request.with_extra(extra))

    def evenly(self) -> "PackedDataset":
        """For an evaluation of a mixture: all of every source, so that its figures do not depend on the weights."""
        request = self.runtime.request
        if len(request.sources) == 1 or request.order.is_evaluation:
            return self
        return self.with_request(request.with_idle_sources().evenly())

    def with_request(self, request: Request, link: SplitLink | None = None) -> "PackedDataset":
        other = copy.copy(self)
        other.runtime = self.runtime.with_request(request, link)
        return other
