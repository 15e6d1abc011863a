"""Whether a saved state fits a dataset."""

from dataclasses import replace

from ..errors import StateError
from ..sources.opening import open_corpus
from ..sources.source import HubDataset
from ..stream.rules import RULES, OrderRules
from ..stream.spec import SourceSpec, StreamSpec
from .records import SavedState, Settings, SourceRecord, plain, record_of, settings_of


def fit(spec: StreamSpec, saved: SavedState) -> StreamSpec:
    """The stream that the state belongs to. Raises StateError if the dataset gives another."""
    spec = _under_rules(spec, RULES[saved.settings.rules])
    if len(spec.sources) == len(saved.sources):
        pairs = zip(spec.sources, saved.sources, strict=True)
        spec = replace(spec, sources=tuple(_at_revision(spec, source, record.revision) for source, record in pairs))
    changes = _changed_settings(spec, saved.settings) + _changed_sources(spec, saved.sources)
    if changes:
        raise StateError(
            f"This state belongs to another stream. What changed: {'; '.join(changes)}. Restore that, or start a "
            "new stream without the state."
        )
    return spec


def _under_rules(spec: StreamSpec, rules: OrderRules) -> StreamSpec:
    sources = []
    for source in spec.sources:
        options = replace(source.corpus.options, reads_whole_first_line=rules.reads_whole_first_line)
        sources.append(replace(source, corpus=source.corpus.with_options(options)))
    return replace(spec, sources=tuple(sources), order=replace(spec.order, rules=rules))


def _at_revision(spec: StreamSpec, source: SourceSpec, revision: str | None) -> SourceSpec:
    """Look up a Hub dataset again at the commit that a state remembers, unless the user chose one."""
    corpus, data = source.corpus, source.corpus.source.data
    if not isinstance(data, HubDataset) or data.revision or revision in (None, corpus.revision):
        return source
    return replace(source, corpus=open_corpus(corpus.source, corpus.options, spec.order.buffer_bytes, revision))


def _changed_settings(spec: StreamSpec, saved: Settings) -> list[str]:
    now = vars(settings_of(spec))
    before = vars(saved) | {"objective_options": now["objective_options"]}
    changes = [
        "the tokenizer" if name == "tokenizer" else f"{name} (was {before[name]!r}, is {value!r})"
        for name, value in now.items()
        if before[name] != value
    ]
    for name, value in now["objective_options"].items() if saved.objective == spec.objective.name else ():
        if (was := saved.objective_options.get(name, plain(getattr(type(spec.objective), name)))) != value:
            changes.append(f"the objective's {name} (was {was!r}, is {value!r})")
    return changes


def _changed_sources(spec: StreamSpec, saved: list[SourceRecord]) -> list[str]:
    if len(saved) != len(spec.sources):
        return [f"the number of sources (was {len(saved)}, is {len(spec.sources)})"]
    changes = []
    for source, record in zip(spec.sources, saved, strict=True):
        before, now = vars(record), vars(record_of(source))
        of = f" of {source.name}" if len(saved) > 1 else ""
        differing = [key for key in now if key != "name" and before[key] != now[key]]
        changes += [f"{key}{of} (was {before[key]}, is {now[key]})" for key in differing if key != "digest"]
        if "digest" in differing and "files" not in differing:
            changes.append(f"files{of} (their names, order or sizes, or a dataset's rows)")
    return changes
