"""Labels that the model can read."""

from firstfault.findings.catalogue.rule import Needs, Rule

RULES = (
    Rule(
        id="leak/label-in-input",
        needs=Needs.AUDIT,
        summary="a label that is visible in the input",
        details=(
            "The labels equal tokens or a column of the input. Examples are a masked language "
            "model whose tokens are not masked, labels that are not shifted, a missing causal "
            "mask, and the target among the features. firstfault proves it by changing that part "
            "of the input, and seeing the prediction change. Once the model has learnt to use the "
            "leak, the finding is updated with the score that the leak gives and, where it can be "
            "measured, the score without it."
        ),
        faulty="loss = masked_model(input_ids=tokens, labels=tokens).loss",
        fixed="loss = masked_model(**collate(tokens)).loss",
        limits=(
            "Autoencoders, copy tasks and targets that the step computes from its input are not "
            "reported. A feature counts only if it is the target or an exact rescaling of it. To "
            "measure the perplexity without the leak, firstfault needs a mask token: a "
            "tokenizer's, or the one that training used."
        ),
        unseen="no loss with labels was seen",
    ),
)
