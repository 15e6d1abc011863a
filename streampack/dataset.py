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
from .runtime.tensors import Constant, on_tensor, to_batches
from .state.diff import KINDS
from .state.resume import State
from .state.run import ResumedRun, Run
from .tokenization.adapter import TokenizerAdapter

_MASK_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_UNSAID = Constant(0)  # the usual first position, told from a 0 that the user has chosen


@dataclass(frozen=True)
class Location:
    """Where a document came from.

    Attributes:
        source: The name of its source.
        file: Its file.
        row: Counted from 0. It is the line in a JSONL, CSV or text file, and the row in anything else.
        start: For a piece of a long text file or document of tokens, the characters or tokens before it. Otherwise 0.
    """

    source: str
    file: str
    row: int
    start: int


@dataclass(frozen=True)
class Step:
    """What one step of a run trained on.

    Attributes:
        batch: The blocks of all ranks, with the extra `document_ids`. Blocks of padding alone are left out.
    """

    batch: dict[str, Any]
    _spec: StreamSpec = field(repr=False)
    _fields: Columns = field(repr=False)
    _number: int = field(repr=False)

    def _repr_html_(self) -> str:
        """For a notebook."""
        return step_view(self._spec, self._fields, self._number)

    def locate(self, document_id: int | torch.Tensor) -> Any:
        """Where a document of this step came from, as `PackedDataset.locate` gives it.

        Args:
            document_id: One entry of `batch["document_ids"]`, or a tensor of several.
        """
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
    """Reads raw text, tokenizes it while you train, and gives blocks of `block_size` tokens.

    ```python
    from streampack import PackedDataset, PackedLoader

    dataset = PackedDataset("data/prose", "openai-community/gpt2", block_size=128)  # any folder of text or JSONL
    loader = PackedLoader(dataset, batch_size=8)
    for batch in loader:
        pass  # train with model(**batch).loss; the batch has input_ids and labels

    state = loader.state_dict()  # save it at any step, with your model
    loader.load_state_dict(state)  # in the next job, to go on with the very next batch
    ```

    The documents are joined, with an end-of-text token after each, and cut into blocks. An item is one block, as a dict
    of int64 tensors. Nothing is written to disk. On several GPUs, each process, or *rank*, gets its own share by
    itself.

    It is a stream, so it has no `len()` and no index; `estimate()` gives its size. `split(validation=0.01)` holds out
    text for `evaluate`. For transformers' Trainer, use `PackedTrainer`. Most runs need only the first four arguments.

    Args:
        source: A file, folder, glob or URL, or a list of them, in JSON, Parquet, Arrow, CSV or text, also compressed.
            Or a `datasets.Dataset` or `IterableDataset`, a function that returns rows, or a `Source`, which adds
            options to any of these. A list of `Source`s with weights is a mixture.
        tokenizer: A name on the Hugging Face Hub, a folder, a `tokenizer.json`, a transformers tokenizer, a
            `tokenizers.Tokenizer`, a `tiktoken.Encoding`, or a `SentencePieceProcessor` or its `.model` file. It is
            copied, so add any tokens to it beforehand.
        block_size: The tokens in a block, which is one input of the model.
        text: The column with the text. Dots reach nested fields, as in "meta.body". It can also be a function from a
            row to its text, or to None to drop the row.
        processor: How rows become tokens, such as `Chat()` for conversations. It holds for the sources that name none
            of their own. By default, rows are plain text.
        objective: What the model learns to predict. "clm" is each next token, as in GPT. "mlm" is masked tokens,
            "mlm-nsp" adds BERT's sentence pairs, and "t5" is masked spans. For their options, pass a `CausalLM`,
            `MaskedLM`, `SentencePairs` or `SpanCorruption`. "tokens" gives no labels. It can also be a function
            `(token_ids, seed) -> dict` that makes one block's inputs, with the same shapes for every full block. That
            never sees padding. What it returns for a short block is padded: `input_ids` with the padding token,
            anything named like "label" with -100, and the rest with 0.
        packing: "concat" joins the documents and cuts wherever a block ends. "best-fit" chooses whole documents that
            fill a block well, and "none" puts one document into each block. These two cut only what is longer than a
            block, and pad the rest. All three keep a conversation in one block.
        isolate: Keep the documents of a block from attending to each other. "positions" adds `position_ids` that start
            again at each document, and `use_cache=False`. "flash" also adds the `cu_seq_lens` and `max_length` entries
            of flash attention. "flex" gives a `BlockMask` for FlexAttention as `attention_mask`, and "mask" an additive
            4D mask, for blocks of up to 32,768 tokens. "flash" and "flex" need a `PackedLoader`, and are untested on a
            GPU.
        max_documents: With isolate="flash", how many documents for each block a batch's list of boundaries has room
            for. By default 8, and one more for every 64 tokens. A batch with more gets a longer list and a warning, and
            a compiled model then compiles again.
        first_position: The position id of a document's first token, when isolating. By default 0, or 2 with RoBERTa's
            tokenizer unless the objective is "clm".
        mask_dtype: The type of the mask that isolate="mask" gives; float32 by default. A transformers model gets it in
            its own type either way.
        bos: True starts each document with the tokenizer's start token, and False with none. Or name a token, or its
            id. By default, as the tokenizer does by itself. A BOS that is the EOS too stands once between documents.
        separator: The token, or its id, after each document. By default, the tokenizer's end-of-text token. False adds
            none, and the next start token is then the target that teaches the model to stop.
        shuffle: Whether to read the text in a random order.
        seed: It decides the order and the masks. Give every rank the same one.
        epochs: How often one `for` loop goes through the corpus. None repeats for ever.
        buffer_bytes: How much text is read, tokenized and shuffled in one go, which is called a *window*. More shuffles
            better and takes more memory.
        extras: Further entries for each token. "offsets" are its start and end in the characters of its document,
            "word_ids" the number of its word, and "special_tokens_mask" is 1 for what is no text. "source_ids" is its
            source's index in the mixture, and "document_ids" is what `locate` takes. Padding has the id -1.
        skip_repetition: Take the labels off each block in which 1 to 13 tokens repeat 32 times in a row. That is the
            rule of OLMo 2 (arxiv.org/abs/2501.00656).
        engine: "auto" tokenizes with a faster library where that gives the same ids. "tokenizers" leaves all the work
            to the tokenizer's own library.
        allow_changes: What may differ from the dataset that saved a loaded state. It is True for everything, or one or
            a list of "weights", "sources", "files", "filters", "block_size", "packing", "epochs", "objective" and
            "added_tokens". "objective" covers the options of the objective and the processors, and `special_tokens`.
            The change acts from the next batch on.
        lanes: Into how many shares the corpus is divided, from which the ranks take their blocks. A run keeps this
            number, so that it can resume on other ranks. By default, one for each rank or DataLoader worker of its
            first job.
        rank: This process's place among those that get different data. By default it comes from the loader's mesh,
            torch.distributed, torchrun, srun or mpirun.
        world_size: How many processes get different data. Give it together with `rank`.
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
        """The dataset that a recipe describes. A recipe's keys are the names of the Python arguments.

        ```yaml
        tokenizer: openai-community/gpt2
        block_size: 2048
        epochs: null
        validation: 0.01
        source:
          - data: web/
            name: web
            weight: {0: 0.7, 9e9: 0.4}
            filters: [[int_score, ">=", 3]]
          - balance:
              weight: 0.2
              alpha: 0.3
              sources:
                - data: wiki/
                  name: wiki
                  by: {column: language, values: [en, no, sw]}
          - data: code/*.jsonl
            name: code
            weight: 0.1
            text: content
        ```

        - With `validation`, you get the side to train on, and its `held_out()` gives the other.
        - `from_hub: {name: allenai/c4, config: en}` takes the place of `data`.
        - `by` also takes `weights`, as a mapping or as a list beside `values`. `balance` at the top is for all sources.
        - Options go beside a name, as in `objective: {name: mlm, probability: 0.3}` or `processor: {name: chat, train:
          all}`.
        - In TOML, write None as "none". In a YAML file, `name: no` is text and `shuffle: no` is false. Hydra reads YAML
          by its own rules, so put "no" in quotes there.
        - A recipe runs no code. Pass functions, and tokenizers that need their own code, as `overrides`.

        Args:
            config: A YAML, TOML or JSON file, or a mapping. Relative paths start at the file's folder.
            **overrides: Arguments of `PackedDataset`, which take the place of the recipe's.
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
        """Go to the start of a pass. You do not need this, since each whole loop leads to the next pass.

        It does nothing if that pass is under way, and never undoes a state that was just loaded.

        Args:
            epoch: The number of the pass, from 0.
        """
        refuse_accelerates_dataloader()  # it calls this in the parent, whatever kind of workers it has
        if not self.runtime.is_evaluation:
            self.runtime.registry.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last block handed out, in plain JSON types."""
        return self.runtime.state()

    def load_state_dict(self, state: State) -> None:
        """Go on from a saved position. Call it on every rank. It raises StateError if the state does not fit.

        Args:
            state: What `state_dict` gave. If the ranks have no process group, pass the list of all their states.
        """
        self.runtime.registry.load(self.runtime.restore(state))

    @checked()
    def estimate(self, *, full: bool = False) -> Estimate:
        """The tokens, blocks and documents in one epoch over all ranks, as an `Estimate`.

        It reads a sample. Of a large compressed file that is the first part, so the result is off if the rest is unlike
        it.

        Args:
            full: Read everything, and count exactly.
        """
        return watched(partial(estimate, self.runtime.run.as_new, full), "reading the corpus for an estimate")

    def locate(self, document_id: int | torch.Tensor) -> Any:
        """The `Location` that a document came from. This may read its file up to that row.

        Args:
            document_id: An entry of the extra `document_ids`. A tensor of several gives lists of its shape, with None
                for padding.
        """
        return _locate_all(self.runtime.spec, document_id)

    @checked(validation=Between(0, remedy="It is a share above 0 and below 1, or a number of tokens."))
    def split(self, *, validation: float | Mapping[str, float]) -> tuple["PackedDataset", "PackedDataset"]:
        """Two datasets: one to train on, and one with some documents of each source, which is ready for `evaluate`.

        The first also leaves out exact copies of held-out documents. For that, each job reads those once at its start,
        and there may be at most 10 million of them, or 16 GB.

        The names and sizes of the files decide which rows are held out, and not the seed, the weights or the GPUs. They
        are evenly spaced, but a compressed or CSV file gives its first rows, and a function some of its first 260,000.
        No row is cut, so a source of a few long rows may be far off its share.

        A state remembers the rows, so split before the run begins. In a script that only evaluates, load the state into
        the first dataset too.

        Args:
            validation: A share of each source, such as 0.001, or a number of tokens from each, such as 1_000_000. It
                can also be a dict with either for each source's name. A share gives every tokenizer the same text.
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
        """What a step of a run trained on, as a `Step`. The dataset's own position does not move.

        The text between the state and the step is read again, so a near state is quickest. A state cannot know of skips
        or changes that came after it, and it looks back over only the last few changes.

        Args:
            state: A state of that run, from before or after the step.
            step: The optimizer step, counted from 1.
            global_batch_size: The blocks in a step, over all ranks and accumulation. It must never have changed.
        """
        check_batch("global_batch_size", global_batch_size, self.spec.blocks.block_size)
        position = self.runtime.position_in(state)
        spec, fields = watched(
            partial(blocks_of_step, position, step, {1: global_batch_size}, "document_ids"), "replaying the run"
        )
        (batch,) = to_batches(fields, 1, spec.stages.labeler, self.runtime.mask_dtype or torch.float32)
        return Step(batch, spec, fields, step)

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
