import os

import pytest
import torch
from hypothesis import HealthCheck, settings
from support import BERT, GPT2, SMOL2, documents, pretrained, prose, write_files
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

from streampack import errors

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
torch.set_num_threads(1)
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def fresh_warnings():
    errors._warned.clear()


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
def texts():
    return documents(300)


@pytest.fixture(scope="session")
def corpus(texts, tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("corpus"), texts, 5)
