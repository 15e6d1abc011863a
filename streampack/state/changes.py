"""Naming what differs between a run and a dataset, and deciding whether the run may go on."""

from collections.abc import Collection, Iterable, Iterator
from math import fsum, isclose
from typing import Any, NamedTuple

from ..config import Request
from ..corpus.corpus import Corpus
from ..errors import StateError
from ..tokenization.processors import FillInMiddle
from .records import FUNCTION, PhaseRecord, Settings, SourceRecord, plain
from .run import stages_for
from .snapshot import describe_settings, separators_of

KINDS = ("weights", "sources", "files", "block_size", "packing", "epochs", "objective")
_FIXED_OPTIONS = ("text", "sample_by", "encoding", "quoted", "sequential", "open_files")
_MOST_NAMES = 5


class Change(NamedTuple):
    """One difference, in words."""

    text: str
    kinds: tuple[str, ...] = ()  # any of these in `allow_changes` permits it; with none, nothing does
    remedy: str = ""


def check_allowed(changes: list[Change], allowed: Collection[str]) -> None:
    refused = [change for change in changes if not set(change.kinds) & set(allowed)]
    if not refused:
        return
    if fixed := [change for change in refused if not change.kinds]:
        remedies = dict.fromkeys(
            change.remedy or "Restore that, or start a new run without the state." for change in fixed
        )
        remedy = f"A run cannot change {'that' if fixed == refused else 'all of that'}. {' '.join(remedies)}"
    else:
        needed = [kind for kind in KINDS if kind in {*allowed, *(change.kinds[0] for change in refused)}]
        remedy = (
            f"If you meant that, pass allow_changes={needed} to the PackedDataset, and the run goes on from this "
            "position with the change. Otherwise, restore it."
        )
    raise StateError(
        f"This state belongs to another stream. What changed: {'; '.join(c.text for c in refused)}. {remedy}"
    )


def changed_settings(request: Request, old: Settings) -> Iterator[Change]:
    new = describe_settings(request)
    if old.tokenizer != new.tokenizer:
        yield Change("the tokenizer")
    for name in ("block_size", "packing", "epochs", "objective", "shuffle", "seed", "buffer_bytes"):
        if (was := getattr(old, name)) != (now := getattr(new, name)):
            yield Change(f"{name} (was {was!r}, is {now!r})", (name,) if name in KINDS and name != "objective" else ())
    if old.objective != new.objective:
        return
    for name, now in new.objective_options.items():
        if (was := old.objective_options.get(name, plain(getattr(type(request.objective), name)))) != now:
            kinds = () if FUNCTION in (was, now) else ("objective",)
            yield Change(f"the objective's {name} (was {was!r}, is {now!r})", kinds)
    # Another packing may need other separators, so compare those that the old one would get now.
    if (separators := separators_of(stages_for(request, old)[1].packer.special)) != old.separators:
        yield Change(f"separators (were {list(old.separators)}, are {list(separators)})")


def changed_split(request: Request, old: PhaseRecord) -> Iterator[Change]:
    """It holds for the whole run, and so also for the sources that join it."""
    if (was := old.sources[0].options.get("side")) != (now := list(request.sources[0].options.side or ()) or None):
        yield Change(f"the split (was {_side(was)}, is {_side(now)})")


def changed_options(old: SourceRecord, new: SourceRecord, of: str, corpus: Corpus) -> Iterator[Change]:
    """A cursor counts rows, so nothing may change that decides what the rows are."""
    for name in _FIXED_OPTIONS:
        if (was := getattr(old, name)) != (now := getattr(new, name)) and (
            name != "sample_by" or corpus.may_hold_text_files
        ):
            remedy = f"Pass Source(..., sample_by={was!r}), whose default depends on the packing." * (
                name == "sample_by"
            )
            yield Change(f"{name}{of} (was {was}, is {now})", remedy=remedy)
    # These three choose files, which are compared apart. But they also choose the members of an archive.
    of_members = ("format", "split", "exclude") * corpus.may_hold_archives
    for name in ("delimiter", "field", "csv_options", "max_characters", *of_members):
        if (was := old.options.get(name)) != (now := new.options.get(name)):
            yield Change(f"{name}{of} (was {was!r}, is {now!r})")
    was, now = (record.options.get("processor") for record in (old, new))
    if was != now:
        # The window in use is built once more as it was, so its rows must be of the same kind as now.
        kinds = {(each or {}).get("name", FillInMiddle.name) for each in (was, now)}
        yield Change(f"the processor{of} (was {_named(was)}, is {_named(now)})", ("objective",) * (len(kinds) == 1))
    elif old.options.get("facts") != new.options.get("facts"):
        yield Change(f"the tokenizer's chat template{of}")
    if old.most_epochs != new.most_epochs:
        yield Change(f"epochs of {new.name} (was {old.most_epochs}, is {new.most_epochs})", ("epochs",))


def changed_mixture(old: PhaseRecord, new: PhaseRecord) -> Iterator[Change]:
    """Adding or removing a source moves the others' shares too, so those are compared among themselves."""
    kept = []
    for number, source in enumerate(new.sources):
        was_active = old.reads(number)
        if was_active and source.is_active:
            kept.append(number)
        elif was_active:
            is_paused = source.name in new.idle
            text = f"the source {old.sources[number].name} was {'paused' if is_paused else 'removed'}"
            yield Change(text, ("weights", "sources") if is_paused else ("sources",))
        elif source.is_active:
            what = "brought back" if number < len(old.sources) else "added"
            text = f"the source {source.name} was {what}, with the weight {_schedule(new, number)}"
            yield Change(text, ("weights", "sources") if source.name in old.idle else ("sources",))
    is_same_mixture = (
        len(kept) == sum(source.is_active for source in old.sources) == sum(s.is_active for s in new.sources)
    )
    for tokens in {*old.thresholds, *new.thresholds} if kept else ():
        was, now = (_shares(phase, kept, tokens) for phase in (old, new))
        if was != now if is_same_mixture else not all(map(isclose, was, now)):
            before, after = (
                ", ".join(f"{new.sources[at].name} {_schedule(phase, at)}" for at in kept) for phase in (old, new)
            )
            yield Change(f"the weights (were {before}; are {after})", ("weights",))
            return


def listed_names(verb: str, names: Iterable[str]) -> list[str]:
    """Such as "added a, b and 7 more", or nothing."""
    found = sorted(names)
    more = f" and {len(found) - _MOST_NAMES:,} more" if len(found) > _MOST_NAMES else ""
    return [f"{verb} {', '.join(found[:_MOST_NAMES])}{more}"] if found else []


def _side(side: list[Any] | None) -> str:
    return f"the {'held-out' if side[1] else 'training'} side of validation={side[0]}" if side else "none"


def _named(processor: dict[str, Any] | None) -> str:
    options = ", ".join(
        f"{name}={value!r:.40}" for name, value in (processor or {}).items() if name != "name" and value is not None
    )
    return f"{processor['name']}({options})" if processor else "plain text"


def _shares(phase: PhaseRecord, numbers: list[int], tokens: int) -> list[float]:
    stage = sum(threshold <= tokens for threshold in phase.thresholds) - 1
    weights = [phase.sources[number].weights[stage] for number in numbers]
    return [weight / (fsum(weights) or 1) for weight in weights]


def _schedule(phase: PhaseRecord, number: int) -> str:
    weights = [f"{weight:.4g}" for weight in phase.sources[number].weights]
    stages = (f"{tokens:_}: {weight}" for tokens, weight in zip(phase.thresholds, weights, strict=True))
    return weights[0] if len(weights) == 1 else f"{{{', '.join(stages)}}}"
