"""Wrote the files beside it, with megatron-core 0.16.1 and datatrove 0.10.1. The tests need neither library.

Run it as `PYTHONPATH=.:tests python tests/reading/token_files/write.py`.
"""

import tempfile
from pathlib import Path

HERE, BOS, EOS = Path(__file__).parent, 1, 2
LENGTHS = [1 + number**2 * 7 % 37 for number in range(60)]
DOCUMENTS = [list(range(5 + sum(LENGTHS[:at]), 5 + sum(LENGTHS[: at + 1]))) for at in range(len(LENGTHS))]


def write_megatron():
    import numpy as np
    import torch
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    (HERE / "megatron").mkdir(exist_ok=True)
    # With --append-eod; and without it, in sentences.
    for name, dtype in (("eod_text_document", np.uint16), ("bare_text_sentence", np.int32)):
        builder = IndexedDatasetBuilder(str(HERE / "megatron" / f"{name}.bin"), dtype)
        for ids in DOCUMENTS:
            for sequence in [[*ids, EOS]] if "eod" in name else [ids[at : at + 9] for at in range(0, len(ids), 9)]:
                builder.add_item(torch.tensor(sequence))
            builder.end_document()
        builder.finalize(str(HERE / "megatron" / f"{name}.idx"))


def write_datatrove():
    from datatrove.data import Document
    from datatrove.pipeline.tokens.tokenizer import DocumentTokenizer
    from unique import tokenizer

    for name, size, has_mask in (("datatrove", 2000, False), ("datatrove_wide_masked", 70_000, True)):
        with tempfile.TemporaryDirectory() as scratch:
            tokenizer(size).save(path := f"{scratch}/tokenizer.json")
            texts = [" ".join(f"w{id}" for id in ids) for ids in DOCUMENTS]
            # The mask leaves out the first two words of each document that has more.
            masks = [[(0, len(" ".join(text.split()[:2])) + 1)] * (text.count(" ") > 1) for text in texts]
            writer = DocumentTokenizer(str(HERE / name), path, save_loss_metadata=has_mask, seed=0)
            assert writer.tokenizer
            writer.tokenizer_name_or_path = "words"  # for the metadata
            writer.run(
                Document(text, "", metadata={"no_loss_ranges": mask}) for text, mask in zip(texts, masks, strict=True)
            )


if __name__ == "__main__":
    write_megatron()
    write_datatrove()
