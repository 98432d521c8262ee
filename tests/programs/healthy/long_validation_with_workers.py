"""A long validation pass over batches from loader workers, under the usual limit of 1024 open files.

Each tensor from a worker holds a file descriptor until it is freed, and the workers never see an update.
"""

import hashlib
import resource

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Tones(Dataset):
    def __init__(self, count):
        self.pitch = torch.randint(0, 4, (count,))
        self.blur = nn.AvgPool1d(3, stride=1, padding=1)

    def __len__(self):
        return len(self.pitch)

    def __getitem__(self, row):
        wave = torch.sin(torch.arange(32) * (self.pitch[row] + 1) / 4) + torch.randn(32)
        return self.blur(wave[None])[0], self.pitch[row]


def main():
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    torch.manual_seed(207)
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    training = DataLoader(
        Tones(512), batch_size=32, shuffle=True, num_workers=2, persistent_workers=True
    )
    for epoch in range(2):
        for wave, pitch in training:
            loss = nn.functional.cross_entropy(model(wave), pitch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch} loss {loss.item():.4f}")

    model.eval()
    digest, right = hashlib.sha256(), 0
    with torch.no_grad():
        for wave, pitch in DataLoader(Tones(600), batch_size=1, num_workers=1):
            logits = model(wave)
            right += (logits.argmax(dim=1) == pitch).sum().item()
            digest.update(logits.numpy().tobytes())
    print(f"validation accuracy {right / 600:.4f}")
    print(digest.hexdigest())


if __name__ == "__main__":
    main()
