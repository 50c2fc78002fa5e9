"""A Lightning module, with its sanity check and validation."""

import tempfile

import lightning
import torch
from models import WIDTH, WORDS, tokens
from torch import nn
from torch.utils.data import DataLoader


class Tagger(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True)
        self.table, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, 10)
        self.encoder = nn.TransformerEncoder(layer, 8)

    def training_step(self, batch):
        scores = self.head(self.encoder(self.table(batch)))
        return nn.functional.cross_entropy(scores.flatten(0, 1), batch.flatten() % 10)

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


lightning.seed_everything(0)
with tempfile.TemporaryDirectory() as folder:
    trainer = lightning.Trainer(max_epochs=2, default_root_dir=folder)
    trainer.fit(Tagger(), DataLoader(tokens(24), 8), DataLoader(tokens(8), 8))
