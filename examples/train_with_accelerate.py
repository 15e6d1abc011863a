"""Train a tiny GPT-2 with Accelerate. Run it again and it resumes."""

import sys
from itertools import islice

import common
import torch
from accelerate import Accelerator
from transformers import AutoTokenizer

from streampack import PackedLoader, Preemption

options = common.parser(__doc__).parse_args()
accelerator = Accelerator(cpu=not torch.cuda.is_available())
tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
batch_size = common.per_rank(options.batch_size, accelerator.num_processes)
loader = PackedLoader(common.causal_dataset(options, tokenizer), batch_size)
model = common.tiny_gpt2(tokenizer, options.block_size)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=3e-3), loader)

step = max((int(folder.name.removeprefix("step-")) for folder in options.output.glob("step-*")), default=0)
if step:
    accelerator.load_state(options.output / f"step-{step}")

with Preemption(options.time_limit) as preemption:
    for batch in islice(loader, max(0, options.steps - step)):
        loss = model(**batch).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        accelerator.print(f"step {step}: loss {loss.item():.2f}", flush=True)
        if preemption.should_stop() or step % options.save_every == 0 or step == options.steps:
            # Renamed once it is whole, so that a kill while saving leaves no half checkpoint to pick.
            accelerator.save_state(options.output / "unfinished")
            accelerator.wait_for_everyone()
            if accelerator.is_main_process:
                (options.output / "unfinished").rename(options.output / f"step-{step}")
            accelerator.wait_for_everyone()
        if preemption.stopped:
            break
accelerator.end_training()
sys.exit(0 if step >= options.steps else common.REQUEUE)
