"""The share of tokens that the two recipes of full chunks throw away."""

import harness
import numpy as np
import tokenizers

from streampack.tokenization.engines import Fastokens

texts = harness.read_texts(harness.parser(__doc__).parse_args().corpus)
lengths = Fastokens(tokenizers.Tokenizer.from_pretrained(harness.GPT2).to_str(), False).encode(texts).lengths
grouped = np.add.reduceat(lengths, np.arange(0, len(lengths), 1000))
rows = [
    [size, *(f"{(totals % size).sum() / lengths.sum():.2%}" for totals in (lengths, grouped))]
    for size in (128, 1024, 8192)
]
harness.print_table(["Block", "Each document cut by itself", "group_texts"], rows)
