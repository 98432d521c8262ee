"""Why a model does not learn, and why its loss jumps."""

from firstfault.findings.catalogue.rule import Needs, Rule

_NO_LOSS = "no loss with targets could be followed on a trace"
_NO_CURVE = "no single training on a loss with targets was seen to its end"
_ON_A_COPY = "It needs a model that is small enough for a copy to be trained."

RULES = (
    Rule(
        id="learning/rate",
        needs=Needs.AUDIT,
        summary="a learning rate that is far too high or too low",
        details=(
            "The model scores no better than a constant would. A copy of it, trained from its "
            "first weights on the program's own batches, stays there at the rate that took "
            "effect, and learns at another. Units that died of the rate are named with their layer."
        ),
        faulty="optimizer = torch.optim.Adam(model.parameters(), lr=0.1)",
        fixed="optimizer = torch.optim.Adam(model.parameters(), lr=0.001)",
        limits=f"{_ON_A_COPY} A rate that is only slower than the best one is not reported.",
        unseen=_NO_LOSS,
    ),
    Rule(
        id="learning/input-scale",
        needs=Needs.AUDIT,
        summary="inputs whose scale saturates or kills a layer",
        details=(
            "The model scores no better than a constant would, and its inputs are far from a "
            "mean of 0 and a spread of 1. A copy learns once they are standardised."
        ),
        faulty="logits = model(pixels.float())",
        fixed="logits = model(pixels.float() / 255)",
        limits=_ON_A_COPY,
        unseen=_NO_LOSS,
    ),
    Rule(
        id="learning/dead-units",
        needs=Needs.AUDIT,
        summary="a layer that passes nothing on from the start",
        details=(
            "The model scores no better than a constant would. A layer's units are dead or "
            "saturated for every input, or its weights are so small that the input fades away. "
            "A copy learns once the layer starts from PyTorch's usual values."
        ),
        faulty="nn.init.constant_(layer.bias, -5.0)",
        fixed="nn.init.zeros_(layer.bias)",
        limits=f"{_ON_A_COPY} Units that a high rate killed are reported as `learning/rate`.",
        unseen=_NO_LOSS,
    ),
    Rule(
        id="learning/zero-start",
        needs=Needs.AUDIT,
        summary="weights that start at zero and can never move",
        details=(
            "Weights are all zero, and so is their gradient, because each is multiplied by "
            "another that is zero too. firstfault proves it on the trace: with random values in "
            "them, they get a gradient."
        ),
        faulty="nn.init.zeros_(users.weight)\nnn.init.zeros_(items.weight)",
        fixed="nn.init.normal_(users.weight, std=0.05)\nnn.init.normal_(items.weight, std=0.05)",
        limits=(
            "One zero factor, as in LoRA or at the end of a residual branch, gets a gradient and "
            "is not reported."
        ),
        unseen=_NO_LOSS,
    ),
    Rule(
        id="learning/output-range",
        needs=Needs.AUDIT,
        summary="an output that cannot reach its targets",
        details=(
            "The last operation, such as `sigmoid`, `tanh` or `relu`, bounds the prediction, and "
            "targets lie outside those bounds. They alone account for most of the loss."
        ),
        faulty="loss = F.mse_loss(torch.sigmoid(head(x)), prices)",
        fixed="loss = F.mse_loss(head(x), prices)",
        limits="A few targets outside the bounds, as from noise, are not reported.",
        unseen=_NO_LOSS,
    ),
    Rule(
        id="learning/unrelated-labels",
        needs=Needs.AUDIT,
        summary="labels that do not belong to their inputs",
        details=(
            "On samples that it has not learnt by heart, the model scores no better against their "
            "own labels than against those of other samples. The inputs and the labels were put "
            "in order by separate random draws, or only one of them was shuffled or sorted."
        ),
        faulty="x, y = rng.permutation(x), rng.permutation(y)",
        fixed="order = rng.permutation(len(x))\nx, y = x[order], y[order]",
        limits=(
            "Random labels are also what a test or a benchmark trains on. So nothing is said "
            "unless the line that parts the labels from the inputs is found."
        ),
        unseen=_NO_LOSS,
    ),
    Rule(
        id="learning/batch-order",
        needs=Needs.AUDIT,
        summary="batches that each hold one class",
        details=(
            "The data is sorted by label and not shuffled, so the model learns to answer with "
            "the class that it saw last. A copy that gets the same samples in mixed batches "
            "scores far better on all classes."
        ),
        faulty="loader = DataLoader(sorted_by_class, batch_size=32)",
        fixed="loader = DataLoader(sorted_by_class, batch_size=32, shuffle=True)",
        limits=f"{_ON_A_COPY} Classes that are taught one after another, once, are not reported.",
        unseen=_NO_LOSS,
    ),
    Rule(
        id="learning/bad-batch",
        needs=Needs.AUDIT,
        summary="a sample that makes the loss spike",
        details=(
            "The loss jumps far above its usual range and stays finite. The same weights score "
            "as usual on earlier batches, so the batch is to blame. The finding names the "
            "sample, its field and its value, and says whether the run recovered. "
            "`--on-fault skip` drops such an update."
        ),
        faulty="target = float(row['price'])  # -9999 where it is missing",
        fixed="rows = [row for row in rows if row['price'] != -9999]",
        limits="A batch that is only hard, with no value far outside the usual range, is passed.",
        unseen=_NO_LOSS,
    ),
    Rule(
        id="learning/restart",
        needs=Needs.AUDIT,
        summary="a loss that jumps when training resumes",
        details=(
            "Trained weights go on with a new optimizer or a schedule that starts again, and the "
            "loss jumps on batches that the same weights scored well a few updates before. A "
            "copy that goes on at the earlier rate does not jump."
        ),
        faulty='model.load_state_dict(saved["model"])',
        fixed=(
            'model.load_state_dict(saved["model"])\n'
            'optimizer.load_state_dict(saved["optimizer"])\n'
            'scheduler.load_state_dict(saved["scheduler"])'
        ),
        limits="Warm restarts, cycles and range tests raise the rate on purpose, and are passed.",
        unseen=_NO_LOSS,
    ),
    Rule(
        id="learning/diverged",
        needs=Needs.AUDIT,
        summary="a run that ends far worse than it began",
        details=(
            "The last losses are finite, and 1,000 times the first ones or more. No cause was "
            "proved, so this is only a note. It needs no trace."
        ),
        faulty="optimizer = torch.optim.Adam(model.parameters(), lr=100.0)",
        fixed="optimizer = torch.optim.Adam(model.parameters(), lr=0.001)",
        limits="Range tests, sweeps and optimizers that take turns are passed.",
        unseen="no single training with a positive loss was seen to its end",
    ),
    Rule(
        id="learning/spike",
        needs=Needs.AUDIT,
        summary="a spike whose cause was not proved",
        details=(
            "The loss rises to 1,000 times its usual value, or stays high for 16 updates. The "
            "note gives the step, says whether the run recovered, and names a leap of the "
            "learning rate that came shortly before."
        ),
        faulty="rate = 0.001 if step < 500 else 0.1",
        fixed="rate = 0.001 if step < 500 else 0.0001",
        limits="A spike below the first losses is passed, unless the rate leapt and it lasts.",
        unseen=_NO_CURVE,
    ),
    Rule(
        id="learning/flat",
        needs=Needs.AUDIT,
        summary="a loss that stays near chance, where no copy could be trained",
        details=(
            "The run ends about where a constant would, and its weights either hardly moved "
            "or tripled in the first updates. No cause was proved, so this is only a note."
        ),
        faulty="optimizer = torch.optim.SGD(model.parameters(), lr=1e-7)",
        fixed="optimizer = torch.optim.SGD(model.parameters(), lr=0.01)",
        limits="A plateau on which the weights move is passed, as is a run of under 64 updates.",
        unseen=_NO_CURVE,
    ),
)
