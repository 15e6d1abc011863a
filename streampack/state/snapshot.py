"""From a dataset to the records that a state keeps of it."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .._util.packed_json import pack, unpack
from ..blocks.packing.buffer import SpecialTokens
from ..config import ListedSource, Request
from ..corpus.corpus import Corpus
from ..corpus.exclusion import member_globs
from ..corpus.names import common_folder
from ..corpus.plans import FilePlan
from ..tokenization import processors
from ..tokenization.processors import ProcessorOptions
from .records import GroupRecord, PhaseRecord, RunRecord, Settings, SourceRecord, plain


def describe_new_run(request: Request) -> RunRecord:
    sources: list[SourceRecord] = []
    parts = 0
    for listed in request.sources:
        if listed.corpus:
            root = root_of(listed.corpus)
            sources.append(describe_source(listed, listed.corpus, (describe_group(listed.corpus, root, parts),), root))
            parts += len(listed.corpus.counts)
    phase = PhaseRecord(describe_settings(request), tuple(sources), request.thresholds, idle=idle_names(request))
    return RunRecord(2, parts, (phase,))


def idle_names(request: Request) -> tuple[str, ...]:
    return tuple(listed.name for listed in request.sources if not listed.corpus)


def describe_settings(request: Request) -> Settings:
    objective, order = request.objective, request.order
    return Settings(
        request.tokenizer.digest,
        separators_of(request.stages.packer.special),
        request.blocks.block_size,
        objective.name,
        {name: plain(getattr(objective, name)) for name in objective.saved_options},
        request.blocks.packing,
        order.shuffle,
        order.seed,
        order.epochs,
        order.buffer_bytes,
    )


def separators_of(special: SpecialTokens) -> tuple[int | None, ...]:
    return special.before, special.after, *special.head, *special.tail


def describe_source(
    listed: ListedSource, corpus: Corpus, groups: tuple[GroupRecord, ...], root: str | None
) -> SourceRecord:
    source = listed.source
    return SourceRecord(
        listed.name,
        corpus.identity.summary,
        corpus.identity.digest,
        corpus.revision,
        listed.weights,
        plain(listed.options.given_text),
        listed.options.sample_by,
        source.encoding,
        True,
        source.sequential,
        source.open_files,
        groups,
        root,
        source.epochs,
        options=_options_of(listed),
    )


def _options_of(listed: ListedSource) -> dict[str, Any]:
    source, (processor, facts) = listed.source, describe_processor(listed)
    options = {name: getattr(source, name) for name in ("delimiter", "field", "format", "split", "max_characters")}
    options |= {"csv_options": _as_saved(dict(source.csv_options or {})), "exclude": member_globs(source)}
    return {
        name: value
        for name, value in (
            options | {"processor": processor, "facts": facts, "side": list(listed.options.side or ())}
        ).items()
        if value
    }


def _as_saved(value: Any) -> Any:
    return json.loads(
        json.dumps(value, default=lambda other: dict(other) if isinstance(other, Mapping) else plain(other))
    )


def describe_processor(listed: ListedSource) -> tuple[dict[str, Any] | None, dict[str, str]]:
    """Its options, and what else its tokens depend on."""
    if listed.processor_options is None or listed.processor is None:
        return None, {}
    options = {"name": listed.processor_options.name, **vars(listed.processor_options)}
    return _as_saved(options), dict(listed.processor.facts)


def processor_of(saved: Mapping[str, Any] | None) -> ProcessorOptions | None:
    """None for plain text, and for a function, which no state holds."""
    options = dict(saved or {})
    kind = processors.BY_NAME.get(options.pop("name", ""))
    return kind(**options) if kind else None


def with_date_of(old: SourceRecord, new: SourceRecord) -> SourceRecord:
    """A chat template that writes today's date keeps that of the run's first day."""
    was, now = old.options.get("facts", {}), new.options.get("facts", {})
    return (
        replace(new, options=new.options | {"facts": now | {"date": was["date"]}})
        if "date" in was.keys() & now
        else new
    )


def source_arguments(record: SourceRecord) -> dict[str, Any]:
    """The options of a `Source` that reads as the record says."""
    names = ("sample_by", "encoding", "sequential", "open_files")
    options = {name: value for name, value in record.options.items() if name not in ("facts", "side")}
    options |= {"text": record.text or None, "processor": processor_of(options.get("processor"))}
    return options | {name: getattr(record, name) for name in names}


def root_of(corpus: Corpus) -> str | None:
    return None if corpus.listing is None else common_folder([file.label for file in corpus.listing.files])


def describe_group(corpus: Corpus, root: str | None, first_part: int) -> GroupRecord:
    plan = corpus.plan(root or "")
    return GroupRecord(range(first_part, first_part + len(corpus.counts)), pack_plan(plan) if plan else None)


def pack_plan(plan: FilePlan) -> str:
    """Compressed, so that files with numbered names take only a few bytes each."""
    fields = [plan.names, plan.sizes, plan.formats, plan.step, sorted(plan.surveyed.items())]
    return pack(fields)


def unpack_plan(text: str) -> FilePlan:
    names, sizes, formats, step, surveyed = unpack(text)
    return FilePlan(names, sizes, formats, step, dict(surveyed))
