"""Things that the program asked for and did not get."""

from firstfault.findings.catalogue.rule import Needs, Rule

RULES = (
    Rule(
        id="ineffective/clipping",
        needs=Needs.AUDIT,
        summary="gradient clipping that does not bound the update as asked",
        details=(
            "firstfault measures the gradients that the update really uses, and compares them with "
            "the limit. The clipping call may get no parameters (an iterator that is used up) or "
            "another model's, come before backward or after the update, or have its result thrown "
            "away. It may also clip at the wrong scale, when a GradScaler or the program rescales "
            "the gradients afterwards. In Paddle, a clipping object may never be passed to an "
            "optimizer's constructor, or be passed to LBFGS, which ignores it."
        ),
        faulty="optimizer.step()\nnn.utils.clip_grad_norm_(model.parameters(), 1.0)",
        fixed="nn.utils.clip_grad_norm_(model.parameters(), 1.0)\noptimizer.step()",
        limits=(
            "Misplaced clipping is only a note as long as no examined update exceeds the limit. A "
            "limit of a million or more is taken to be a way of logging the norm. Noise that is "
            "added after clipping is not reported."
        ),
        unseen="no clipping was seen",
    ),
    Rule(
        id="ineffective/decay",
        needs=Needs.AUDIT,
        summary="weight decay that reaches no parameter",
        details=(
            "The only parameter group that has a weight decay is empty, as when a filter matches "
            "no name. Or the decay is under a key that the optimizer does not read. In Paddle, "
            "`apply_decay_param_fun` may look for attribute paths, though it is given internal "
            "names such as `linear_0.b_0`."
        ),
        faulty='groups = [{"params": weights, "weight_decay_rate": 0.01}]',
        fixed='groups = [{"params": weights, "weight_decay": 0.01}]',
        limits="Unknown keys are checked only for the framework's own optimizers.",
        unseen="no optimizer's update was seen",
    ),
    Rule(
        id="ineffective/penalty",
        needs=Needs.AUDIT,
        summary="a term of the loss that gives no gradient",
        details=(
            "A term that is added to the loss, such as a regulariser, changes the loss's value and "
            "trains nothing. It was computed from `.data`, through `.item()` or a threshold, by "
            "`autograd.grad` without `create_graph`, or over an iterator that is used up. Or "
            "backward was called on a loss that does not include it."
        ),
        faulty="loss = error + 1e-4 * sum(p.data.square().sum() for p in model.parameters())",
        fixed="loss = error + 1e-4 * sum(p.square().sum() for p in model.parameters())",
        limits=(
            "Only terms that are added as scalars are examined. A sum over a filter that matches "
            "no parameter is not reported, since it looks like a term that was switched off on "
            "purpose."
        ),
        unseen="no backward pass was audited",
    ),
    Rule(
        id="ineffective/no-gradient",
        needs=Needs.AUDIT,
        summary="trainable parameters that no gradient reaches",
        details=(
            "The loss depends on the parameters, but the gradient stops on the way: at a `detach`, "
            "a detour through NumPy, an argmax, a rounding, or a reentrant checkpoint whose inputs "
            "need no gradient. The finding names that operation. The rule also covers a layer "
            "whose result is not used, and a loop that never calls backward. A loss that is "
            "exactly 0 at every step, as when every label is masked, is an error."
        ),
        faulty="x = checkpoint(block, frozen_embedding(ids), use_reentrant=True)",
        fixed="x = checkpoint(block, frozen_embedding(ids), use_reentrant=False)",
        limits=(
            "A part of the model that is not used, such as a pooler, or that runs under `no_grad`, "
            "is only a note. An explicit `detach` may be meant for the first phase of training, so "
            "it is reported only after 1,024 updates or at the end of the run."
        ),
        unseen="no optimizer's update was audited",
    ),
    Rule(
        id="ineffective/loss",
        needs=Needs.AUDIT,
        summary="a loss that is cut off from the model",
        details=(
            "Backward runs, and reaches no parameter at all. That happens when the loss is rebuilt "
            "from Python numbers, and `requires_grad=True` is added to silence the resulting "
            "error."
        ),
        faulty="loss = torch.tensor([term.item() for term in terms], requires_grad=True).mean()",
        fixed="loss = torch.stack(terms).mean()",
        limits=(
            "If the values pass through code outside PyTorch, the line at which the graph is cut "
            "may not be found."
        ),
        unseen="no optimizer's update was audited",
    ),
    Rule(
        id="ineffective/no-optimizer",
        needs=Needs.AUDIT,
        summary="parameters that get gradients and belong to no optimizer",
        details=(
            "The parameters were created or unfrozen after the optimizer was built, are held in a "
            "plain list, or were left out of the optimizer and still have their initial values. Or "
            "the optimizer holds only frozen parameters, or only those of another model."
        ),
        faulty="optimizer = AdamW(model.parameters())\nmodel.head = nn.Linear(512, 10)",
        fixed="model.head = nn.Linear(512, 10)\noptimizer = AdamW(model.parameters())",
        limits=(
            "Loaded or trained weights that are left out, such as a backbone or a teacher, are "
            "only a note. Parameters that the program updates itself are not reported."
        ),
        unseen="no optimizer's update was audited",
    ),
    Rule(
        id="ineffective/not-moving",
        needs=Needs.AUDIT,
        summary="parameters that get gradients and do not change",
        details=(
            "In bfloat16 and float16, an update that is smaller than the distance between two "
            "neighbouring values is rounded away. The rule also covers a learning rate of 0, and "
            "an optimizer that is never stepped. Up to 512 elements of each parameter are compared "
            "over 32 updates or more, after any warm-up."
        ),
        faulty="model = model.to(torch.bfloat16)",
        fixed=(
            'with torch.autocast("cuda", dtype=torch.bfloat16):  # Parameters stay float32.\n    '
            "..."
        ),
        limits=(
            "A parameter group with a learning rate of 0 is taken to be frozen on purpose, if "
            "other groups do train."
        ),
        unseen="too few updates were seen",
    ),
    Rule(
        id="ineffective/accumulation",
        needs=Needs.AUDIT,
        summary="gradients that are cleared before any update uses them",
        details=(
            "This is usually gradient accumulation with `zero_grad` in the wrong place, so that "
            "only the last micro-batch counts. It is reported when, in three updates in a row, the "
            "gradients of a backward pass were cleared before any update or other code had read "
            "them."
        ),
        faulty=(
            "with accelerator.accumulate(model):\n    optimizer.zero_grad()\n    "
            "accelerator.backward(loss)\n    optimizer.step()"
        ),
        fixed=(
            "with accelerator.accumulate(model):\n    accelerator.backward(loss)\n    "
            "optimizer.step()\n    optimizer.zero_grad()"
        ),
        limits=(
            "The first 32 backward passes of an update are examined. A batch that is dropped now "
            "and then is not reported, nor are the gradients that a GAN's generator leaves on its "
            "critic."
        ),
        unseen="no backward pass was audited",
    ),
    Rule(
        id="ineffective/schedule",
        needs=Needs.AUDIT,
        summary=(
            "a learning-rate schedule that is on the wrong optimizer, never stepped or in the "
            "wrong unit"
        ),
        details=(
            "firstfault counts the scheduler's steps, and compares them with the updates, batches "
            "and epochs. The scheduler may belong to an optimizer that has been replaced, or never "
            "be stepped. It may be written for one step per update and be stepped per epoch, or be "
            "stepped per batch until the rate has collapsed. A rate that is assigned to "
            "`optimizer.lr` is never read. In Paddle, an optimizer may be given a scheduler's "
            "current value in place of the scheduler, or a parameter group may be given a rate "
            "where Paddle expects a factor."
        ),
        faulty="return [optimizer], [warm_up]  # Lightning steps it once per epoch.",
        fixed='return [optimizer], [{"scheduler": warm_up, "interval": "step"}]',
        limits=(
            "A schedule that is stepped too rarely, or not at all, is often reported only at the "
            "end of the run: until then it looks like a long schedule. Only subclasses of "
            "`LRScheduler` are seen."
        ),
        unseen="no scheduler was seen",
    ),
    Rule(
        id="ineffective/setting",
        needs=Needs.AUDIT,
        summary="a key of a parameter group that the optimizer does not read",
        details=(
            "A key of a Paddle parameter group is misspelt, or is PyTorch's name for the setting. "
            "Paddle ignores it, and uses another value than the one that was asked for."
        ),
        faulty='groups = [{"params": weights, "betas": (0.5, 0.9)}]',
        fixed='groups = [{"params": weights, "beta1": 0.5, "beta2": 0.9}]',
        limits=(
            "Only for Paddle's own optimizers. A key that resembles no setting, or that the "
            "program reads itself, is not reported."
        ),
        unseen="no update by a Paddle optimizer was seen",
    ),
    Rule(
        id="ineffective/checkpoint",
        needs=Needs.AUDIT,
        summary="a checkpoint that loaded nothing, or was overwritten before use",
        details=(
            "`load_state_dict` or `from_pretrained` matched no key, missed keys that differ only "
            "by a prefix, or was given the model's own tensors. Or the weights were initialised "
            "again after loading, or the loaded model was replaced by a fresh one. This is checked "
            "when the model first runs, so a failed load that is followed by a good one is not "
            "reported."
        ),
        faulty='model.load_state_dict(saved, strict=False)  # Its keys start with "module.".',
        fixed='model.load_state_dict({k.removeprefix("module."): v for k, v in saved.items()})',
        limits=(
            "A partial load for a new head is not reported, nor is initialising a few layers again."
        ),
        unseen="no checkpoint was loaded",
    ),
)
