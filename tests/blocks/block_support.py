"""What the tests of this folder share."""

import json
import tempfile
from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download
from support import XLMR, joined, put
from transformers import AutoTokenizer


@cache
def short_xlmr():
    """XLM-R's tokenizer with its commonest pieces and all its letters. The whole takes seconds for each dataset."""
    saved = json.loads(Path(hf_hub_download(XLMR, "tokenizer.json")).read_bytes())
    *pieces, mask = saved["model"]["vocab"]
    saved["model"]["vocab"] = [*pieces[:8000], *(piece for piece in pieces[8000:] if len(piece[0]) == 1), mask]
    saved["added_tokens"][-1]["id"] = len(saved["model"]["vocab"]) - 1
    with tempfile.TemporaryDirectory() as folder:
        put(Path(folder, "tokenizer.json"), json.dumps(saved))
        put(Path(folder, "tokenizer_config.json"), '{"tokenizer_class": "XLMRobertaTokenizer"}')
        return AutoTokenizer.from_pretrained(folder)


def without_filler(loader):
    """The blocks of a pass, for an objective that has an attention mask. That of a filler block has one position."""
    blocks = joined(loader)
    is_real = blocks["attention_mask"].sum(1) > 1
    return {name: values[is_real] for name, values in blocks.items()}
