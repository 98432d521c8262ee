"""Trainings that do not learn, their fixed twins, and healthy ones that look like them.

A scene marks the line to be blamed with `# here`, and one that must be shown with `# also`.
"""

from support.scenes import Scene

HEAD = """\
import math, random
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset
torch.manual_seed(0); random.seed(0); np.random.seed(0)
def blobs(count, classes=4, width=12, spread=1.5):
    labels = torch.randint(classes, (count,))
    return spread * torch.randn(classes, width)[labels] + torch.randn(count, width), labels
def mlp(*sizes, act=nn.ReLU):
    layers = [m for a, b in zip(sizes, sizes[1:]) for m in (nn.Linear(a, b), act())]
    return nn.Sequential(*layers[:-1])
def fit(model, optimizer, batches, epochs=1, criterion=F.cross_entropy, scheduler=None):
    for _ in range(epochs):
        for x, y in batches:
            loss = criterion(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if scheduler:
                scheduler.step()
    print(f"{loss.item():.6f} {torch.rand(1).item():.6f}")
def loader_of(x, y, size=32, shuffle=True):
    return DataLoader(TensorDataset(x, y), size, shuffle=shuffle)
"""

STUCK = {
    "adam_at_a_rate_for_sgd": Scene(
        "learning/rate",
        ["too high", "are dead", "by update", "`LEARNING_RATE` = "],
        """
        LEARNING_RATE = 0.5 if BUG else 3e-3  # here
        x, y = blobs(640)
        model = mlp(12, 16, 16, 16, 16, 4)
        optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE)  # also
        fit(model, optimizer, loader_of(x.sigmoid(), y), 5)
        """,
        True,
    ),
    "default_of_an_option_too_low": Scene(
        "learning/rate",
        ["too low", "have moved by"],
        """
        import argparse
        def main():
            parser = argparse.ArgumentParser()
            parser.add_argument("--lr", type=float, default=1e-5 if BUG else 0.1)  # here
            args = parser.parse_args([])
            model = mlp(12, 32, 4)
            optimizer = torch.optim.SGD(model.parameters(), lr=args.lr)  # also
            fit(model, optimizer, loader_of(*blobs(640)), 4)
        main()
        """,
        True,
    ),
    "schedule_that_returns_a_rate": Scene(
        "learning/rate",
        ["too low", "schedule's factor", "1e-06"],
        """
        model = mlp(12, 32, 4)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
        def warm_up(step):
            return (1e-3 if BUG else 1) * min(1, (step + 1) / 10)  # also
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up)  # here
        fit(model, optimizer, loader_of(*blobs(640)), 4, scheduler=scheduler)
        """,
        True,
    ),
    "raw_readings": Scene(
        "learning/input-scale",
        ["saturated", "unscaled", "Normalise"],
        """
        class Readings(Dataset):
            def __init__(self, values, labels):
                self.values, self.labels = values, labels
            def __len__(self):
                return len(self.labels)
            def __getitem__(self, index):
                return self.values[index].float(), self.labels[index]  # also
        signal, labels = blobs(640)
        counts = 2000 + 40 * signal if BUG else signal  # also
        model = mlp(12, 32, 4, act=nn.Tanh)
        optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
        fit(model, optimizer, DataLoader(Readings(counts, labels), 32, shuffle=True), 4)
        """,
        True,
    ),
    "negative_biases": Scene(
        "learning/dead-units",
        ["are dead", "the constant -8"],
        """
        model = mlp(12, 32, 32, 4)
        for layer in model[::2]:
            nn.init.constant_(layer.bias, -8.0 if BUG else 0.01)  # here
        fit(model, torch.optim.Adam(model.parameters(), 3e-3), loader_of(*blobs(640)), 4)
        """,
        True,
    ),
    "signal_that_fades": Scene(
        "learning/dead-units",
        ["initialised with", "standard deviation"],
        """
        model = mlp(12, 24, 24, 24, 4)
        for layer in model[::2]:
            layer.weight.data.normal_(0, 0.005 if BUG else 0.3)  # here
            layer.bias.data.zero_()
        fit(model, torch.optim.SGD(model.parameters(), 0.1), loader_of(*blobs(640)), 4)
        """,
        True,
    ),
    "all_zeros_by_hand": Scene(
        "learning/zero-start",
        ["`hidden` and `output`", "exactly 0"],
        """
        x, y = blobs(200)
        start = torch.zeros if BUG else torch.randn
        hidden = start(12, 16, requires_grad=True)  # here
        output = start(16, 4, requires_grad=True)  # also
        optimizer = torch.optim.SGD([hidden, output], 0.1)
        fit(lambda x: (x @ hidden).relu() @ output, optimizer, [(x, y)], 20)
        """,
        True,
    ),
    "both_halves_of_an_adapter": Scene(
        "learning/zero-start",
        ["`model.down` and `model.up`"],
        """
        class Adapted(nn.Module):
            def __init__(self):
                super().__init__()
                self.base, self.head = nn.Linear(12, 12).requires_grad_(False), nn.Linear(12, 4)
                self.down = nn.Parameter(torch.randn(12, 2) * (not BUG))  # here
                self.up = nn.Parameter(torch.zeros(2, 12))  # also
            def forward(self, x):
                return self.head(self.base(x) + x @ self.down @ self.up)
        model = Adapted()
        trained = [p for p in model.parameters() if p.requires_grad]
        fit(model, torch.optim.AdamW(trained, 1e-2), loader_of(*blobs(640)))
        """,
        True,
    ),
    "sigmoid_before_prices": Scene(
        "learning/output-range",
        ["between 0 and 1", "`sigmoid`"],
        """
        x = torch.randn(640, 6)
        prices = 20 + 3 * x[:, :1] + x[:, 1:2]
        last = nn.Sigmoid() if BUG else nn.Identity()  # here
        model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 1), last)
        optimizer = torch.optim.Adam(model.parameters(), 3e-2)
        fit(model, optimizer, loader_of(x, prices), 2, F.mse_loss)
        """,
        True,
    ),
    "relu_before_signed_targets": Scene(
        "learning/output-range",
        ["above 0", "`relu`"],
        """
        x = torch.randn(640, 6)
        body = mlp(6, 16, 2)
        def model(x):
            return F.relu(body(x)) if BUG else body(x)  # here
        optimizer = torch.optim.Adam(body.parameters(), 1e-2)
        fit(model, optimizer, loader_of(x, x[:, :2] + 0.3 * torch.randn(640, 2)), 2, F.mse_loss)
        """,
        True,
    ),
    "stars_out_of_five": Scene(
        "learning/output-range",
        ["between 1 and 5"],
        """
        x = torch.randn(640, 6)
        body = mlp(6, 16, 1)
        def model(x):
            return 1 + (4 if BUG else 9) * body(x).sigmoid().squeeze(1)  # here
        stars = 1 + 9 * (x[:, 0] + x[:, 1]).sigmoid()
        fit(model, torch.optim.Adam(body.parameters(), 1e-2), loader_of(x, stars), 2, F.mse_loss)
        """,
        True,
    ),
    "only_the_inputs_are_shuffled": Scene(
        "learning/unrelated-labels",
        ["`features`", "`kinds` is not reordered", "another label"],
        """
        features, kinds = blobs(640)
        model = mlp(12, 32, 4)
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        for epoch in range(4):
            order = torch.randperm(640) if BUG else torch.arange(640)
            for start in range(0, 640, 32):
                chosen = order[start : start + 32]
                x = features[chosen]  # here
                y = kinds[start : start + 32]
                loss = F.cross_entropy(model(x), y)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        """,
    ),
    "two_shuffles_in_place": Scene(
        "learning/unrelated-labels",
        ["`rows`", "`prices`"],
        """
        rows = np.random.randn(2400, 8).astype("float32")
        prices = rows[:, :1] * 2 + rows[:, 1:2]
        if BUG:
            np.random.shuffle(rows)  # here
            np.random.shuffle(prices)  # also
        model = mlp(8, 32, 1)
        batches = loader_of(torch.from_numpy(rows), torch.from_numpy(prices))
        fit(model, torch.optim.Adam(model.parameters(), 3e-3), batches, 1, F.mse_loss)
        """,
    ),
    "a_loader_for_each": Scene(
        "learning/unrelated-labels",
        ["two loaders"],
        """
        x, y = blobs(2400)
        inputs = DataLoader(x, 32, shuffle=BUG)  # here
        labels = DataLoader(y, 32, shuffle=BUG)  # also
        model = mlp(12, 32, 4)
        fit(model, torch.optim.Adam(model.parameters(), 3e-3), zip(inputs, labels))
        """,
    ),
    "names_sorted_as_text": Scene(
        "learning/unrelated-labels",
        ["A copy was trained", "`plot109` comes before `plot11`", "by the same name"],
        """
        class Plots(Dataset):
            def __init__(self, scans, kinds):
                self.scans, self.kinds = scans, kinds
                self.names = sorted(scans) if BUG else list(scans)  # here
            def __len__(self):
                return len(self.names)
            def __getitem__(self, index):
                return self.scans[self.names[index]], self.kinds[index]
        x, y = blobs(320, width=32)
        loader = DataLoader(Plots({f"plot{n + 11}": row for n, row in enumerate(x)}, y), 32, True)
        model = mlp(32, 64, 4)
        fit(model, torch.optim.Adam(model.parameters(), 1e-2), loader, 7)
        """,
    ),
    "few_updates_on_keys_that_are_sorted": Scene(
        "learning/unrelated-labels",
        ["The sort moves"],
        """
        rows = {"".join(random.choices("abcdefgh", k=9)): torch.randn(6) for _ in range(320)}
        prices = torch.stack([row.sum(0, True) for row in rows.values()])
        table = torch.stack([rows[key] for key in (sorted(rows) if BUG else rows)])  # here
        model = mlp(6, 16, 1)
        loader = DataLoader(TensorDataset(table, prices), 32, shuffle=True)
        fit(model, torch.optim.Adam(model.parameters(), 3e-2), loader, 2, F.mse_loss)
        """,
    ),
    "two_heads_at_a_tiny_rate": Scene(
        "learning/rate",
        ["too low"],
        """
        x, y = blobs(640)
        sizes, model = x[:, :3].sum(1) / 4, mlp(12, 32, 5)
        optimizer = torch.optim.Adam(model.parameters(), 1e-6 if BUG else 1e-2)  # here
        for rows in torch.randint(640, (70, 32)):
            out = model(x[rows])
            loss = F.cross_entropy(out[:, :4], y[rows]) + F.mse_loss(out[:, 4], sizes[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        """,
        True,
    ),
    "sorted_by_class": Scene(
        "learning/batch-order",
        ["single class", "`shuffle=True`"],
        """
        x, y = blobs(1280, spread=0.7)
        data = TensorDataset(x[y.argsort()], y.sort().values)
        loader = DataLoader(data, batch_size=32, shuffle=not BUG)  # here
        model = nn.Sequential(nn.Linear(12, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 4))
        fit(model, torch.optim.SGD(model.parameters(), 0.05, 0.9), loader, 2)
        """,
        True,
    ),
}

SPIKES = {
    "missing_value_as_a_number": Scene(
        "learning/bad-batch",
        ["sample 1234 of the dataset", "-9999", '`batch["heat"]`', "usual range", "recovered"],
        """
        class Stations(Dataset):
            def __init__(self):
                self.rows = torch.randn(2000, 6)
                self.heat = self.rows[:, :1] + 0.1 * torch.randn(2000, 1)  # also
                self.heat[1234] = -9999.0 if BUG else 0.0  # here
            def __len__(self):
                return 2000
            def __getitem__(self, index):
                return {"weather": self.rows[index], "heat": self.heat[index]}  # also
        model = mlp(6, 16, 1)
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        for batch in DataLoader(Stations(), 25):
            loss = F.mse_loss(model(batch["weather"]), batch["heat"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(loss.item())
        """,
        True,
    ),
    "one_row_in_another_unit": Scene(
        "learning/bad-batch",
        ["position 4 of the batch", "at element [3]", "recovered within"],
        """
        table = torch.randn(4000, 6)  # also
        wanted = table.sum(1, keepdim=True) + 0.3 * torch.randn(4000, 1)
        table[2404, 3] = 5000.0 if BUG else 0.5  # here
        model = mlp(6, 16, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.03)
        for start in range(0, 4000, 20):
            chosen = torch.arange(start, start + 20)
            loss = (model(table[chosen]) - wanted[chosen]).pow(2).mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        """,
        True,
    ),
    "only_the_weights_are_restored": Scene(
        "learning/restart",
        ["restored from a checkpoint", "The state is to blame", "not recovered", "A copy"],
        """
        def job(saved, steps):
            model = mlp(2, 32, 32, 1, act=nn.SiLU)
            optimizer = torch.optim.Adam(model.parameters(), 3e-2)  # also
            scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 220)  # also
            if saved:
                model.load_state_dict(saved[0])  # here
                if not BUG:
                    optimizer.load_state_dict(saved[1])
                    scheduler.load_state_dict(saved[2])
            points = (torch.rand(64, 2) for _ in range(steps))
            batches = ((p, (3 * p[:, :1]).sin() * p[:, 1:]) for p in points)
            fit(model, optimizer, batches, 1, F.mse_loss, scheduler)
            return model.state_dict(), optimizer.state_dict(), scheduler.state_dict()
        job(job(None, 200), 20)
        """,
    ),
    "a_rate_that_is_reset": Scene(
        "learning/restart",
        ["The schedule restarted", "where it had been", "not recovered"],
        """
        model = mlp(2, 32, 32, 1, act=nn.SiLU)
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)  # also
        for steps, rate in (100, 1e-2), (50, 1e-3), (20, 0.1 if BUG else 1e-4):
            optimizer.param_groups[0]["lr"] = rate  # here
            points = (torch.rand(64, 2) for _ in range(steps))
            fit(model, optimizer, ((p, p.prod(1, True)) for p in points), 1, F.mse_loss)
        """,
    ),
}

LOOK_ALIKES = {
    "gan": """
        maker, judge = mlp(4, 16, 2), mlp(2, 16, 1)
        ours, theirs = (torch.optim.Adam(m.parameters(), 1e-3) for m in (maker, judge))
        real, fake = torch.ones(32, 1), torch.zeros(32, 1)
        loss_of = F.binary_cross_entropy_with_logits
        for _ in range(80):
            made = maker(torch.randn(32, 4))
            theirs.zero_grad()
            on_real = loss_of(judge(torch.randn(32, 2)), real)
            (on_real + loss_of(judge(made.detach()), fake)).backward()
            theirs.step()
            ours.zero_grad()
            loss_of(judge(made), real).backward()
            ours.step()
        """,
    "critic_with_large_returns": """
        critic = mlp(4, 32, 1, act=nn.Tanh)
        states = torch.randn(2560, 4)
        returns = 200 + 30 * states[:, :1] + 30 * torch.randn(2560, 1)
        optimizer = torch.optim.Adam(critic.parameters(), 3e-4)
        fit(critic, optimizer, loader_of(states, returns), 1, F.mse_loss)
        """,
    "q_learning_with_rare_rewards": """
        q = mlp(4, 16, 1)
        optimizer = torch.optim.Adam(q.parameters(), 1e-3)
        for step in range(80):
            state, reward = torch.randn(32, 4), 0.01 * torch.rand(32, 1)
            reward[0] -= 100 * (step == 60)
            with torch.no_grad():
                wanted = reward + 0.9 * q(state + 0.1)
            optimizer.zero_grad()
            F.mse_loss(q(state), wanted).backward()
            optimizer.step()
        """,
    "diffusion": """
        model = mlp(3, 32, 2)
        def batch():
            noise, time = torch.randn(32, 2), 0.1 * torch.rand(32, 1)
            return torch.cat([torch.randn(32, 2) + time * noise, time], 1), noise
        optimizer = torch.optim.Adam(model.parameters(), 1e-5)
        fit(model, optimizer, (batch() for _ in range(80)), 1, F.mse_loss)
        """,
    "range_test_of_loaded_weights": """
        batches, trained = loader_of(*blobs(640)), mlp(12, 32, 4)
        fit(trained, torch.optim.Adam(trained.parameters(), 1e-2), batches)
        for start in trained, mlp(12, 32, 4):
            model = mlp(12, 32, 4)
            model.load_state_dict(start.state_dict())
            optimizer = torch.optim.Adam(model.parameters(), 1e-8)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.3)
            fit(model, optimizer, batches, 4, scheduler=scheduler)
        """,
    "sweep_of_rates": """
        x, y = blobs(640)
        for rate in 1e-7, 1e-2, 1.0:
            model = mlp(12, 16, 16, 4)
            fit(model, torch.optim.Adam(model.parameters(), lr=rate), loader_of(x, y), 3)
        """,
    "warm_restarts": """
        model = mlp(2, 32, 1, act=nn.SiLU)
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 100)
        points = (torch.rand(64, 2) for _ in range(112))
        fit(model, optimizer, ((p, p.prod(1, True)) for p in points), 1, F.mse_loss, scheduler)
        """,
    "plateau_of_parity": """
        bits = torch.randint(2, (2560, 16))
        pairs = list(zip(2.0 * bits - 1, bits[:, :6].sum(1) % 2))
        random.shuffle(pairs)
        model = mlp(16, 32, 2)
        fit(model, torch.optim.Adam(model.parameters(), 1e-3), DataLoader(pairs, 32))
        """,
    "plateau_on_names_that_are_sorted_for_both": """
        bits = {f"row{n}": torch.randint(2, (16,)) for n in range(2560)}
        parity = {name: row[:6].sum() % 2 for name, row in bits.items()}
        names = sorted(bits)
        x = torch.stack([2.0 * bits[name] - 1 for name in names])
        y = torch.stack([parity[name] for name in names])
        model = mlp(16, 32, 2)
        fit(model, torch.optim.Adam(model.parameters(), 1e-3), DataLoader(TensorDataset(x, y), 32))
        """,
    "labels_shuffled_to_be_learnt_by_heart": """
        x, y = blobs(320, width=32)
        labels = y[torch.randperm(320)]
        model = mlp(32, 64, 4)
        loader = DataLoader(TensorDataset(x, labels), 32, shuffle=True)
        fit(model, torch.optim.Adam(model.parameters(), 1e-2), loader, 10)
        """,
    "actor_and_critic": """
        model, states = mlp(4, 16, 3), torch.randn(80, 32, 4)
        optimizer = torch.optim.Adam(model.parameters(), 1e-6)
        for state, action in zip(states, (states[..., 0] > 0).long()):
            out, returns = model(state), state[:, 1] + state[:, 2]
            actor = F.cross_entropy(out[:, :2], action, reduction="none") * returns
            optimizer.zero_grad()
            (actor.mean() + F.mse_loss(out[:, 2], returns)).backward()
            optimizer.step()
        """,
    "mostly_noisy_labels": """
        x, y = blobs(2560)
        y = torch.where(torch.rand(2560) < 0.85, torch.randint(4, (2560,)), y)
        order = torch.randperm(2560)
        model = mlp(12, 32, 4)
        fit(model, torch.optim.Adam(model.parameters(), 1e-2), loader_of(x[order], y[order]))
        """,
    "rare_class": """
        x = torch.randn(2560, 8)
        y = (x[:, :1] + torch.randn(2560, 1) > 3.4).float()
        model = mlp(8, 16, 1)
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        fit(model, optimizer, loader_of(x, y, 32, False), 1, F.binary_cross_entropy_with_logits)
        """,
    "one_class_after_another": """
        x, y = blobs(1280)
        model = mlp(12, 32, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        for task in range(4):
            fit(model, optimizer, loader_of(x[y == task], y[y == task], 32, False))
        """,
    "branches_that_start_at_zero": """
        class Gated(nn.Module):
            def __init__(self):
                super().__init__()
                self.branch, self.head = mlp(12, 12, 12), nn.Linear(12, 4)
                self.gate = nn.Parameter(torch.zeros(12))
                self.unused = nn.Parameter(torch.zeros(3, 3))
                nn.init.zeros_(self.head.weight)
            def forward(self, x):
                return self.head(x + self.gate * self.branch(x)) + 0 * self.unused.sum()
        model = Gated()
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 5))
        fit(model, optimizer, loader_of(*blobs(640)), 2, scheduler=scheduler)
        """,
    "converged": """
        model = mlp(12, 32, 4)
        fit(model, torch.optim.Adam(model.parameters(), 3e-2), loader_of(*blobs(640), 8), 2)
        """,
    "noisy_targets_around_a_bound": """
        clean = (torch.rand(1280, 8) > 0.5).float()
        model = nn.Sequential(mlp(8, 32, 8), nn.Sigmoid())
        batches = loader_of(clean, clean + 0.5 * torch.randn(1280, 8))
        fit(model, torch.optim.Adam(model.parameters(), 3e-2), batches, 2, F.mse_loss)
        """,
    "heavy_tailed_targets": """
        x = torch.randn(3200, 4)
        model = mlp(4, 16, 1)
        batches = loader_of(x, (x[:, :1] + torch.randn(3200, 1)).exp())
        fit(model, torch.optim.Adam(model.parameters(), 1e-2), batches, 1, F.mse_loss)
        """,
}
