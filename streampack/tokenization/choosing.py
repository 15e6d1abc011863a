"""Choosing the fastest engine that gives the tokenizer's own ids."""

import numpy as np

from ..errors import logger, warn_once
from . import probes
from .adapter import TokenizerAdapter
from .byte_level_details import ByteLevelDetails
from .engines import Encode, Engine, Tokenizers
from .fast_engines import Fastokens, Nanotoken, fast_engine_for
from .wordpiece_details import WordPieceDetails

_DETAILS = {Fastokens: ByteLevelDetails, Nanotoken: WordPieceDetails}


def fast_engine(tokenizer: TokenizerAdapter, in_detail: bool) -> Engine | None:
    """None, with the reason in the log, if only the tokenizer itself will do."""
    reference = tokenizer.reference
    kind = fast_engine_for(reference.backend) if isinstance(reference, Tokenizers) else None
    if kind is None or (in_detail and kind not in _DETAILS):
        what = "gives the offsets and words of" if in_detail else "runs"
        logger.info("streampack: using %s, as no faster engine %s this kind of tokenizer", reference.name, what)
        return None
    assert isinstance(reference, Tokenizers)
    texts = [*probes.HARD, *(text for token in tokenizer.added_tokens for text in probes.around(token))]
    try:
        engine: Engine = kind(reference)
        if (text := _first_difference(engine.encode, reference.encode, texts)) is not None:
            reason = f"gives other ids for {text!r:.80}"
        elif not in_detail:
            return engine
        else:
            engine = _DETAILS[kind](engine, reference, tokenizer)
            if (text := _first_difference(engine.encode_in_detail, reference.encode_in_detail, texts)) is None:
                return engine
            reason = f"gives other offsets or words for {text!r:.80}"
    except ImportError:
        reason = "is not installed (it comes with the extra `fast`)"
    except Exception as error:
        reason = f"cannot run this tokenizer{' with offsets or words' * in_detail} ({error})"
    warn_once(f"using the slower engine `tokenizers`, because {kind.name} {reason}")
    return None


def _first_difference(fast: Encode, reference: Encode, texts: list[str]) -> str | None:
    def differs(texts: list[str]) -> bool:
        found, expected = fast(texts), reference(texts)
        return not np.array_equal(found.lengths, expected.lengths) or not all(
            np.array_equal(found.columns[name], column) for name, column in expected.columns.items()
        )

    return next((text for text in texts if differs([text])), "several texts at once") if differs(texts) else None
