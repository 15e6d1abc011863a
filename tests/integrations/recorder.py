"""A Lightning module that notes its batches."""

import lightning
import torch
from support import digest


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.trained, self.validated = torch.nn.Parameter(torch.zeros(1)), [], []

    def training_step(self, batch):
        self.trained.append(digest(batch))
        return self.weight.sum()

    def validation_step(self, batch):
        self.validated.append(digest(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
