"""From a dataset to the records that a state keeps of it."""

import csv
import json
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from .._util.packed_json import pack, unpack
from ..blocks.packing.buffer import SpecialTokens
from ..config import ListedSource, Request
from ..corpus.corpus import Corpus, FilePlan
from ..corpus.drift import NO_DRIFT, Drift
from ..corpus.exclusion import member_globs
from ..corpus.names import common_folder
from ..formats.filters import Filter, saved_form
from ..tokenization import processors
from ..tokenization.processors import ProcessorOptions
from .records import GroupRecord, RowOptions, RunRecord, Settings, SourceRecord, SpecRecord, plain

# zstd's dictionary for a list of files. Like the one in `codec`, it is part of the format.
_PLAN_PRIMER = b'{"names":[".parquet","],"sizes":[],"formats":["jsonl"],"step":256,"surveyed":{},"text":[0,0,false]}'


def describe_new_run(request: Request) -> RunRecord:
    sources: list[SourceRecord] = []
    parts = 0
    for listed in request.sources:
        if listed.corpus:
            root = root_of(listed.corpus)
            group = describe_group(request, listed.corpus, root, parts)
            sources.append(describe_source(listed, listed.corpus, (group,), root))
            parts += len(listed.corpus.counts)
    spec = SpecRecord(describe_settings(request), tuple(sources), request.thresholds, **describe_idle(request))
    return RunRecord(parts, (spec,), balanced=request.balanced)


def describe_idle(request: Request) -> dict[str, Any]:
    """The fields of a `SpecRecord` for the sources with the weight 0."""
    idle = [listed for listed in request.sources if not listed.corpus]
    digests = measured_digests(request)
    return {
        "idle": tuple(listed.name for listed in idle),
        "idle_digests": {listed.name: digests[listed.name] for listed in idle if listed.name in digests},
    }


def measured_digests(request: Request) -> dict[str, str]:
    """On the training side of a split, of each source that holds out rows."""
    sources = request.sources if request.side and not request.is_held_out else []
    return {listed.name: listed.measured.identity.digest for listed in sources if listed.measured}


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
        request.side,
        request.tokenizer.base_digest,
        request.stages.packer.special.stop,
    )


def separators_of(special: SpecialTokens) -> tuple[int | None, ...]:
    return special.before, special.after, *special.head, *special.tail


def describe_source(
    listed: ListedSource, corpus: Corpus, groups: tuple[GroupRecord, ...], root: str | None
) -> SourceRecord:
    processor, facts = describe_processor(listed)
    return SourceRecord(
        listed.name,
        corpus.identity.summary,
        corpus.identity.digest,
        corpus.revision,
        listed.weights,
        describe_options(listed),
        groups,
        root,
        listed.source.epochs,
        processor=processor,
        facts=facts,
        parses=listed.special_tokens == "parse",
        portion=listed.portion,
    )


def describe_options(listed: ListedSource) -> RowOptions:
    source = listed.source
    names = ("encoding", "open_files", "join_rows", "field", "max_characters", "format", "split", "dtype")
    return RowOptions(
        text=plain(listed.options.given_text),
        sample_by=listed.options.sample_by,
        sequential=source.sequential,
        delimiter=source.delimiter,
        csv_options=saved_csv_options(source.csv_options or {}),
        exclude=member_globs(source) or None,
        filters=saved_form(listed.options.filter),
        **{name: plain(getattr(source, name)) or None for name in names},
    )


def saved_csv_options(options: Mapping[str, Any]) -> dict[str, Any] | None:
    """Naming the usual quoting, or saying that there is a header, only confirms it and gives the same rows."""
    usual = ("quoting", csv.QUOTE_MINIMAL), ("fieldnames", None)
    return _as_saved(dict(option for option in options.items() if option not in usual)) or None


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
    if "date" in old.facts.keys() & new.facts:
        return replace(new, facts=new.facts | {"date": old.facts["date"]})
    return new


def source_arguments(record: SourceRecord) -> dict[str, Any]:
    """The options of a `Source` that reads as the record says."""
    options = {name: value for name, value in asdict(record.options).items() if value or value is False}
    return options | {
        "filters": Filter.from_saved(saved) if (saved := record.options.filters) else None,
        "processor": processor_of(record.processor),
        "special_tokens": "parse" if record.parses else "text",
    }


def root_of(corpus: Corpus) -> str | None:
    return None if corpus.listing is None else common_folder([file.label for file in corpus.listing.files])


def describe_group(request: Request, corpus: Corpus, root: str | None, first_part: int) -> GroupRecord:
    plan = corpus.plan(root or "")
    fingerprints = corpus.listing.fingerprints if corpus.listing else ()
    packed, drift = pack_plan(plan) if plan else None, drift_of(request, corpus)
    return GroupRecord(first_part, len(corpus.counts), packed, fingerprints=fingerprints, drift=drift)


def drift_of(request: Request, corpus: Corpus | None) -> Drift:
    return corpus.drift() if corpus and request.order.shuffle else NO_DRIFT


def pack_plan(plan: FilePlan) -> str:
    """Compressed, so that files with numbered names take only a few bytes each."""
    return pack(plan._asdict(), _PLAN_PRIMER)


def unpack_plan(text: str) -> FilePlan:
    fields = unpack(text, primer=_PLAN_PRIMER)
    fields["surveyed"] = {int(part): weights for part, weights in fields["surveyed"].items()}
    return msgspec.convert(tuple(FilePlan(**fields)), FilePlan)
