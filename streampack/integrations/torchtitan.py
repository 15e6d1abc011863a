"""A data loader for torchtitan's training script."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from typing import Any

import torch

from .._util.checks import OWN, PROCESSES, THREADS, check_fields
from ..blocks.objectives import CausalLM
from ..dataset import PackedDataset
from ..errors import StreamPackError
from ..loader import PackedLoader

_RELEASE = "0.4.0"
if (_found := version("torchtitan")).partition("+")[0] != _RELEASE:
    raise ImportError(
        f"streampack's loader is made for torchtitan {_RELEASE}, and you have {_found}. Each release of torchtitan has "
        f"had another interface for loaders. Run `pip install torchtitan=={_RELEASE}`."
    )

from torchtitan.components.data import DatasetBuildContext, TextCollator, TextSequence  # noqa: E402
from torchtitan.components.data.loader import BaseDataLoader  # noqa: E402
from torchtitan.components.tokenizer import HuggingFaceTokenizer  # noqa: E402

_SET_BY_TORCHTITAN = {
    *("block_size", "objective", "isolate", "first_position", "max_documents", "mask_dtype", "extras"),
    *("rank", "world_size"),
}


class TitanLoader(BaseDataLoader):  # type: ignore[misc]
    """A `PackedLoader` in the form that torchtitan takes. In a recipe, set `config.dataloader` to its `Config`.

    - The tokenizer, the ranks and the block size, `max_context_length`, come from torchtitan. A microbatch must be a
      whole number of blocks. For `Chat`, pass a tokenizer that has the template in `options`.
    - You can resume on another data-parallel size. Keep `num_tokens_per_train_step`, and each step has the same blocks.
    - The ids and targets are those of torchtitan's own loader, but a document's EOS is an input too, with no target.
    - With `repeat=False`, torchtitan saves no checkpoint at the end, and drops a step whose microbatches are not all
      there.

    It works with torchtitan 0.4.0 only. It is tested on CPUs, and not with tensor, pipeline or context parallelism.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):  # type: ignore[misc]
        """The loader's settings, of which `max_num_documents` and `num_mtp_layers` are torchtitan's own.

        A microbatch with more than `max_num_documents` is an error, so be generous, such as one for every 64 tokens.
        Set `num_mtp_layers` for multi-token prediction, as for torchtitan's loader.

        Args:
            source: As for `PackedDataset`.
            options: Further arguments of `PackedDataset`, such as `seed` or `packing`.
            repeat: Whether to read the corpus for ever. If not, it is read once, or `options["epochs"]` times.
            validation: What to keep out of training for `held_out()`, as for `PackedDataset.split`.
            threads: As for `PackedLoader`.
            processes: As for `PackedLoader`.
        """

        source: Any
        options: Mapping[str, Any] = field(default_factory=dict)
        repeat: bool = True
        validation: float | Mapping[str, float] | None = None
        threads: int | None = None
        processes: int | None = None
        _is_held_out: bool = False
        # The two sides of the split that is being trained on, since only they know what a loaded state holds out.
        # torchtitan copies a config before each use, and the copies share this list.
        _split: list[PackedDataset] = field(default_factory=list, repr=False, compare=False)

        def held_out(self) -> "TitanLoader.Config":
            """For torchtitan's validator. It gives the held-out rows once at most, whatever `repeat` says."""
            if self.validation is None:
                raise ValueError("Nothing is held out. Give this config validation=, such as validation=1_000_000.")
            return replace(self, _is_held_out=True)

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        tokenizer: Any,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        **_others: Any,
    ) -> None:
        # Only now, since a recipe sets the fields of a config one by one.
        check_fields(config, TitanLoader.Config, validation=OWN, threads=THREADS, processes=PROCESSES, _split=OWN)
        block_size = min(max_context_length, num_tokens_per_microbatch)
        batch_size, rest = divmod(num_tokens_per_microbatch, block_size)
        if rest:
            raise ValueError(
                f"A microbatch is made of whole blocks of max_context_length={block_size} tokens. Set "
                f"training.num_tokens_per_microbatch_per_dp_rank to a multiple, such as {batch_size * block_size}."
            )
        self.max_num_documents = config.max_num_documents
        self._split = config._split  # noqa: SLF001
        make = partial(_dataset, config, tokenizer, block_size=block_size, rank=dp_rank, world_size=dp_world_size)
        if config.validation is None:
            dataset = make()
        elif config._is_held_out:  # noqa: SLF001
            _, dataset = self._split or make().split(validation=config.validation)
        elif self._split:
            raise ValueError(
                "An open loader trains on this config, so a validator would measure the training data. Give the "
                "validator dataloader=config.dataloader.held_out(). To train once more, close the first loader."
            )
        else:
            dataset, _ = self._split[:] = make().split(validation=config.validation)
        # torchtitan divides a step's loss by the targets of all its microbatches, so one with none does no harm.
        self.loader = PackedLoader(dataset, batch_size, threads=config.threads, processes=config.processes)
        self.loader.with_guarded_loss()
        context = DatasetBuildContext(
            tokenizer=tokenizer,
            max_context_length=max_context_length,
            num_tokens_per_microbatch=num_tokens_per_microbatch,
            read_options=None,
            num_mtp_layers=config.num_mtp_layers,
        )
        self._collate = TextCollator.Config().build(context=context)  # it counts the targets, and pins the memory

    def __iter__(self) -> Iterator[Any]:
        return map(self._microbatch, self.loader)

    def _microbatch(self, batch: Mapping[str, torch.Tensor]) -> Any:
        is_padding = batch["source_ids"] < 0
        # As in torchtitan's own batches, a block's padding is a sequence of its own.
        positions = torch.where(is_padding, is_padding.cumsum(1) - 1, batch["position_ids"])
        documents = int(((positions == 0) & ~is_padding).sum())
        if documents > (self.max_num_documents or documents):
            raise StreamPackError(
                f"A microbatch has {documents:,} documents, and max_num_documents={self.max_num_documents} has no room "
                "for them. streampack fills every block, however short the documents are. Set "
                f"max_num_documents={min(4 * documents, positions.numel())} in this loader's config, and start the job "
                "again. Your checkpoints stay valid."
            )
        columns = {"input_ids": batch["input_ids"], "labels": batch["shift_labels"], "positions": positions}
        columns["padding_mask"] = is_padding
        return self._collate([TextSequence(**{name: rows.flatten().numpy() for name, rows in columns.items()})])

    def state_dict(self) -> dict[str, Any]:
        """It has no key for each rank, so it fits any data-parallel size."""
        return self.loader.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.loader.load_state_dict(state_dict)

    def close(self) -> None:
        self.loader.close()
        if self._split and self._split[0] is self.loader.dataset:
            self._split.clear()


def _dataset(config: TitanLoader.Config, tokenizer: Any, **settings: Any) -> PackedDataset:
    options = dict(config.options)
    if taken := sorted(options.keys() & _SET_BY_TORCHTITAN):
        raise ValueError(f"torchtitan decides {' and '.join(taken)}. Leave that out of the loader's options.")
    if config.repeat and options.setdefault("epochs", None) is not None:
        raise ValueError(f"To stop after epochs={options['epochs']}, also give the loader's config repeat=False.")
    if "tokenizer" not in options:
        options = _tokenizer_options(tokenizer, "separator" in options) | options
    form: dict[str, Any] = {"objective": CausalLM(shift=True), "isolate": "positions", "extras": ["source_ids"]}
    return PackedDataset(config.source, **form, **settings, **options)


def _tokenizer_options(wrapper: Any, has_separator: bool) -> dict[str, Any]:
    """torchtitan puts the BOS and EOS of tokenizer_config.json around a text, whatever the tokenizer itself adds."""
    if type(wrapper).encode is not HuggingFaceTokenizer.encode:
        raise TypeError(
            f"streampack cannot tell how {type(wrapper).__name__} makes its ids. Give the loader's config the same "
            "tokenizer in a form that PackedDataset takes, as options={'tokenizer': ...}."
        )
    if wrapper.eos_id is None and not has_separator:
        raise ValueError(
            f"The tokenizer_config.json in {wrapper.tokenizer_path} names no eos_token, so nothing would end a "
            "document. Give the loader's config one, such as options={'separator': '<|endoftext|>'}."
        )
    bos = False if wrapper.bos_id is None else wrapper.bos_id
    return {"tokenizer": wrapper.tokenizer, "bos": bos, "separator": wrapper.eos_id}
