"""Corpora in which no token occurs twice, so that counting tokens shows every loss and every repeat."""

import random
from collections import Counter
from functools import cache
from itertools import count, islice
from pathlib import Path

import torch
from support import through_json, write
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from streampack import PackedDataset, PackedLoader

SPECIAL = ["<pad>", "<s>", "</s>", "<mask>", "<unk>"]
WORDS, LETTERS = 16_000, 5_000
CONTROLS = ["<user>", "<assistant>", "<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
CONTROLS += [f"<extra_id_{number}>" for number in range(8)]
CHAT_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}> {{ message.content }} </s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


@cache
def tokenizer(size=WORDS):
    """The word "w7" is the token 7. Each dataset goes through the vocabulary, so a smaller one is quicker."""
    return _word_level(f"w{id}" for id in range(len(SPECIAL), size))


@cache
def letter_tokenizer():
    """For all processors and objectives. A word is one letter, which no cut can damage."""
    return _word_level(map(letter, range(len(SPECIAL), LETTERS)), CONTROLS)


def letter(id):
    return chr(0x4E00 + id)


def _word_level(words, controls=()):
    vocabulary = {word: id for id, word in enumerate([*SPECIAL, *words])}
    vocabulary |= {control: id for id, control in enumerate(controls, start=WORDS)}
    made = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    made.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    made.add_special_tokens([*SPECIAL, *controls])
    made.post_processor = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    return made


class Corpus:
    """Writes files of new words under a folder, and remembers the words of each."""

    def __init__(self, folder, seed=0):
        self.folder, self._rng, self._ids = Path(folder), random.Random(seed), count(len(SPECIAL))
        self.texts = {}

    def documents(self, words):
        texts = []
        while words > 0:
            lines = [list(islice(self._ids, self._rng.randint(1, 7))) for _ in range(self._rng.choice([1, 2, 3, 9]))]
            texts.append("\n".join(" ".join(f"w{id}" for id in line) for line in lines))
            words -= sum(map(len, lines))
        assert lines[-1][-1] < WORDS
        return texts

    def add(self, name, words=400):
        self.texts[name] = self.documents(words)
        return write(self.folder / name, self.texts[name])

    def fill(self, source, files=4, words=400, suffixes=("jsonl", "jsonl.gz", "parquet", "csv")):
        for number in range(files):
            self.add(f"{source}/{number}.{suffixes[number % len(suffixes)]}", words * self._rng.choice([1, 1, 2]))
        return str(self.folder / source)

    def words(self, *prefixes):
        """Of the files whose names start so."""
        return words_in(text for name, texts in self.texts.items() if name.startswith(prefixes or "") for text in texts)


def words_in(texts):
    return Counter(int(word[1:]) for text in texts for word in text.split())


def words_of(batches):
    """The words of the batches as they were before masking. A random second segment is a mere copy, and left out."""
    found = Counter()
    for batch in batches:
        labels = batch.get("labels", batch["input_ids"])
        if labels.shape == batch["input_ids"].shape:
            ids = torch.where(labels == -100, batch["input_ids"], labels)
        else:  # span corruption has moved some words to the labels
            ids = torch.cat([batch["input_ids"], labels], dim=1)
        if "next_sentence_label" in batch:
            ids = ids[(batch["token_type_ids"] == 0) | (batch["next_sentence_label"][:, None] == 0)]
        found.update(_words_among(ids))
    return found


def targets_of(batches):
    """The words that have a label."""
    return Counter(id for batch in batches for id in _words_among(batch.get("shift_labels", batch.get("labels"))))


def _words_among(ids):
    return ids[(ids >= len(SPECIAL)) & (ids < WORDS)].tolist()


def times(words, epochs):
    return Counter(dict.fromkeys(words, epochs))


def dataset(source, block_size=16, vocabulary=WORDS, **options):
    return PackedDataset(source, tokenizer(vocabulary), block_size, **{"buffer_bytes": 1500, **options})


def loader(source, state=None, batch_size=4, **options):
    made = PackedLoader(dataset(source, **options), batch_size, threads=1)
    if state is not None:
        made.load_state_dict(through_json(state))
    return made


def begun(source, steps=20, **options):
    """The words of a run's first steps, and its state after them."""
    first = loader(source, **options)
    batches = list(islice(first, steps))
    assert len(batches) == steps
    return words_of(batches), first.state_dict()
