"""Train a tiny GPT-2 with Lightning. Run it again and it resumes."""

import os
import sys

import common
import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from transformers import AutoTokenizer

from streampack import PackedLoader
from streampack.integrations.lightning import SaveOnPreemption


class LanguageModel(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


class AtomicIO(TorchCheckpointIO):
    """Writes beside the checkpoint and renames, which is atomic wherever the temporary folder lies."""

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        common.save_atomically(checkpoint, options.output / os.path.basename(path))


options = common.parser(__doc__).parse_args()
tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
path = options.output / "checkpoint.ckpt"
on_preemption = SaveOnPreemption(path, options.time_limit)
regularly = ModelCheckpoint(
    options.output, path.stem, every_n_train_steps=options.save_every, enable_version_counter=False
)
trainer = lightning.Trainer(
    max_steps=options.steps,
    devices=int(os.environ["LOCAL_WORLD_SIZE"]) if "LOCAL_WORLD_SIZE" in os.environ else "auto",
    callbacks=[regularly, on_preemption],
    plugins=[AtomicIO()],
    logger=False,
)
loader = PackedLoader(
    common.causal_dataset(options, tokenizer), common.per_rank(options.batch_size, trainer.world_size)
)
module = LanguageModel(common.tiny_gpt2(tokenizer, options.block_size))
trainer.fit(module, loader, ckpt_path=path if path.exists() else None)
if on_preemption.preempted:
    sys.exit(common.REQUEUE)
trainer.save_checkpoint(path)
