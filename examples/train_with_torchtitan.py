"""A torchtitan recipe that trains its Llama 3 debug model on raw text. It needs torchtitan 0.4.0, and so GPUs.

    torchrun --nproc-per-node 2 -m torchtitan.train --module examples.train_with_torchtitan --config debug_model

Kill it and run it again, and it resumes from its last checkpoint, also on another number of GPUs.
"""

import os
import sysconfig

from huggingface_hub import snapshot_download
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.tokenizer import HuggingFaceTokenizer
from torchtitan.components.validator import Validator
from torchtitan.trainer import Trainer
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

from streampack.integrations.torchtitan import TitanLoader

STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "*.py")


def debug_model(source=STANDARD_LIBRARY, tokenizer_folder=None, block_size=256, held_out=20_000) -> Trainer.Config:
    config = llama3_debugmodel(seq_len=block_size)
    config.hf_assets_path = tokenizer_folder or snapshot_download(
        "HuggingFaceTB/SmolLM2-135M", allow_patterns="tokenizer*"
    )
    # The debug model has room for only 2,048 tokens.
    model, size = config.model, HuggingFaceTokenizer(tokenizer_path=config.hf_assets_path).vocab_size
    model.vocab_size = model.tok_embeddings.num_embeddings = model.lm_head.out_features = size
    config.loss.loss_fn.global_vocab_size = size

    config.training.steps = 40
    config.training.num_tokens_per_microbatch_per_dp_rank = 2 * block_size
    config.training.num_tokens_per_train_step = 8 * block_size  # the same blocks in a step on 1, 2 or 4 GPUs
    config.checkpointer = CheckpointManager.Config(interval=10, last_save_model_only=False)

    config.dataloader = TitanLoader.Config(source=source, validation=held_out, max_num_documents=64)
    config.validator = Validator.Config(freq=20, steps=1000, dataloader=config.dataloader.held_out())
    return config
