"""Uses of a framework that raise no error and do something else than was meant."""

from firstfault.findings.catalogue.rule import Needs, Rule

RULES = (
    Rule(
        id="misuse/stale-gradients",
        needs=Needs.AUDIT,
        summary="gradients that are never cleared",
        details=(
            "In three updates in a row, backward added to the very gradients that the previous "
            "update had used. `zero_grad` is missing, is outside the loop, or clears other "
            "parameters."
        ),
        faulty="loss.backward()\noptimizer.step()",
        fixed="optimizer.zero_grad()\nloss.backward()\noptimizer.step()",
        limits="Gradients that the program decays or assigns itself are healthy.",
        unseen="no two updates in a row were audited",
    ),
    Rule(
        id="misuse/eval-mode",
        needs=Needs.AUDIT,
        summary="training in eval mode",
        details=(
            "A model with dropout or BatchNorm is updated while in the eval mode that an "
            "evaluation, or `from_pretrained`, left it in."
        ),
        faulty="validate(model)  # Calls model.eval().",
        fixed="validate(model)\nmodel.train()",
        limits=(
            "An `eval()` that training follows directly is taken to be meant, and is a note. A "
            "frozen part may be in any mode."
        ),
        unseen="no backward pass was audited",
    ),
    Rule(
        id="misuse/train-mode",
        needs=Needs.AUDIT,
        summary="validation in train mode",
        details=(
            "A trained or loaded model is scored against labels, and not trained on that, while "
            "its dropout is on or its BatchNorm takes in the batch. The batch is replayed in eval "
            "mode, and both figures are given."
        ),
        faulty="with torch.no_grad():\n    loss = criterion(model(x), y)",
        fixed="model.eval()\nwith torch.no_grad():\n    loss = criterion(model(x), y)",
        limits=(
            "The comparison with labels must be made in PyTorch. Monte Carlo dropout, teachers, "
            "and a score on the batch that was just trained on are healthy. Where several "
            "optimizers are alive, only an evaluation without gradients is judged."
        ),
        unseen="no evaluation against labels was seen",
    ),
    Rule(
        id="misuse/probabilities",
        needs=Needs.AUDIT,
        summary="probabilities passed to a loss that expects logits, or the reverse",
        details=(
            "The output of a softmax or a sigmoid goes into a loss that applies its own, or into "
            "one that expects logarithms. Or binary cross-entropy, which takes probabilities, "
            "raises on scores or targets outside 0 to 1."
        ),
        faulty="loss = F.cross_entropy(logits.softmax(dim=1), labels)",
        fixed="loss = F.cross_entropy(logits, labels)",
        limits=(
            "An unreduced `nll_loss` of probabilities is how focal losses pick them, and is "
            "healthy."
        ),
        unseen="no loss that expects logits was seen",
    ),
    Rule(
        id="misuse/broadcast",
        needs=Needs.AUDIT,
        summary="a loss that broadcasts prediction against target by accident",
        details=(
            "Shapes such as [n, 1] and [n] give [n, n], and the loss averages all of it, so every "
            "prediction is pulled towards the mean target."
        ),
        faulty="loss = ((model(x) - y) ** 2).mean()",
        fixed="loss = ((model(x).squeeze(1) - y) ** 2).mean()",
        limits=(
            "Pairs are taken to be meant where they are masked, weighted or reduced row by row, "
            "or where the step also compares a tensor with itself."
        ),
        unseen="no loss was seen",
    ),
    Rule(
        id="misuse/batch-axis",
        needs=Needs.AUDIT,
        summary="samples of one batch that affect each other",
        details=(
            "A recurrent or attention layer takes the batch for its sequence, a softmax runs over "
            "the batch, or a `view` stands in for a transpose. It is proved by changing one "
            "sample and watching the predictions for the others."
        ),
        faulty="self.rnn = nn.GRU(16, 32)  # Is given [batch, time, 16].",
        fixed="self.rnn = nn.GRU(16, 32, batch_first=True)",
        limits=(
            "The batch axis must be known from a loader or from the labels. BatchNorm, other "
            "batch statistics and contrastive losses are healthy."
        ),
        unseen="no loss over a known batch axis was seen",
    ),
    Rule(
        id="misuse/random-stream",
        needs=Needs.AUDIT,
        summary="loader workers or epochs that repeat the same random stream",
        details=(
            "Workers start from one state of a generator, because the data set owns it or "
            "`worker_init_fn` sets a fixed seed; or they run whole copies of an iterable data "
            "set; or a seed is set again in each epoch, so that shuffling and dropout repeat."
        ),
        faulty="self.rng = np.random.default_rng(0)  # In a Dataset, with num_workers=2.",
        fixed=(
            "def reseed(_):  # The loader's worker_init_fn.\n    info = get_worker_info()\n    "
            "info.dataset.rng = np.random.default_rng(info.seed)"
        ),
        limits=(
            "Only training is judged; a validation set may well be fixed. A generator that lives "
            "in a closure or in native code is not seen."
        ),
        unseen="no training loader or seed was seen",
    ),
)
