"""Under Lightning, one micro-batch divides by an empty union."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)


class Segmenter(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 4))

    def training_step(self, batch, index):
        x, truth = batch
        recall = (self.net(x).sigmoid() * truth).sum(dim=1) / truth.sum(dim=1)
        return 1 - recall.mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


masks = torch.ones(128, 4)
masks[75] = 0
trainer = lightning.Trainer(
    max_epochs=1,
    accelerator="cpu",
    accumulate_grad_batches=4,
    gradient_clip_val=1.0,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(Segmenter(), DataLoader(TensorDataset(torch.randn(128, 4), masks), batch_size=8))
