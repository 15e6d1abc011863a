"""A run from release 0.2 keeps exactly its held-out rows, and stops training on their copies."""

import json
import shutil
from collections import Counter
from itertools import islice

import pytest
from old_splits import STATES, WEIGHTS, WORDS, loader_of, rows, split, words_of, write
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

from streampack import DataError, PackedLoader, evaluate
from streampack.integrations.trainer import PackedTrainer

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")

SAVED = json.loads(STATES.read_text())
HELD_OUT = Counter(SAVED["held_out"])


@pytest.mark.parametrize("kind", ["loader", "workers"])
def test_the_run_keeps_its_held_out_rows_and_loses_only_their_copies(tmp_path, kind):
    state, seen = SAVED[kind]["state"], Counter()
    assert HELD_OUT.keys() & SAVED[kind]["handed"]
    for steps in (3, None):  # the second job resumes from a state of this release
        train, validation = split(write(tmp_path))
        early = PackedLoader(validation, 32)
        assert words_of(early) != HELD_OUT
        (loader := loader_of(train, kind)).load_state_dict(state)
        seen += words_of(islice(loader, steps))
        apart = (words_of(PackedLoader(own, 32)) for own in validation.by_source().values())
        assert words_of(early) == sum(apart, Counter()) == HELD_OUT
        state = loader.state_dict()
    listed = (word for name, own in rows().items() if WEIGHTS[name.partition("/")[0]] for word in own)
    owed = Counter(word for word in listed if word not in HELD_OUT) - Counter(SAVED[kind]["handed"])
    assert not seen.keys() & HELD_OUT and not owed - seen and (seen - owed).total() < 2 * 2 * 20_000 / 350


def test_sources_of_which_the_run_holds_out_nothing(tmp_path):
    shutil.rmtree(write(tmp_path) / "idle")
    train, validation = split(tmp_path)
    train.load_state_dict(SAVED["loader"]["state"])
    assert next(iter(train)) and list(validation.by_source()) == ["web", "news"]

    train, validation = split(write(tmp_path))
    apart, model = validation.by_source(), GPT2LMHeadModel(GPT2Config(vocab_size=WORDS, n_embd=4, n_layer=1, n_head=1))
    train.load_state_dict(SAVED["loader"]["state"])
    logged = PackedTrainer(model, TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True, report_to=[])).evaluate(
        apart
    )
    assert [name for name in logged if name.endswith("_loss")] == ["eval_web_loss", "eval_news_loss"]
    with pytest.raises(DataError, match="holds out none"):
        evaluate(model, apart["tiny"])
