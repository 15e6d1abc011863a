"""Pretrain a small BERT on masked tokens and sentence pairs, in BERT's two phases. Run it again and it resumes.

Nine tenths of the steps use blocks of 128 tokens, and the rest use 512. It is one run on one stream, so the long
blocks hold text that the short ones have not had. Text files should have a blank line between documents.
"""

import sys
import time

import common
import torch
from transformers import AutoTokenizer, BertConfig, BertForPreTraining, TrainerCallback

from streampack import PackedDataset, PackedTrainer, SentencePairs
from streampack.integrations.trainer import last_complete_checkpoint


class StopAt(TrainerCallback):
    """Saves and stops after one of these steps."""

    def __init__(self, *steps):
        self.steps = steps

    def on_step_end(self, args, state, control, **others):
        if state.global_step in self.steps:
            control.should_save = control.should_training_stop = True


def run_phase(name, first_step, last_step, block_size, max_predictions):
    """Whether the phase is finished."""
    checkpoint = last_complete_checkpoint(options.output)
    if checkpoint and int(checkpoint.rpartition("-")[2]) >= last_step:
        return True
    dataset = PackedDataset(
        common.corpus(options),
        tokenizer,
        block_size,
        text=options.text,
        objective=SentencePairs(max_predictions=max_predictions),
        epochs=None,
        buffer_bytes=options.buffer_bytes,
        allow_changes=["block_size", "objective"],
    )
    trainer = PackedTrainer(
        model=model,
        args=common.training_arguments(options, options.output, options.steps),
        train_dataset=dataset,
        callbacks=[StopAt(last_step, options.stop_at)],
        time_limit=options.time_limit and options.time_limit - (time.monotonic() - began),
    )
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.accelerator.wait_for_everyone()
    history, step = trainer.state.log_history, trainer.state.global_step
    if losses := [entry["loss"] for entry in history if "loss" in entry and entry["step"] > first_step]:
        print(
            f"{name}, to step {step - first_step} of {last_step - first_step}: loss {losses[0]:.2f} -> {losses[-1]:.2f}"
        )
    return step >= last_step


began = time.monotonic()
parser = common.parser(__doc__, tokenizer="google-bert/bert-base-uncased", block_size=128)
parser.add_argument("--stop-at", type=int, help="save and stop after this step, as a scheduler would make it")
options = parser.parse_args()
tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
torch.manual_seed(0)
sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 256}
model = BertForPreTraining(
    BertConfig(vocab_size=len(tokenizer), max_position_embeddings=4 * options.block_size, **sizes)
)

switch = options.steps - max(1, options.steps // 10)
is_finished = run_phase("short", 0, switch, options.block_size, 20)
is_finished = is_finished and run_phase("long", switch, options.steps, 4 * options.block_size, 80)
sys.exit(0 if is_finished else common.REQUEUE)
