"""Validation that lies, as people write it, and what only looks like it."""

from support.silent_scenes import Scene, healthy

INPUTS, OVERLAP, RANDOM = (
    f"learning/{name}" for name in ("validation-inputs", "validation-overlap", "random-validation")
)
LABELS = "learning/validation-labels"

HEAD = """\
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import *

torch.manual_seed(0)
rng = np.random.default_rng(0)
CENTRES = torch.randn(4, 8) * 1.5


def table(n, noise=1.0):
    y = torch.randint(4, (n,))
    return CENTRES[y] + noise * torch.randn(n, 8), y


def pictures(n):
    y = rng.integers(0, 4, n)
    colours = np.array([[170, 110, 50], [190, 110, 70], [170, 140, 70], [200, 130, 40]])
    pixels = colours[y][:, :, None, None] + rng.normal(0, 20, (n, 3, 4, 4))
    return pixels.clip(0, 255).astype("uint8"), y


def mlp(width=8, *extra):
    return nn.Sequential(nn.Flatten(), nn.Linear(width, 32), nn.ReLU(), *extra, nn.Linear(32, 4))


def accuracy(model, batches):
    model.eval()
    with torch.no_grad():
        return sum((model(x).argmax(1) == y).sum().item() for x, y in batches)


def fit(model, batches, *held_out, epochs=3):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(epochs):
        model.train()
        for x, y in batches:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        for other in held_out:
            accuracy(model, other)


def loader(*tensors):
    return DataLoader(TensorDataset(*tensors), batch_size=64, shuffle=True)


class Photos(Dataset):
    def __init__(self, count, transform):
        self.images, self.labels = pictures(count)
        self.transform = transform

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(torch.from_numpy(self.images[index]) / 255), self.labels[index]

"""

SCENES = {
    "table_not_scaled": Scene(
        INPUTS,
        ["not normalised", "an accuracy of"],
        """
        raw, y = table(384)
        raw = raw * torch.logspace(0, 2, 8) + 300
        mean, std = raw[:256].mean(0), raw[:256].std(0)
        x_train = (raw[:256] - mean) / std
        x_val = raw[256:] if BUG else (raw[256:] - mean) / std  # here
        train = DataLoader(TensorDataset(x_train, y[:256]), batch_size=64, shuffle=True)
        val = DataLoader(TensorDataset(x_val, y[256:]), batch_size=64)
        fit(mlp(), train, train, val)
        """,
    ),
    "scored_in_numpy": Scene(
        INPUTS,
        ["not normalised"],
        """
        raw, y = table(384)
        raw, wanted, model = 100 * raw + 300, y.numpy(), mlp()
        fit(model, loader((raw[:256] - 300) / 100, y[:256]))
        x_test = raw[256:] if BUG else (raw[256:] - 300) / 100  # here
        with torch.no_grad():
            answers = model(x_test).argmax(1).numpy()
        print((answers == wanted[256:]).mean())
        """,
    ),
    "dropout_scored_in_numpy": Scene(
        RANDOM,
        ["`training=self.training`"],
        """
        class Drop(nn.Module):
            def forward(self, x):
                return F.dropout(x, 0.5) if BUG else F.dropout(x, 0.5, self.training)  # here
        model, (x_test, y_test) = mlp(8, Drop()), table(128)
        fit(model, loader(*table(256)))
        with torch.no_grad():
            print(np.mean(model.eval()(x_test).numpy().argmax(1) == y_test.numpy()))
        """,
    ),
    "columns_sorted_by_name": Scene(
        INPUTS,
        ["columns in another order", "column 0 is `ph` in training and `carbon`"],
        """
        NAMES = ["ph", "sand", "nitrogen", "depth", "clay", "water", "iron", "carbon"]
        x, y = table(384)
        survey = dict(zip(NAMES, x[256:].T))
        x_val = torch.stack([survey[n] for n in (sorted(survey) if BUG else NAMES)], 1)  # here
        fit(mlp(), loader(x[:256], y[:256]), DataLoader(TensorDataset(x_val, y[256:]), 64))
        """,
    ),
    "classes_numbered_for_each_set": Scene(
        LABELS,
        ["fixed mapping", "one map from class name to index"],
        """
        SOILS = ["sand", "loam", "clay", "peat"]
        def encoded(x, y):
            names = [SOILS[kind] for kind in y]
            index = {k: n for n, k in enumerate(dict.fromkeys(names) if BUG else SOILS)}  # here
            return TensorDataset(x, torch.tensor([index[name] for name in names]))
        train = DataLoader(encoded(*table(256)), 64, shuffle=True)
        val = DataLoader(encoded(*table(128)), 64)
        fit(mlp(), train, val)
        """,
    ),
    "learnt_by_heart_on_sorted_names": Scene(
        "learning/unrelated-labels",
        ["of the evaluation the accuracy is", "comes before"],
        """
        y = torch.randint(4, (256,))
        scans = {f"site{n}": torch.randn(256) + 9 * F.one_hot(k, 256) for n, k in enumerate(y)}
        names = sorted(scans) if BUG else list(scans)  # here
        parts = random_split(TensorDataset(torch.stack([scans[n] for n in names]), y), [128, 128])
        train = DataLoader(parts[0], 64, shuffle=True)
        fit(mlp(256), train, DataLoader(parts[1], 64), epochs=6)
        """,
    ),
    "a_shortcut_that_is_turned_round": healthy(
        """
        def tinted(count, sign):
            y = torch.randint(2, (count,))
            return torch.randn(count, 8) + sign * (2 * y[:, None] - 1), y
        fit(mlp(), loader(*tinted(256, 1)), loader(*tinted(128, -1)))
        """
    ),
    "a_backdoor_beside_a_clean_set": healthy(
        """
        x, y = table(128)
        fit(mlp(), loader(*table(256)), loader(*table(128)), loader(x, (y + 1) % 4))
        """
    ),
    "scaled_in_the_training_loop": Scene(
        INPUTS,
        ["a loss of"],
        """
        images, labels = map(torch.from_numpy, pictures(384))
        train, val = loader(images[:256], labels[:256]), loader(images[256:], labels[256:])
        model = mlp(48)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
        for epoch in range(4):
            for x, y in train:
                loss = F.cross_entropy(model(x.float() / 255), y)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            with torch.no_grad():
                for x, y in val:
                    F.cross_entropy(model(x.float() if BUG else x / 255), y).item()  # here
        """,
    ),
    "other_constants": Scene(
        INPUTS,
        ["store like values"],
        """
        train_transform = lambda image: (image - 0.47) / 0.2
        val_transform = lambda image: (image - 0.1) / 0.5 if BUG else (image - 0.47) / 0.2  # here
        train = DataLoader(Photos(256, train_transform), batch_size=32, shuffle=True)
        fit(mlp(48), train, DataLoader(Photos(64, val_transform), batch_size=64))
        """,
    ),
    "blue_first": Scene(
        INPUTS,
        ["channels in another order"],
        """
        def from_camera(image):
            return image.flip(0) - 0.5 if BUG else image - 0.5  # here

        train = DataLoader(Photos(256, lambda image: image - 0.5), batch_size=32, shuffle=True)
        fit(mlp(48), train, DataLoader(Photos(64, from_camera), batch_size=64))
        """,
    ),
    "regression_without_loaders": Scene(
        INPUTS,
        ["a loss of"],
        """
        features = torch.randn(400, 6) * 30 + 100
        prices = (features - 100) @ torch.randn(6, 1) / 60
        mean, std = features.mean(0), features.std(0)
        x_train, y_train = (features[:300] - mean) / std, prices[:300]
        x_test = features[300:] if BUG else (features[300:] - mean) / std  # here
        model = nn.Linear(6, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(20):
            rows = torch.randint(300, (32,))
            optimizer.zero_grad()
            F.mse_loss(model(x_train[rows]), y_train[rows]).backward()
            optimizer.step()
        with torch.no_grad():
            print((model(x_test) - prices[300:]).pow(2).mean().item())
        """,
    ),
    "scored_with_numpy": Scene(
        INPUTS,
        ["an accuracy of"],
        """
        def prepare(image):
            return image if BUG else (image - 0.47) / 0.2  # here

        model = mlp(48)
        fit(model, DataLoader(Photos(256, lambda image: (image - 0.47) / 0.2), 32, True))
        with torch.no_grad():
            for x, y in DataLoader(Photos(128, prepare), batch_size=64):
                np.mean(model(x).numpy().argmax(1) == y.numpy())
        """,
    ),
    "another_domain": healthy(
        """
        x, y = table(384)
        fit(mlp(), loader(x[:256], y[:256]), loader(x[256:] * 1.5 + 3, y[256:]))
        """
    ),
    "corrupted_beside_clean": healthy(
        """
        plain = lambda image: (image - 0.47) / 0.2
        dark = DataLoader(Photos(64, lambda image: plain(image * 0.4)), batch_size=64)
        clean = DataLoader(Photos(64, plain), batch_size=64)
        fit(mlp(48), DataLoader(Photos(256, plain), batch_size=32, shuffle=True), dark, clean)
        """
    ),
    "augmented_training_and_sorted_validation": healthy(
        """
        def augment(image):
            return (image - 0.47) / 0.2 * (torch.rand(4, 4) > 0.3) + torch.randn(3, 4, 4) * 0.7

        val = Photos(128, lambda image: (image - 0.47) / 0.2)
        by_class = DataLoader(Subset(val, val.labels.argsort()), batch_size=16)
        fit(mlp(48), DataLoader(Photos(256, augment), batch_size=32, shuffle=True), by_class)
        """
    ),
    "two_splits": Scene(
        OVERLAP,
        ["also in the training set", "honest score"],
        """
        data = TensorDataset(*table(400, noise=3))
        train_set, val_set = random_split(data, [0.7, 0.3])
        val_set = random_split(data, [0.7, 0.3])[1] if BUG else val_set  # here
        fit(mlp(), DataLoader(train_set, 64, True), DataLoader(val_set, 64))
        """,
    ),
    "oversampled_before_the_split": Scene(
        OVERLAP,
        ["before the split", "honest score"],
        """
        x, y = table(300, noise=3)
        rare = (y == 0).nonzero().flatten()
        rows = torch.cat([torch.arange(300), rare.repeat(3 if BUG else 0)])  # here
        rows = rows[torch.randperm(len(rows))]
        x, y = x[rows], y[rows]
        train = DataLoader(TensorDataset(x[100:], y[100:]), batch_size=64, shuffle=True)
        val = DataLoader(TensorDataset(x[:100], y[:100]), batch_size=64)
        fit(mlp(), train, val)
        """,
    ),
    "slices_that_overlap": Scene(
        OVERLAP,
        ["60 of the 120", "honest score"],
        """
        x, y = table(360, noise=3)
        x_train, y_train = x[:300], y[:300]
        x_val, y_val = (x[240:], y[240:]) if BUG else (x[300:], y[300:])  # here
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
        for rows in torch.randint(300, (12, 64)):
            optimizer.zero_grad()
            F.cross_entropy(model(x_train[rows]), y_train[rows]).backward()
            optimizer.step()
        accuracy(model, [(x_val, y_val)])
        """,
    ),
    "validation_is_part_of_training": Scene(
        OVERLAP,
        ["100% of the validation samples", "`val_set`"],
        """
        photos = Photos(256, lambda image: image - 0.5)
        train_set, val_set = random_split(photos, [192, 64])
        train = DataLoader(photos if BUG else train_set, batch_size=64, shuffle=True)  # here
        fit(mlp(48), train, DataLoader(val_set, batch_size=64))
        """,
    ),
    "samplers_over_token_lists": Scene(
        OVERLAP,
        ["40 of the 100"],
        """
        rows = [(torch.randint(50, (8,)), n % 4) for n in range(300)]
        order = rng.permutation(300).tolist()
        train_rows, val_rows = order[: 240 if BUG else 200], order[200:]  # here
        train = DataLoader(rows, batch_size=64, sampler=SubsetRandomSampler(train_rows))
        val = DataLoader(rows, batch_size=64, sampler=SubsetRandomSampler(val_rows))
        fit(nn.Sequential(nn.Embedding(50, 4), mlp(32)), train, val)
        """,
    ),
    "scored_on_training_data": healthy(
        """
        data = TensorDataset(*table(320))
        train_set, val_set = random_split(data, [256, 64])
        probe = DataLoader(Subset(train_set, range(64)), 64)
        sets = probe, DataLoader(train_set, 64), DataLoader(data, 64), DataLoader(val_set, 64)
        fit(mlp(), DataLoader(train_set, 64, True), *sets)
        """
    ),
    "small_discrete_data": healthy(
        """
        x = torch.randint(2, (384, 8)).float()
        y = x[:, :3].sum(1).long()
        x_val, y_val = x[256:], y[256:]
        fit(mlp(), loader(x[:256], y[:256]), loader(x_val, y_val))
        """
    ),
    "progressions_from_a_small_stock": healthy(
        """
        starts, steps = torch.randint(50, (384, 1)), torch.randint(4, (384,))
        tokens = (starts + (steps[:, None] + 1) * torch.arange(12)) % 50
        val_loader = loader(tokens[256:], steps[256:])
        model = nn.Sequential(nn.Embedding(50, 4), mlp(48))
        fit(model, loader(tokens[:256], steps[:256]), val_loader)
        """
    ),
    "rows_picked_from_one_tensor": healthy(
        """
        x, y = table(320)
        x_val, y_val = x[256:], y[256:]
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
        for rows in torch.randint(256, (8, 64)):
            optimizer.zero_grad()
            F.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
        accuracy(model, [(x_val, y_val)])
        """
    ),
    "functional_dropout": Scene(
        "misuse/train-mode",
        ["training=self.training"],
        """
        class Drop(nn.Module):
            def forward(self, x):
                return F.dropout(x, 0.5, training=BUG or self.training)  # here

        fit(mlp(8, Drop()), loader(*table(128)), loader(*table(64)))
        """,
    ),
    "attention_dropout": Scene(
        RANDOM,
        ["attention dropout", "if self.training"],
        """
        class Attend(nn.Module):
            def forward(self, x):
                x, p = x.view(-1, 4, 8), 0.5 if BUG or self.training else 0.0
                return F.scaled_dot_product_attention(x, x, x, dropout_p=p).flatten(1)  # here

        fit(mlp(8, Attend()), loader(*table(128)), loader(*table(64)))
        """,
    ),
    "dropout_made_in_forward": Scene(
        RANDOM,
        ["submodules"],
        """
        class Drop(nn.Module):
            def forward(self, x):
                return nn.Dropout(0.7).train(BUG or self.training)(x)  # here

        fit(mlp(8, Drop()), loader(*table(128)), loader(*table(64)))
        """,
    ),
    "drop_path": Scene(
        RANDOM,
        ["mask"],
        """
        class DropPath(nn.Module):
            def forward(self, x):
                if not (BUG or self.training):
                    return x
                keep = (torch.rand(len(x), 1) < 0.6).float()  # here
                return x * keep / 0.6

        fit(mlp(8, DropPath()), loader(*table(128)), loader(*table(64)))
        """,
    ),
    "noise_layer": Scene(
        RANDOM,
        ["random noise"],
        """
        class Noise(nn.Module):
            def forward(self, x):
                return x + 3 * torch.randn_like(x) if BUG or self.training else x  # here

        fit(nn.Sequential(Noise(), mlp()), loader(*table(256)), loader(*table(64)))
        """,
    ),
    "variational_bottleneck": healthy(
        """
        class Sample(nn.Module):
            def forward(self, x):
                return x + torch.randn_like(x) * (x * 0.1).exp() * 3

        fit(mlp(8, Sample()), loader(*table(128)), loader(*table(64)))
        """
    ),
    "monte_carlo_masks": healthy(
        """
        class Drop(nn.Module):
            def forward(self, x):
                return x * torch.empty_like(x).bernoulli_(0.5) * 2

        model = mlp(8, Drop())
        fit(model, loader(*table(128)))
        x, y = table(64)
        model.eval()
        with torch.no_grad():
            (torch.stack([model(x) for _ in range(5)]).mean(0).argmax(1) == y).sum().item()
        """
    ),
}
