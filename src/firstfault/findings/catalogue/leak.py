"""Labels that the model can read."""

from firstfault.findings.catalogue.rule import Needs, Rule

RULES = (
    Rule(
        id="leak/label-in-input",
        needs=Needs.AUDIT,
        summary="a label that is visible in the input",
        details=(
            "The labels equal tokens or a column of the input: a masked language model whose "
            "tokens are not masked, labels that are not shifted, a missing causal mask, or the "
            "target among the features. It is proved by changing that part of the input and "
            "watching the prediction. Once the model has learnt to use the leak, the finding is "
            "revised with the leaked figure and, where the cure can be tried, the honest one."
        ),
        faulty="loss = masked_model(input_ids=tokens, labels=tokens).loss",
        fixed="loss = masked_model(**collate(tokens)).loss",
        limits=(
            "Autoencoders, copy tasks and targets that the step computes from its input are "
            "healthy. A feature must be the target or an exact rescaling of it. The honest "
            "perplexity needs a mask token: a tokenizer's, or the one that training used."
        ),
        unseen="no loss with labels was seen",
    ),
)
