import random
import textwrap
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from firstfault.observations.summary import StepSummary
from firstfault.training.history import History
from firstfault.training.learning import confusions, trends
from firstfault.training.learning.orders import parted_orders
from firstfault.training.learning.reorderings import lone_reorderings
from firstfault.watched.origins import Origins


def history_of(losses, rates=None):
    history = History("SGD", step=len(losses))
    for step, loss in enumerate(losses):
        history.summaries.append(StepSummary(step, loss=loss, rate=rates and rates[step]))
    return history


@given(st.lists(st.floats(1, 4.9), min_size=8, max_size=64), st.floats(1e-6, 1e6))
def test_losses_within_a_factor_of_five_are_no_spikes(losses, unit):
    history = history_of([unit * loss for loss in losses])

    trends.renew_ceiling(history)

    assert 4.9 * unit < history.ceiling < 25 * unit


def test_a_loss_that_changes_its_sign_has_no_ceiling():
    history = history_of([0.1, -0.1] * 10)

    trends.renew_ceiling(history)

    assert history.ceiling == float("inf")


def test_recovery_counts_from_the_spike_and_must_last():
    spike = [1.0] * 5 + [90.0, 30.0, 9.0]

    assert trends.recovery(history_of(spike + [1.0] * 20), 5, 1.0) == 3
    assert trends.recovery(history_of(spike + [1.0] * 8 + [9.0] * 20), 5, 1.0) is None


def test_a_warm_up_that_is_over_is_no_range_test():
    assert trends.is_range_test(history_of([1.0] * 60, [1.2**n for n in range(60)]))
    assert not trends.is_range_test(history_of([1.0] * 60, [min(n + 1, 10) for n in range(60)]))


@given(st.lists(st.floats(0, 1), min_size=1, max_size=300), st.integers(1, 200))
def test_a_copy_gets_only_rates_that_the_program_had(rates, updates):
    fitted = trends.stretched(rates, updates)

    assert len(fitted) == updates and set(fitted) <= set(rates)


@pytest.mark.parametrize(
    ("names", "source"),
    [
        (["x", "y"], "x, y = x[torch.randperm(n)], y[torch.randperm(n)]"),
        (["x", "y"], "a = rng.choice(n, 8)\nb = rng.choice(n, 8)\nbatch = x[a], y[b]"),
        (["paths"], "random.shuffle(paths)\ndata = PhotoDataset(paths, labels)"),
        (["texts"], "texts = sorted(texts, key=len)\npairs = zip(texts, stars)"),
        (["x"], "o = np.arange(n)\nnp.random.shuffle(o)\nbatch = x[o[i:j]], y[i:j]"),
        (
            ["rows"],
            """
            class Data:
                def __init__(self):
                    self.order = torch.randperm(n)
                def __getitem__(self, i):
                    return self.rows[self.order[i]], self.kinds[i]
            """,
        ),
        ([], "order = torch.randperm(n)\nx, y = x[order], y[order]"),
        ([], "for part in torch.randperm(n).split(8):\n    step(x[part], y[part])"),
        ([], "x, y = shuffle(x, y)"),
        ([], "random.shuffle(pairs)\ndata = TextDataset(pairs, vocabulary)"),
        ([], "order = list(range(n))\nrandom.shuffle(order)\ndata = Subset(data, order)"),
        ([], "names = sorted(set(labels))\ndata = TensorDataset(x, labels)"),
    ],
)
def test_arrays_that_are_reordered_alone(tmp_path, names, source):
    (file := tmp_path / "train.py").write_text(textwrap.dedent(source))

    assert [found.name for found in lone_reorderings(Origins((), [str(file)]))] == names


@pytest.mark.parametrize(
    ("calls", "source"),
    [
        (["sorted(files)"], "x = [read(f) for f in sorted(files)]\ny = read_all(table)"),
        (["os.listdir(d)"], "x = []\nfor f in os.listdir(d):\n    x.append(read(f))\ny = table"),
        (["masks.sort()"], "masks.sort()\nx, y = map(read, tiles), map(read, masks)"),
        (
            ["sorted(names)"],
            """
            def load(names, kinds):
                return [read(name) for name in sorted(names)], kinds
            x, y = load(listed, table)
            """,
        ),
        ([], "names = sorted(files)\nx = map(read, names)\ny = [table[name] for name in names]"),
        ([], "x, y = map(read, sorted(glob(a))), map(read, sorted(glob(b)))"),
        ([], "x = map(read, sorted(listdir(d), key=number))\ny = table"),
        ([], "ids = {k: n for n, k in enumerate(sorted(s))}\nx, y = r, [ids[k] for k in t]"),
        ([], "kinds = sorted(folders)\nx = rows\ny = [kinds.index(k) for k in table]"),
        (
            [],
            """
            x, y = [], []
            for kind, folder in enumerate(sorted(folders)):
                for file in sorted(os.listdir(folder)):
                    x.append(read(file))
                    y.append(kind)
            """,
        ),
    ],
)  # fmt: skip
def test_orders_that_only_inputs_or_only_labels_get(tmp_path, calls, source):
    (file := tmp_path / "train.py").write_text(f"{textwrap.dedent(source)}\nTensorDataset(x, y)")
    origins = Origins((), [str(file)])
    (dataset,) = origins.calls("TensorDataset")

    found = parted_orders(origins, (dataset, (0,)), (dataset, (1,)))

    assert [order.link.text for order in found] == calls


@pytest.mark.parametrize(("name", "signs"), [("{}.png", 1), ("{:03}.png", 0)])
def test_numbers_of_equal_width_are_safe_to_sort(tmp_path, name, signs):
    (file := tmp_path / "train.py").write_text(
        "class Tiles:\n    def load(self):\n        self.files = sorted(listed)\n"
        "        return TensorDataset(self.files, table)"
    )
    origins = Origins((), [str(file)])
    (dataset,) = origins.calls("TensorDataset")
    tiles = SimpleNamespace(files=sorted(map(name.format, range(40))))

    found = parted_orders(origins, (dataset, (0,)), (dataset, (1,)), [tiles])

    assert ["`19.png` comes before `2.png`" in order.sign for order in found] == [True] * signs


@given(st.integers(2, 8).flatmap(lambda classes: st.permutations(range(classes))))
def test_a_renaming_of_classes_is_recovered(order):
    pairs = [(label, answer) for label, answer in enumerate(order) for _ in range(16)]
    moves = tuple((label, answer) for label, answer in enumerate(order) if label != answer)

    found = confusions.renaming(pairs)

    assert (found.moves if found else ()) == moves


@given(st.integers(0, 2**32), st.integers(2, 6), st.floats(0, 1))
def test_mistakes_at_random_are_no_renaming(seed, classes, skill):
    draw = random.Random(seed)
    labels = [draw.randrange(classes) for _ in range(200)]
    pairs = [(n, n if draw.random() < skill else draw.randrange(classes)) for n in labels]

    assert confusions.renaming(pairs) is None
