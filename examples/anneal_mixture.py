"""Train a tiny GPT-2 on a mixture that shifts toward a second source near the end. Run it again and it resumes.

The second source has a tenth of the tokens for three quarters of the run, and then seven tenths. Without `--final`,
it is the prose of Python's language reference.
"""

import sys
from pydoc_data.topics import topics

import common
from transformers import AutoTokenizer

from streampack import PackedDataset, Source
from streampack.integrations.trainer import PackedTrainer


def reference():
    return (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))


class CountingTrainer(PackedTrainer):
    """Notes the second source's share of each batch."""

    def compute_loss(self, model, inputs, *arguments, **more):
        shares[self.state.global_step] = (inputs["source_ids"] == 1).float().mean().item()
        return super().compute_loss(model, inputs, *arguments, **more)


parser = common.parser(__doc__)
parser.add_argument("--final", help="the source to end on: a path, glob, folder or URL")
options, shares = parser.parse_args(), {}
tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
switch = options.steps * 3 // 4
tokens = switch * options.batch_size * options.block_size
sources = [
    Source(common.corpus(options), name="main", weight={0: 0.9, tokens: 0.3}, sample_by="paragraph"),
    Source(options.final or reference, name="final", weight={0: 0.1, tokens: 0.7}),
]
dataset = PackedDataset(
    sources,
    tokenizer,
    options.block_size,
    text=options.text,
    epochs=None,
    buffer_bytes=options.buffer_bytes,
    extras=["source_ids"],
)
trainer = CountingTrainer(
    model=common.tiny_gpt2(tokenizer, options.block_size),
    args=common.training_arguments(options, options.output, options.steps),
    train_dataset=dataset,
    time_limit=options.time_limit,
)
trainer.train(resume_from_checkpoint=True)
for name, steps in (("before", range(switch)), ("from", range(switch, options.steps))):
    if found := [shares[step] for step in steps if step in shares]:
        print(f"{name} step {switch}, the final source had {sum(found) / len(found):.0%} of the tokens")
sys.exit(common.REQUEUE if trainer.preempted else 0)
