import gc
import importlib.metadata
import logging
import os
import shutil

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, settings
from support import BERT, GPT2, SMOL2, documents, pretrained, prose, write_files
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from streampack import errors
from streampack.runtime import lookups
from streampack.runtime.store import Store
from streampack.storage import sharing
from streampack.tokenization import encoder

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
logging.getLogger("streampack.start").setLevel(logging.WARNING)  # many tests check that nothing is logged
torch.set_num_threads(1)
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would go through all the libraries' objects


@pytest.fixture(autouse=True)
def fresh_warnings():
    errors._warned.clear()


@pytest.fixture
def fast_engines_made(monkeypatch):
    """The fast engines that have passed their probes in this test. The batches cannot tell whether one was used."""

    def noting(*arguments):
        if engine := choose(*arguments):
            made.append(engine)
        return engine

    made, choose = [], encoder.fast_engine
    monkeypatch.setattr(encoder, "fast_engine", noting)
    return made


@pytest.fixture
def no_read_ahead(monkeypatch):
    """For tests that count what a batch needs. How far the next window has come by then is a matter of timing."""
    monkeypatch.setattr("streampack.runtime.consumer._MOST_WINDOWS_AHEAD", 0)


@pytest.fixture
def become_rank(monkeypatch):
    """Makes this process the next rank of a job that has a store."""
    store = Store(dist.HashStore)
    monkeypatch.setattr("streampack.dataset.share_lookups", lambda: None)
    return lambda: monkeypatch.setattr(sharing, "_share", lookups.SharedLookups(store))


@pytest.fixture(scope="session")
def small():
    """A byte-level BPE that loads in milliseconds, for tests that make hundreds of datasets."""
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(prose(), 600, show_progress=False, special_tokens=["<|endoftext|>", "<mask>"])
    return PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, eos_token="<|endoftext|>", mask_token="<mask>")


@pytest.fixture(scope="session")
def small_folder(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    small.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def small_file(small_folder):
    """The same as a bare tokenizer, with which a new process need not import transformers."""
    return f"{small_folder}/tokenizer.json"


@pytest.fixture(scope="session")
def gpt2():
    return pretrained(GPT2)


@pytest.fixture(scope="session")
def bert():
    return pretrained(BERT)


@pytest.fixture(scope="session")
def smol():
    return pretrained(SMOL2)


@pytest.fixture(scope="session")
def chatty(smol):
    """SmolLM2's pipeline, template and special tokens with a small vocabulary, whose engine loads at once."""
    return smol.train_new_from_iterator([prose()], 900, show_progress=False)


@pytest.fixture(scope="session")
def mistral(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistral")
    model = importlib.metadata.distribution("mistral-common").locate_file("mistral_common/data/tokenizer.model.v1")
    shutil.copy(model, folder / "tokenizer.model")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    return AutoTokenizer.from_pretrained(folder).backend_tokenizer


@pytest.fixture(scope="session")
def texts():
    return documents(300)


@pytest.fixture(scope="session")
def corpus(texts, tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("corpus"), texts, 5)
