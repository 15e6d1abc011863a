"""tiktoken and SentencePiece in the loader: against the same vocabulary in transformers, and the bare library."""

import importlib.metadata
import tempfile
import time
from pathlib import Path
from statistics import median

import sentencepiece
import tiktoken
from families import T5, save_sentencepiece
from harness import BATCH, BLOCK, GPT2, SMOL3, parser, print_table, read_texts, write_jsonl
from huggingface_hub import hf_hub_download
from tiktoken_ext.openai_public import r50k_pat_str
from transformers import AutoTokenizer

from streampack import PackedDataset, PackedLoader, Source
from streampack.tokenization.spelling import SPELLING

CL100K = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]|"
    r"\s+(?!\S)|\s"
)
NANOCHAT = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,2}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)
ROUND_CHARACTERS = 24_000_000


def encoding(name, pattern):
    """The Hub's vocabulary in tiktoken, so that both sides have the same one."""
    tokenizer, to_bytes = AutoTokenizer.from_pretrained(name), {ord(own): byte for byte, own in SPELLING.items()}
    added = tokenizer.get_added_vocab()
    ranks = {t.translate(to_bytes).encode("latin-1"): id for t, id in tokenizer.get_vocab().items() if t not in added}
    return tiktoken.Encoding(name, pat_str=pattern, mergeable_ranks=ranks, special_tokens=added)


def cases(scratch):
    mistral = importlib.metadata.distribution("mistral-common").locate_file("mistral_common/data/tokenizer.model.v1")
    yield "tiktoken: gpt2", encoding(GPT2, r50k_pat_str), GPT2
    yield "tiktoken: SmolLM3 with cl100k's pattern", encoding(SMOL3, CL100K), SMOL3
    yield "tiktoken: gpt2 with nanochat's pattern", encoding(GPT2, NANOCHAT), GPT2
    model = sentencepiece.SentencePieceProcessor
    yield "SentencePiece BPE: Mistral", model(str(mistral)), save_sentencepiece(scratch)["Mistral"]
    yield "SentencePiece Unigram: T5", model(hf_hub_download(T5, "spiece.model")), T5


def loader_speed(folder, tokenizer, sample=(), expected=None):
    """Over a whole pass, once the engine has loaded."""
    dataset = PackedDataset(Source(folder, special_tokens="text"), tokenizer, BLOCK)
    dataset.spec.encoder.encode(["a"])
    began = time.process_time()
    tokens = sum(batch["input_ids"].numel() for batch in PackedLoader(dataset, BATCH, threads=1))
    speed = tokens / (time.process_time() - began)
    assert expected is None or dataset.spec.encoder.encode(sample).ids.tolist() == expected, "other ids"
    return speed


def one_round(folder, sample, ours, theirs):
    encode = getattr(ours, "encode_ordinary", ours.encode)
    began = time.process_time()
    lists = list(map(encode, sample))
    bare = sum(map(len, lists)) / (time.process_time() - began)
    own = loader_speed(folder, ours, sample, [id for ids in lists for id in ids])
    return own, own / loader_speed(folder, theirs), own / bare


def main():
    options, rows = parser(__doc__).parse_args(), []
    texts = [text for text in read_texts(options.corpus) if len(text) < 100_000]
    texts = texts[: len(texts) * ROUND_CHARACTERS // sum(map(len, texts))]
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_jsonl(Path(scratch, "corpus"), texts)
        for name, ours, theirs in cases(Path(scratch)):
            rounds = [one_round(folder, texts[at::8], ours, theirs) for at in range(options.runs)]
            speed, *ratios = map(median, zip(*rounds, strict=True))
            rows.append([name, f"{speed / 1e6:.1f}", *(f"{ratio:.2f}" for ratio in ratios)])
    print_table(["Tokenizer", "M tokens a CPU second", "Against transformers' form", "Against the bare library"], rows)


if __name__ == "__main__":
    main()
