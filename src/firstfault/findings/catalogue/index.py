"""Indices outside their tables."""

from firstfault.findings.catalogue.rule import Needs, Rule

RULES = (
    Rule(
        id="index/position",
        needs=Needs.FRAMEWORK,
        summary="a sequence longer than the model's position table",
        details=(
            "The indices count up along the sequence and run off the table. The finding gives "
            "the longest input that fits. That can be less than the table's size: RoBERTa and "
            "its relatives number positions from `padding_idx + 1`, so 514 rows hold 512 tokens, "
            "special tokens included."
        ),
        faulty="block_size = config.max_position_embeddings",
        fixed="block_size = config.max_position_embeddings - config.pad_token_id - 1",
        limits="Models with rotary or relative positions have no table, and raise no error.",
    ),
    Rule(
        id="index/length-sentinel",
        needs=Needs.FRAMEWORK,
        summary='a tokenizer\'s "no limit" value used as a length',
        details=(
            "A tokenizer that does not know its model's limit sets `model_max_length` to "
            "`int(1e30)`. As a block size, or with `truncation=True`, that cuts nothing; as a "
            "size or a `max_length`, it overflows."
        ),
        faulty="block_size = tokenizer.model_max_length",
        fixed="block_size = min(tokenizer.model_max_length, 512)",
        limits="Found when it ends in an exception, while the tokenizer or the variable is alive.",
    ),
    Rule(
        id="index/token-type",
        needs=Needs.FRAMEWORK,
        summary="a token type that the model has no row for",
        details=(
            "BERT marks the second sentence of a pair with token type 1. RoBERTa was trained "
            "without token types, and its table has one row."
        ),
        faulty="model(input_ids=ids, token_type_ids=segments)",
        fixed="model(input_ids=ids)",
        limits="The table or the argument must be named for token types or segments.",
    ),
    Rule(
        id="index/vocabulary",
        needs=Needs.FRAMEWORK,
        summary="an id past the end of an embedding table",
        details=(
            "The tokenizer has more tokens than the model has rows, because tokens were added or "
            "it belongs to another model; or ids start at 1, or are not consecutive. The size "
            "that is needed comes from the tokenizer or from all the data, where those are at "
            "hand; one batch gives only a lower bound."
        ),
        faulty='tokenizer.add_tokens(["<image>"])',
        fixed='tokenizer.add_tokens(["<image>"])\nmodel.resize_token_embeddings(len(tokenizer))',
        limits="The token's text is given only for a Transformers tokenizer that is still alive.",
    ),
    Rule(
        id="index/label",
        needs=Needs.FRAMEWORK,
        summary="a class label outside 0 to classes - 1",
        details=(
            "A loss or `one_hot` got a label that has no class: labels start at 1, the head has "
            "too few outputs, or a marker such as 255 or -1 is not the loss's `ignore_index`."
        ),
        faulty="loss = F.cross_entropy(logits, stars)  # 1 to 5, with five outputs.",
        fixed="loss = F.cross_entropy(logits, stars - 1)",
        limits="Labels that start at 1 are told from a missing class by the labels at hand.",
    ),
    Rule(
        id="index/out-of-range",
        needs=Needs.FRAMEWORK,
        summary="any other index outside its tensor",
        details=(
            "Tensor indexing, `gather`, `scatter`, `index_select` and their kin. The finding "
            "gives the value, its place, the size of the dimension and the line that computed "
            "the index. On CUDA the index is clamped before the kernel sees it, and IndexError "
            "is raised before any result is read or any weight is updated."
        ),
        faulty="cell = (centre * cells).long()  # A centre of 1.0 gives `cells`.",
        fixed="cell = (centre * cells).long().clamp(max=cells - 1)",
        limits="An exception that the program catches is not a finding.",
    ),
)
