"""`balance`: weights that follow from the sizes of the sources."""

import json
import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import msgspec
import xxhash

from .._util.checks import FROM_0, NOT_EMPTY, OWN, WEIGHT, Between, checked
from .._util.threads import watched
from ..blocks.objectives import CausalLM, MaskedLM
from ..blocks.objectives.base import BlockConfig
from ..blocks.spec import OrderConfig
from ..config import ListedSource, Request
from ..formats.options import Text
from ..inspection.estimate import estimate
from ..runtime.cluster import share_lookups
from ..source import BalancedWeight, Source
from ..state.snapshot import describe_options, describe_processor
from ..storage.retries import redact
from ..storage.sharing import once_a_job
from ..tokenization.adapter import TokenizerAdapter

_ALPHA = 0.3
# Sizes are taken with these, whatever the dataset's are, so that a change of the run leaves its weights alone.
_BLOCKS = BlockConfig(1 << 16, "concat", None, 0, ())
_ORDER = OrderConfig(True, 0, 1, 8 << 20)


@checked(
    sources=OWN,
    alpha=Between(0, 1, remedy="For a temperature T, pass 1 / T."),
    weight=WEIGHT._replace(is_above=True),
    text=NOT_EMPTY,
    bos=FROM_0,
    separator=FROM_0,
)
def balance(
    sources: Iterable[Source],
    tokenizer: Any,
    *,
    alpha: float | None = None,
    tokens: float | None = None,
    max_epochs: float | None = None,
    weight: float = 1.0,
    full: bool = False,
    text: Text = "text",
    processor: Any = None,
    bos: bool | str | int | None = None,
    separator: str | int | Literal[False] | None = None,
) -> list[Source]:
    """The same sources, with weights from their estimated tokens. Every rank and every job gets the same ones.

    Give the dataset `epochs=None`, or each source stops after one epoch whatever its weight. A run keeps these weights
    in its state. If you change the files, the filters or these arguments, a resume needs "weights" in `allow_changes`.

    Args:
        sources: Their own weights are replaced, except that a weight of 0 stays.
        tokenizer: The dataset's tokenizer.
        alpha: Weight each source by its tokens to this power: 1 goes by size, and 0 makes all equal. By default 0.3.
        tokens: With `max_epochs`, for UniMax (Chung et al. 2023): how many tokens the run takes from these sources in
            all.
        max_epochs: UniMax shares those tokens as evenly as it can without reading a source more often than this.
        weight: What the weights add up to, for a mixture that has other sources too.
        full: Count every token, and not a sample.
        text: The dataset's `text`.
        processor: The dataset's `processor`.
        bos: The dataset's `bos`.
        separator: The dataset's `separator`.
    """
    sources = _checked(sources)
    if (tokens is None) != (max_epochs is None) or not (alpha is None or tokens is None):
        raise ValueError("Pass alpha= for weights by temperature, or both tokens= and max_epochs= for UniMax.")
    alpha = _ALPHA if alpha is None else alpha

    share_lookups()
    adapter = TokenizerAdapter(tokenizer, separator, bos)
    even = [replace(one, weight=float(_is_read(one))) for one in sources]
    is_like_bert = adapter.mask is not None and adapter.end_of_text is None and separator is None
    request = Request(
        even, text, processor, adapter, MaskedLM() if is_like_bert else CausalLM(), _BLOCKS, _ORDER, allow_fast=True
    )
    read = [listed for listed in request.sources if listed.corpus]
    measured = _digest([*map(_facts, read), full])
    sizes = once_a_job(f"sizes {measured} {adapter.digest} {bos} {separator}", partial(_sizes, request, full))
    if tokens and max_epochs:
        most = [size * min(max_epochs, one.source.epochs or math.inf) for size, one in zip(sizes, read, strict=True)]
        amounts = _unimax(most, tokens)
    else:
        amounts = [size**alpha for size in sizes]
    caps = [listed.source.epochs for listed in read if tokens]
    basis = _digest([measured, caps, *(float(number or 0) for number in (alpha, tokens, max_epochs, weight))])
    for number, (listed, amount) in enumerate(zip(read, amounts, strict=True)):
        # Rounded, since the last digit of a power differs between machines.
        own = BalancedWeight(float(f"{weight * amount / math.fsum(amounts):.6g}"), f"{basis}{number}")
        sources[listed.index] = replace(sources[listed.index], weight=own)
    return sources


def _checked(given: Iterable[Source]) -> list[Source]:
    sources = list(given) if isinstance(given, Iterable) else []
    if not (sources and all(isinstance(source, Source) for source in sources)):
        raise TypeError("sources must be a list of Source objects, such as [Source('en/'), Source('sw/')].")
    if any(len(source.schedule) > 1 for source in sources):
        raise ValueError("balance would replace a source's weight schedule. Add that source to the mixture afterwards.")
    if not any(map(_is_read, sources)):
        raise ValueError("Every source has the weight 0, which balance keeps. Leave the weights out.")
    return sources


def _is_read(source: Source) -> bool:
    return source.schedule[0] > 0


def _sizes(request: Request, full: bool) -> list[int]:
    found = watched(partial(estimate, request.new_stream(), full), "reading the corpus for its weights")
    return [own.tokens for own in found.sources.values()]


def _unimax(limits: list[float], tokens: float) -> list[float]:
    """From the smallest source up, each takes an even part of what is left, or all that it may (Chung et al. 2023)."""
    if (most := math.fsum(limits)) < tokens:
        raise ValueError(
            f"Within their epochs, the sources give about {most:,.0f} tokens, which is less than {tokens:,.0f}. "
            "Raise max_epochs=, lower tokens=, or add text."
        )
    amounts = [0.0] * len(limits)
    for served, index in enumerate(sorted(range(len(limits)), key=limits.__getitem__)):
        amounts[index] = min(limits[index], tokens / (len(limits) - served))
        tokens -= amounts[index]
    return amounts


def _facts(listed: ListedSource) -> list[Any]:
    """What decides a source's size. A run returns to its commit on the Hub, so there it is what the user named."""
    corpus = listed.corpus
    assert corpus is not None
    files = redact(repr((listed.source.data, listed.source.exclude))) if corpus.revision else corpus.identity
    return [listed.source.name, files, describe_options(listed), describe_processor(listed)[0]]


def _digest(facts: list[Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(msgspec.to_builtins(facts, order="deterministic")).encode())
