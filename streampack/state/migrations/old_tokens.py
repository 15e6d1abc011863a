"""Fitting a run of release 0.1 or 0.2 to today's defaults for control tokens."""

from msgspec.structs import replace

from ...config import Request
from ..diff import match_sources
from ..records import SavedState, Settings
from ..run import stages_for
from ..snapshot import separators_of


def with_todays_tokens(saved: SavedState, request: Request) -> SavedState:
    """Rewrite the record as if the run had always had them. A lane whose window then differs goes back to its cursors.

    Those releases took every name of a control token for that token. The run keeps that where its corpus means them.
    """
    listed = match_sources(saved.run.specs[-1].sources, request.sources)
    parses = [bool(one and (one.special_tokens == "parse" or one.open_question())) for one in listed]
    specs = tuple(
        replace(
            spec,
            settings=_with_separators(spec.settings, request, saved.release),
            sources=tuple(replace(source, parses=own) for source, own in zip(spec.sources, parses, strict=False)),
        )
        for spec in saved.run.specs
    )
    return replace(saved, run=replace(saved.run, specs=specs))


def _with_separators(settings: Settings, request: Request, release: str) -> Settings:
    tokenizer = request.tokenizer
    if tokenizer.has_separator:  # the default was the EOS, even where that ends a turn
        was_ours = tokenizer.separator is None and tokenizer.end_of_text != tokenizer.eos in settings.separators
    else:  # 0.1 took separator=False for the token with the id 0
        was_ours = release == "0.1" and 0 in settings.separators
    if not was_ours or settings.objective != request.objective.name:
        return settings
    separators = separators_of(stages_for(request, settings)[1].packer.special)
    return replace(settings, separators=(settings.separators[0], *separators[1:]))  # another BOS is the user's change
