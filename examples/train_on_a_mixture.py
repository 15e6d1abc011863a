"""Train a tiny GPT-2 on prose, on code with fill-in-the-middle, and on conversations. Run it again and it resumes.

The code is Python's standard library. Without `--chat`, the conversations are made up from its docstrings.
"""

import builtins
import inspect
import sys
import sysconfig
from pathlib import Path
from statistics import fmean

import common
from transformers import AutoTokenizer

from streampack import Chat, FillInMiddle, PackedDataset, Source
from streampack.integrations.trainer import PackedTrainer

TEMPLATE = (
    "{% for message in messages %}{{ '<|' + message.role + '|>' + message.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def code():
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        yield path.read_text("utf-8")


def conversations():
    for name, value in sorted(vars(builtins).items()):
        if callable(value) and (answer := (inspect.getdoc(value) or "").partition("\n")[0]):
            yield [{"role": "user", "content": f"What does {name} do?"}, {"role": "assistant", "content": answer}]


parser = common.parser(__doc__)
parser.add_argument("--chat", help="conversations: a path, glob, folder or URL")
options = parser.parse_args()
tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
tokenizer.add_tokens(["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<|user|>", "<|assistant|>"], special_tokens=True)
tokenizer.chat_template = tokenizer.chat_template or TEMPLATE
sources = [
    Source(common.corpus(options), name="prose", weight=0.5, sample_by="paragraph"),
    Source(code, name="code", weight=0.3, processor=FillInMiddle(rate=0.5)),
    Source(options.chat or conversations, name="chat", weight=0.2, processor=Chat()),
]
dataset = PackedDataset(
    sources, tokenizer, options.block_size, text=options.text, epochs=None, buffer_bytes=options.buffer_bytes
)
arguments = common.training_arguments(options, options.output, options.steps)
arguments.logging_steps = 1
trainer = PackedTrainer(
    model=common.tiny_gpt2(tokenizer, options.block_size),
    args=arguments,
    train_dataset=dataset,
    time_limit=options.time_limit,
)
trainer.train(resume_from_checkpoint=True)
losses, stats = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], trainer.train_loader.stats
print(f"loss {fmean(losses[:5]):.2f} -> {fmean(losses[-5:]):.2f}, on {stats.targets:,} of {stats.tokens:,} tokens")
sys.exit(common.REQUEUE if trainer.preempted else 0)
