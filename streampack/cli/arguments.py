"""The command line's options, and the dataset that they describe."""

import argparse
from typing import Any

from .. import __version__, objectives
from ..dataset import PackedDataset
from ..packing.packers import PACKINGS
from ..sources.source import FORMATS, SAMPLE_BY, Source
from ..tokenization.vocabulary import load_tokenizer

_OF_DATASET = ("block_size", "objective", "packing", "separator", "shuffle", "seed", "buffer_bytes", "engine")
_OF_SOURCE = ("text", "format", "sample_by", "encoding", "quoted", "on_error", "sequential", "max_row_bytes")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return int(text)


def parse(arguments: list[str] | None) -> argparse.Namespace:
    shared = argparse.ArgumentParser(add_help=False)
    add = shared.add_argument
    add("source", nargs="+", help="paths, globs, folders or URLs, read as one corpus")
    add("--tokenizer", required=True, metavar="NAME", help="a Hub name, a folder or a tokenizer.json")
    add("--block-size", type=_count, metavar="N", help="tokens in a block (default: 1024)")
    add("--objective", choices=list(objectives.BY_NAME), help="default: clm, or mlm for a tokenizer like BERT's")
    add("--packing", choices=PACKINGS, help="default: concat")
    add("--separator", metavar="TOKEN", help="the token after each document (default: the tokenizer's own)")
    add("--no-shuffle", dest="shuffle", action="store_false", default=None, help="keep the order of the files")
    add("--seed", type=int, metavar="N", help="default: 0")
    add("--buffer-bytes", type=_count, metavar="N", help="text in a window (default: 8 MiB)")
    add("--engine", choices=["auto", "tokenizers"], help="default: auto")
    add("--text", metavar="COLUMN", help="the column with the text (default: text)")
    add("--format", choices=FORMATS, help="default: from each file's extension")
    add("--sample-by", choices=SAMPLE_BY, help="what a document is in a text file")
    add("--encoding", metavar="NAME", help="default: UTF-8")
    add("--quoted", action=argparse.BooleanOptionalAction, help="whether quotes enclose fields in CSV and TSV")
    add("--on-error", choices=["raise", "skip"], help="what to do with a bad row (default: raise)")
    add("--sequential", action="store_true", default=None, help="read each file from its start only")
    add("--max-row-bytes", type=_count, metavar="N", help="a longer row is a bad row (default: 256 MiB)")

    parser = argparse.ArgumentParser(prog="streampack", description="Look at a corpus as streampack will read it.")
    parser.add_argument("--version", action="version", version=f"streampack {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    about = "estimate a corpus's tokens, blocks and steps, and find its bad rows"
    add = commands.add_parser("inspect", parents=[shared], help=about, description=about).add_argument
    add("--global-batch", type=_count, default=512, metavar="N", help="blocks in an optimizer step (default: 512)")
    add("--full", action="store_true", help="read everything: exact counts and every bad row")
    add("--json", action="store_true", help="print one JSON object")

    about = "show decoded blocks, with their documents, masks and padding"
    add = commands.add_parser("peek", parents=[shared], help=about, description=about).add_argument
    add("--batch-size", type=_count, default=2, metavar="N", help="blocks to show: the global batch (default: 2)")
    add(
        "--state",
        metavar="PATH",
        help="show the batch after this state, with its settings: a JSON file, a torch checkpoint that holds a "
        "state, or a PackedTrainer checkpoint folder",
    )
    add("--weights", nargs="+", type=float, metavar="W", help="mix the sources with these weights")
    return parser.parse_args(arguments)


def make_dataset(
    options: argparse.Namespace, settings: dict[str, Any], of_sources: list[dict[str, Any]] | None = None
) -> PackedDataset:
    """`settings` and `of_sources` give what the options leave open. Several of the latter make a mixture."""

    def given(names: tuple[str, ...]) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(options, name)) is not None}

    of_sources = of_sources or [{}]
    if len(of_sources) not in (1, len(options.source)):
        raise ValueError(f"A mixture of {len(of_sources)} sources needs as many paths, in the same order.")
    paths = [options.source] if len(of_sources) == 1 else options.source
    sources = [Source(path, **(own | given(_OF_SOURCE))) for path, own in zip(paths, of_sources, strict=True)]
    tokenizer = _load(options.tokenizer)
    settings = settings | given(_OF_DATASET)
    if "objective" not in settings and "separator" not in settings and _is_for_masking(tokenizer):
        settings["objective"] = "mlm"
    return PackedDataset(sources, tokenizer, rank=0, world_size=1, **settings)


def _load(name: str) -> Any:
    try:
        return load_tokenizer(name)
    except Exception as error:  # transformers and the Hub raise many kinds
        raise ValueError(f"Cannot load the tokenizer {name}: {' '.join(str(error).split())}") from error


def _is_for_masking(tokenizer: Any) -> bool:
    return getattr(tokenizer, "eos_token", "") is None and tokenizer.mask_token is not None
