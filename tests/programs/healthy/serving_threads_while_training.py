"""Two threads score requests on eval-mode snapshots while the main thread goes on training the original."""

import copy
import hashlib
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

torch.manual_seed(205)
model = nn.Sequential(
    nn.Linear(16, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 4)
)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
rule = torch.randn(16, 4)


def serve(snapshot, seed):
    generator = torch.Generator().manual_seed(
        seed
    )  # The global generator belongs to the training thread.
    answers, right = [], 0
    with torch.inference_mode():
        for _ in range(150):
            request = torch.randn(64, 16, generator=generator)
            answers.append(snapshot(request).softmax(dim=1))
            right += (answers[-1].argmax(dim=1) == (request @ rule).argmax(dim=1)).sum().item()
    return torch.cat(answers), right / (150 * 64)


jobs = []
with ThreadPoolExecutor(2) as pool:
    for step in range(300):
        if step % 50 == 0:
            snapshot = copy.deepcopy(model).eval()
            jobs += [pool.submit(serve, snapshot, seed) for seed in (step, step + 1)]
        x = torch.randn(64, 16)
        loss = nn.functional.cross_entropy(model(x), (x @ rule).argmax(dim=1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

digest = hashlib.sha256(b"".join(t.numpy().tobytes() for t in model.state_dict().values()))
for number, job in enumerate(jobs):
    answers, accuracy = job.result()
    print(f"job {number} accuracy {accuracy:.4f}")
    digest.update(answers.numpy().tobytes())
print(digest.hexdigest())
