"""The share of tokens that the two recipes of full chunks throw away."""

import harness
import numpy as np

from streampack.tokenization.adapter import TokenizerAdapter
from streampack.tokenization.fast_engines import fast_engine

texts = harness.read_texts(harness.parser(__doc__).parse_args().corpus)
lengths = fast_engine(TokenizerAdapter(harness.GPT2), in_detail=False).encode(texts).lengths
grouped = np.add.reduceat(lengths, np.arange(0, len(lengths), 1000))
rows = [
    [size, *(f"{(totals % size).sum() / lengths.sum():.2%}" for totals in (lengths, grouped))]
    for size in (128, 1024, 8192)
]
harness.print_table(["Block", "Each document cut by itself", "group_texts"], rows)
