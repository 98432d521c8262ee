"""Lightning: only the head trains; the backbone is frozen and its BatchNorm stays in eval mode."""

import hashlib
import tempfile

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

L.seed_everything(101)
labels = torch.randint(0, 4, (512,))
inputs = torch.randn(4, 16)[labels] + torch.randn(512, 16)

backbone = nn.Sequential(nn.Linear(16, 48), nn.BatchNorm1d(48), nn.ReLU())
with torch.no_grad():
    for chunk in inputs.split(32):
        backbone(chunk)


class Transfer(L.LightningModule):
    def __init__(self, backbone):
        super().__init__()
        self.backbone = backbone.requires_grad_(False).eval()
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(48, 4))

    def train(self, mode=True):
        super().train(mode)
        self.backbone.eval()
        return self

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = nn.functional.cross_entropy(self.head(self.backbone(x)), y)
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        print(f"epoch {self.current_epoch} loss {self.trainer.callback_metrics['loss']:.4f}")

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


model = Transfer(backbone)
loader = DataLoader(TensorDataset(inputs, labels), batch_size=32, shuffle=True)
with tempfile.TemporaryDirectory() as workdir:
    trainer = L.Trainer(
        max_epochs=5,
        accelerator="cpu",
        default_root_dir=workdir,
        logger=False,
        gradient_clip_val=1.0,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, loader)

raw = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print(hashlib.sha256(raw).hexdigest())
