"""A block as text to read, with its documents, targets and padding told apart."""

from collections.abc import Callable, Iterator
from itertools import accumulate, groupby
from typing import Any, Literal, NamedTuple

from .._util.printing import counted
from ..blocks.spec import StreamSpec
from ..errors import escaped
from ..tokenization.encoded import IGNORED

Block = dict[str, Any]  # one row of each of a batch's entries, as lists


class Span(NamedTuple):
    """A stretch of a block. A heading names the document or the side that follows. No control character is left."""

    kind: Literal["heading", "text", "target", "masked", "added", "padding"]
    text: str
    seen: str = ""  # by the model, in place of a masked word


def has_masks(spec: StreamSpec) -> bool:
    """Whether the loss may leave out some of the text. If not, spans are "text" though all are targets."""
    return spec.stages.labeler.predicts_next and any(
        (source.processor and source.processor.convert) or source.corpus.has_loss_masks for source in spec.active
    )


def pair_of(block: Block) -> str:
    return {0: ", true next segment", 1: ", random next segment"}.get(block.get("next_sentence_label", -1), "")


def spans_of(spec: StreamSpec, block: Block, quickly: bool = False) -> Iterator[Span]:
    """The block needs the extra `document_ids`, if its objective has extras. `quickly` counts no file's lines."""
    return _in_place(spec, block, quickly) if "document_ids" in block else _input_and_target(spec, block)


def _input_and_target(spec: StreamSpec, block: Block) -> Iterator[Span]:
    """For a model with an encoder and a decoder."""
    inputs = block["input_ids"][: sum(block["attention_mask"])]
    for title, ids in (("input", inputs), ("target", [id for id in block["labels"] if id != IGNORED])):
        yield Span("heading", title)
        yield Span("text", escaped(spec.tokenizer.decode(ids), keep_lines=True))


def _in_place(spec: StreamSpec, block: Block, quickly: bool) -> Iterator[Span]:
    decode, ids, documents = spec.tokenizer.decode, block["input_ids"], block["document_ids"]
    predicts_next, special = spec.stages.labeler.predicts_next, spec.stages.packer.special
    labels = block["labels"] if "labels" in block else [IGNORED, *block.get("shift_labels", [IGNORED] * len(ids))[:-1]]
    labels = [IGNORED] * len(ids) if predicts_next and not has_masks(spec) else labels
    filled = max((at + 1 for at, id in enumerate(documents) if id >= 0), default=0) + len(special.tail)
    added = {*special.marks, *special.head, *special.tail}

    originals = (
        ids if predicts_next else [id if label == IGNORED else label for id, label in zip(ids, labels, strict=True)]
    )
    # A masked model's stretches are whole words, so that "un ##believ ##able" is not torn apart.
    words = [0] * filled if predicts_next else list(accumulate(map(_word_start_test(spec), originals[:filled])))

    def kind(at: int) -> tuple[int, int, Literal["target", "added", "text"]]:
        is_target = predicts_next and labels[at] != IGNORED
        return documents[at], words[at], "target" if is_target else "added" if originals[at] in added else "text"

    current, before = -1, list[int]()
    for (document, _, what), places in groupby(range(filled), kind):
        run = list(places)
        if document >= 0 and document != current:
            _, reader, place = spec.locate(document)
            yield Span("heading", escaped(reader.describe(place, quickly)))
            current, before = document, []
        # Decoded after the stretch before it, since a decoder drops the space at the start of a text.
        own = [originals[at] for at in run]
        text, lead = decode([*before, *own]), decode(before)
        text, before = text.removeprefix(lead) if text.startswith(lead) else decode(own), own
        if not predicts_next and any(labels[at] != IGNORED for at in run):
            start, word, end = text.partition(text.strip() or text) if text else ("", "", "")
            yield Span("text", escaped(start, keep_lines=True))
            yield Span("masked", escaped(word), escaped(decode([ids[at] for at in run]).strip()))
            yield Span("text", escaped(end, keep_lines=True))
        else:
            yield Span(what, escaped(text, keep_lines=True))
    if filled < len(ids):
        yield Span("padding", f"{counted(len(ids) - filled, 'token')} of padding")


def _word_start_test(spec: StreamSpec) -> Callable[[int], bool]:
    tokens, model = spec.tokenizer.tokens, getattr(spec.tokenizer.reference.backend, "model", None)
    if prefix := getattr(model, "continuing_subword_prefix", None):
        return lambda id: not tokens[id].startswith(prefix)
    return lambda id: tokens[id].startswith(("\u0120", "\u010a", "\u2581"))  # how vocabularies spell space and line end
