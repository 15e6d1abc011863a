"""The command's flags, and the dataset that they describe.

Importing this imports no torch, so that `--help` answers at once.
"""

import argparse
import json
import math
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import __version__
from .._util.checks import WEIGHT
from ..blocks import objectives
from ..blocks.packing.packers import PACKERS
from ..source import DTYPES, FORMATS, ON_ERROR, SAMPLE_BY, SPECIAL_TOKENS, Source
from ..tokenization import processors
from ..tokenization.adapter import load_tokenizer
from ..tokenization.processors.base import TOO_LONG
from ..tokenization.processors.forms import DROPPABLE

if TYPE_CHECKING:
    from ..dataset import PackedDataset
    from ..recipes.recipe import Recipe

# The arguments of `PackedDataset` and of `Source` that have a flag of the same name.
_OF_DATASET = (
    *("block_size", "objective", "packing", "bos", "separator"),  # what a block is
    *("shuffle", "seed", "buffer_bytes", "engine", "lanes"),
)
_OF_SOURCE = (
    *("text", "format", "sample_by", "delimiter", "join_rows", "field", "csv_options", "encoding"),  # what a row is
    *("processor", "special_tokens", "dtype"),  # how it becomes tokens
    *("split", "exclude", "allow_copies", "allow_missing_shards", "sequential"),  # which files are read, and how
    *("on_error", "max_row_bytes", "max_characters"),  # bad and long rows
    *("open_files", "retry_seconds"),
)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return int(text)


def _joining(text: str) -> str | int:
    return _count(text) if text.isdecimal() else text


def _large_count(text: str) -> int:
    with suppress(ValueError):
        if 1 <= float(text) < math.inf:
            return round(float(text))
    raise argparse.ArgumentTypeError(f"expected a number such as 1e10, not {text!r}")


def _weight(text: str) -> float:
    with suppress(ValueError):
        if WEIGHT.holds(float(text)):
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number of at least 0, not {text!r}. The paths go before this flag")


def _page(text: str) -> Path:
    """It is checked at once, since it is written last. A forgotten path would put a data file in its place."""
    if (path := Path(text)).suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise argparse.ArgumentTypeError(f"expected the name of a page to write, such as report.html, not {text!r}")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {str(path.parent)!r}")
    return path


def _json_object(text: str) -> Any:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError(f"""expected JSON, such as '{{"delimiter": ";"}}', not {text!r}""") from None


def _add_inspect(add: Callable[..., None]) -> None:
    add("--html", type=_page, metavar="PATH", help="also write a web page, with charts and sample blocks")
    add("--json", action="store_true", help="print one JSON object")
    add("--full", action="store_true", help="read everything: exact counts and every bad row")
    add("--by", metavar="COLUMN", help="show the tokens for each value or range of this column")
    add("--global-batch", type=_count, default=512, metavar="N", help="blocks in an optimizer step (default: 512)")
    add("--tokens", type=_large_count, metavar="N", help="the run's length, such as 1e10 (default: one epoch)")
    add("--ranks", type=_count, default=1, metavar="N", help="how many GPUs read the corpus (default: 1)")


def _add_peek(add: Callable[..., None]) -> None:
    add("--batch-size", type=_count, metavar="N", help="blocks to show: the global batch (default: 2)")
    add(
        "--state",
        metavar="PATH",
        help="show the batch after this state, with its settings: a JSON file, a torch checkpoint that holds a "
        "state, or a folder from PackedTrainer or torch.distributed.checkpoint",
    )
    add("--step", type=_count, metavar="N", help="show this step of the state's run, counted from 1")
    add("--lanes", type=_count, metavar="N", help="the ranks that the run began with, if no state tells (default: 1)")


def _add_blocks(add: Callable[..., None]) -> None:
    add("--tokenizer", metavar="NAME", help="a Hub name such as gpt2, a folder, a tokenizer.json or a .model")
    add("--block-size", type=_count, metavar="N", help="tokens in a block (default: 1024)")
    add("--objective", choices=list(objectives.BY_NAME), help="default: clm, or mlm for a tokenizer like BERT's")
    add("--packing", choices=list(PACKERS), help="default: concat")
    add("--bos", action="store_true", default=None, help="start each document with the tokenizer's start token")
    add("--bos-token", dest="bos", metavar="TOKEN", help="start each document with this token")
    add(
        "--no-bos",
        dest="bos",
        action="store_false",
        default=None,
        help="start with no token (default: as it tokenizes)",
    )
    add("--separator", metavar="TOKEN", help="the token after each document (default: the tokenizer's own)")
    add("--weights", nargs="+", type=_weight, metavar="W", help="mix the paths as sources, with a weight for each")
    add("--no-shuffle", dest="shuffle", action="store_false", default=None, help="keep the order of the files")
    add("--seed", type=int, metavar="N", help="default: 0")
    add("--buffer-bytes", type=_count, metavar="N", help="text in a window (default: 8 MiB)")
    add("--engine", choices=["auto", "tokenizers"], help="default: auto")


def _add_rows(add: Callable[..., None]) -> None:
    add("--text", metavar="COLUMN", help="the column with the text (default: text)")
    add("--processor", choices=list(processors.BY_NAME), help="how rows become tokens (default: as plain text)")
    add("--may-drop", nargs="+", choices=list(DROPPABLE), help="what a chat template may leave out of a conversation")
    add("--too-long", choices=TOO_LONG[1:], help="what becomes of an example that is longer than a block")
    add("--special-tokens", choices=SPECIAL_TOKENS, help="what a name such as </s> means in a text (default: text)")
    add("--sample-by", choices=SAMPLE_BY, help="what a document is in a text file")
    add("--delimiter", metavar="TEXT", help="the text between the documents of a text file")
    add("--no-delimiter", dest="delimiter", action="store_false", default=None, help="take <|endoftext|> for text")
    add("--join-rows", type=_joining, metavar="START", help="wikitext, blank, a regular expression or a number of rows")
    add("--no-join-rows", dest="join_rows", action="store_false", default=None, help="each row is a document")
    add("--on-error", choices=ON_ERROR, help="what to do with a bad row or a damaged file (default: raise)")
    add("--max-row-bytes", type=_count, metavar="N", help="a longer row is a bad row (default: 256 MiB)")
    add("--max-characters", type=_count, metavar="N", help="keep only the start of a longer document")


def _add_files(add: Callable[..., None]) -> None:
    add("--format", choices=FORMATS, help="default: from each file's extension")
    add("--field", metavar="KEY", help="the key under which a JSON file has its rows")
    add("--csv-options", type=_json_object, metavar="JSON", help='for the CSV reader, such as {"delimiter": ";"}')
    add("--encoding", metavar="NAME", help="default: UTF-8")
    add("--dtype", choices=DTYPES, help="the type of the ids in token files that have no header or index")
    add("--split", metavar="NAME", help="train, validation, test or all (default: train)")
    add("--exclude", action="append", metavar="GLOB", help="files to leave out; can be given several times")
    add("--allow-copies", action="store_true", default=None, help="read files that hold the same text")
    add("--allow-missing-shards", action="store_true", default=None, help="read an incomplete set of shards")
    add("--sequential", action="store_true", default=None, help="read each file from its start only")
    add("--open-files", type=_count, metavar="N", help="how many files or ranges a lane reads at once")
    add("--retry-seconds", type=float, metavar="S", help="how long a read may go on failing")


def _add(add_argument: Callable[..., argparse.Action], flags: list[argparse.Action], name: str, **how: Any) -> None:
    flags.append(add_argument(name, **how))


_COMMANDS = {
    "inspect": ("Estimate a corpus's tokens, blocks and steps, and find its bad rows.", _add_inspect),
    "peek": ("Show decoded blocks, with their documents, masks and padding.", _add_peek),
}


def parse(arguments: list[str] | None) -> argparse.Namespace:
    """`flags` of the result are those of its command."""
    parser = argparse.ArgumentParser(
        prog="streampack",
        description="Look at a corpus as streampack will read it.",
        epilog="To begin: streampack inspect corpus/ --tokenizer gpt2 --html report.html",
    )
    parser.add_argument("--version", action="version", version=f"streampack {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (about, add_own) in _COMMANDS.items():
        usage = "%(prog)s SOURCE [SOURCE ...] --tokenizer NAME [flags]\n       %(prog)s RECIPE [flags]"
        command = commands.add_parser(name, help=about, description=about, usage=usage, prog=f"streampack {name}")
        command.add_argument(
            "source",
            nargs="+",
            metavar="SOURCE",
            help="paths, globs, folders or URLs, read as one corpus; or a recipe in YAML, TOML or JSON",
        )
        command.set_defaults(flags=(flags := list[argparse.Action]()))
        groups = {"what to show": add_own, "the blocks": _add_blocks, "the rows": _add_rows, "the files": _add_files}
        for title, add_flags in groups.items():
            add_flags(partial(_add, command.add_argument_group(title).add_argument, flags))
    options = parser.parse_args((sys.argv[1:] if arguments is None else arguments) or ["--help"])
    parser = commands.choices[options.command]
    # A corpus can be a .json file too, but it needs a tokenizer.
    suffixes = (".yaml", ".yml", ".toml", *[".json"] * (options.tokenizer is None))
    options.is_recipe = len(options.source) == 1 and options.source[0].lower().endswith(suffixes) and not options.format
    if options.is_recipe and (given := _given(options, (*_OF_SOURCE, "weights", "may_drop", "too_long"))):
        parser.error(f"--{next(iter(given)).replace('_', '-')} is for a source, so with a recipe set it in the file")
    if not (options.is_recipe or options.tokenizer):
        parser.error("a corpus needs your model's tokenizer, as in --tokenizer gpt2")
    return options


def _given(options: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(options, name, None)) is not None}


def read_recipe(options: argparse.Namespace, **settings: Any) -> "Recipe":
    """The flags of the dataset take the place of its keys."""
    from ..dataset import PackedDataset
    from ..recipes.recipe import Recipe

    overrides = _given(options, ("tokenizer", *_OF_DATASET)) | {"rank": 0, "world_size": 1}
    try:
        return Recipe(options.source[0], PackedDataset, overrides | settings)
    except ValueError as error:
        if options.source[0].lower().endswith(".json") and not options.tokenizer:
            raise ValueError(f"{str(error).rstrip('.')}. If the file is a corpus, pass --tokenizer.") from error
        raise


def make_dataset(
    options: argparse.Namespace, settings: dict[str, Any], of_sources: list[dict[str, Any]] | None = None
) -> "PackedDataset":
    """`settings` and `of_sources` give what the options leave open. Several of the latter make a mixture."""
    from ..dataset import PackedDataset

    of_sources = of_sources or [{}]
    if options.weights and len(options.weights) != len(options.source):
        raise ValueError(
            f"--weights needs a weight for each path. It has {len(options.weights)} for {len(options.source)}."
        )
    if len(of_sources) not in (1, len(options.source)):
        raise ValueError(f"A mixture of {len(of_sources)} sources needs as many paths, in the same order.")
    paths = [options.source] if len(of_sources) == 1 else options.source
    chosen = _given(options, _OF_SOURCE)
    if options.processor:
        chosen["processor"] = processors.BY_NAME[options.processor]()
    if options.may_drop:
        if options.processor != "chat":
            raise ValueError("--may-drop is for conversations, so pass --processor chat too.")
        chosen["processor"] = processors.Chat(may_drop=options.may_drop)
    if options.too_long:
        if not hasattr(chosen.get("processor"), "too_long"):
            raise ValueError("--too-long needs --processor chat, completion or token-ids.")
        chosen["processor"] = replace(chosen["processor"], too_long=options.too_long)
    sources = [Source(path, **(own | chosen)) for path, own in zip(paths, of_sources, strict=True)]
    tokenizer = _load(options.tokenizer)
    settings = settings | _given(options, _OF_DATASET)
    if "objective" not in settings and "separator" not in settings and _is_for_masking(tokenizer):
        settings["objective"] = "mlm"
    if getattr(objective := settings.get("objective"), "name", objective) == "t5":
        settings.pop("extras", None)
    return PackedDataset(sources, tokenizer, rank=0, world_size=1, **settings)


def _load(name: str) -> Any:
    if (name.startswith((".", "/")) or name.endswith(".json")) and not os.path.exists(name):
        raise ValueError(f"Cannot load the tokenizer {name}: there is no such file or folder.")
    try:
        return load_tokenizer(name)
    except Exception as error:  # transformers and the Hub raise many kinds
        raise ValueError(f"Cannot load the tokenizer {name}: {' '.join(str(error).split())}") from error


def _is_for_masking(tokenizer: Any) -> bool:
    return getattr(tokenizer, "eos_token", "") is None and tokenizer.mask_token is not None
