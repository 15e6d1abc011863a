"""Pretrain a small BERT on masked tokens and sentence pairs, in BERT's two phases. Run it again and it resumes.

Nine tenths of the steps use blocks of 128 tokens. The rest use 512, as a new stream with a new seed.
Text files should have one sentence a line, and a blank line between documents.
"""

import sys
import time

import common
import torch
from transformers import AutoTokenizer, BertConfig, BertForPreTraining, TrainerCallback

from streampack import PackedDataset, SentencePairs
from streampack.integrations.trainer import PackedTrainer, last_complete_checkpoint


class StopAt(TrainerCallback):
    """Stands in for the scheduler."""

    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **others):
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


def run_phase(model, name, steps, block_size, max_predictions, seed, stop_at=None):
    """Whether the phase is finished. Either way, `model` then has its newest weights."""
    output = options.output / name
    checkpoint = last_complete_checkpoint(output)
    if checkpoint and checkpoint.endswith(f"-{steps}"):
        model.load_state_dict(BertForPreTraining.from_pretrained(checkpoint).state_dict())
        return True
    dataset = PackedDataset(
        common.corpus(options),
        tokenizer,
        block_size,
        text=options.text,
        objective=SentencePairs(max_predictions=max_predictions),
        seed=seed,
        epochs=None,
        buffer_bytes=options.buffer_bytes,
    )
    trainer = PackedTrainer(
        model=model,
        args=common.training_arguments(options, output, steps),
        train_dataset=dataset,
        callbacks=[StopAt(stop_at)],
        time_limit=options.time_limit and options.time_limit - (time.monotonic() - began),
    )
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.accelerator.wait_for_everyone()
    if losses := [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]:
        print(f"{name}, to step {trainer.state.global_step} of {steps}: loss {losses[0]:.2f} -> {losses[-1]:.2f}")
    return trainer.state.global_step >= steps


began = time.monotonic()
parser = common.parser(__doc__, tokenizer="google-bert/bert-base-uncased", block_size=128)
parser.add_argument("--stop-at", type=int, help="save and stop after this step of the first phase")
options = parser.parse_args()
tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
torch.manual_seed(0)
sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 256}
model = BertForPreTraining(
    BertConfig(vocab_size=len(tokenizer), max_position_embeddings=4 * options.block_size, **sizes)
)

long_steps = max(1, options.steps // 10)
is_finished = run_phase(
    model, "short", options.steps - long_steps, options.block_size, 20, seed=0, stop_at=options.stop_at
)
is_finished = is_finished and run_phase(model, "long", long_steps, 4 * options.block_size, 80, seed=1)
sys.exit(0 if is_finished else common.REQUEUE)
