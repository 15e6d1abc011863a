"""Copies of a `tokenizers.Tokenizer` that give the very same ids.

The library's own copies go through its JSON parser, which misreads the last digit of many Unigram scores. Ties
then break differently: T5 splits a run of dashes another way.
"""

import json
from typing import Any

import tokenizers

_STEPS = ("normalizer", "pre_tokenizer", "post_processor", "decoder")


class Blueprint:
    """A tokenizer without its truncation and padding, safe from later changes to it, and exact when pickled."""

    def __init__(self, backend: Any) -> None:
        self._model = backend.model  # shared: it is large, and neither we nor transformers ever change one
        steps = tokenizers.Tokenizer(tokenizers.models.BPE())
        for name in _STEPS:
            if (step := getattr(backend, name)) is not None:
                setattr(steps, name, step)
        self._steps = steps.to_str()
        self._added = dict(sorted(backend.get_added_tokens_decoder().items()))
        if getattr(self._model, "dropout", None) or getattr(self._model, "alpha", None):
            raise ValueError(
                "This tokenizer samples its tokens (BPE dropout), so no resume could be exact. Turn that off."
            )

    def __getstate__(self) -> dict[str, Any]:
        is_unigram = isinstance(self._model, tokenizers.models.Unigram)
        return {**vars(self), "_model": json.loads(self._model.__getstate__()) if is_unigram else self._model}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(model := self._model, dict):
            scores = list(map(tuple, model["vocab"]))
            self._model = tokenizers.models.Unigram(scores, model["unk_id"], model["byte_fallback"])

    def build(self) -> Any:
        backend = tokenizers.Tokenizer.from_str(self._steps)
        backend.model = self._model
        backend.add_tokens(list(self._added.values()))
        if moved := [token.content for id, token in self._added.items() if backend.token_to_id(token.content) != id]:
            raise ValueError(
                f"The id of the added token {moved[0]!r} does not fit the tokenizer's model, and would change if the "
                "tokenizer were saved and loaded. Do that first."
            )
        return backend
