"""Train a tiny GPT-2 with transformers' Trainer. Run it again and it resumes."""

import sys

import common
from transformers import AutoTokenizer

from streampack.integrations.trainer import PackedTrainer

options = common.parser(__doc__).parse_args()
tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
trainer = PackedTrainer(
    model=common.tiny_gpt2(tokenizer, options.block_size),
    args=common.training_arguments(options, options.output, options.steps),
    train_dataset=common.causal_dataset(options, tokenizer),
    time_limit=options.time_limit,
)
trainer.train(resume_from_checkpoint=True)
trainer.accelerator.wait_for_everyone()
sys.exit(common.REQUEUE if trainer.preempted else 0)
