"""Validation that lies, and mistakes in fine-tuning a language model."""

from firstfault.findings.catalogue.rule import Needs, Rule

_NO_EVALUATION = "no evaluation was scored against labels in PyTorch after an update"
_NO_TOKENS = "no language model was trained"
_FIRST_SAMPLES = "Only the first samples are examined, and the line is looked for in the source."

RULES = (
    Rule(
        id="learning/validation-inputs",
        needs=Needs.AUDIT,
        summary="validation inputs that are prepared otherwise than in training",
        details=(
            "The evaluation's inputs have another mean, spread or order of channels than the "
            "training's. firstfault gives one batch the training's, runs its trace again, and "
            "reports it only if the score is then far better."
        ),
        faulty="eval_transform = ToTensor()",
        fixed="eval_transform = Compose([ToTensor(), Normalize(mean, std)])",
        limits=(
            "What may be a deliberate change of domain is a note. Another vocabulary, another "
            "resolution and a scaler that is fitted to the validation set are not found."
        ),
        unseen=_NO_EVALUATION,
    ),
    Rule(
        id="learning/validation-labels",
        needs=Needs.AUDIT,
        summary="classes that have other numbers in validation than in training",
        details=(
            "The model has learnt its training set, and its mistakes in an evaluation follow a "
            "fixed mapping from labels to other classes. The finding gives the accuracy with the "
            "labels swapped back, and the line that numbers the evaluation's classes by itself."
        ),
        faulty="val_index = {name: n for n, name in enumerate(sorted(set(val_names)))}",
        fixed="val_index = train_index",
        limits=(
            "An attack, or a shortcut that no longer holds, turns answers round too. Where no such "
            "line is found, two swapped classes get only a note."
        ),
        unseen=f"{_NO_EVALUATION}, or too few of its samples had one class each",
    ),
    Rule(
        id="learning/validation-overlap",
        needs=Needs.AUDIT,
        summary="samples that are both trained on and validated",
        details=(
            "At least 5% of the evaluated samples are identical to a training sample, as after "
            "two separate splits, or oversampling before the split. The finding gives their "
            "share, and the score on them beside the honest score on the others."
        ),
        faulty="train, val = random_split(oversampled(data), [0.8, 0.2])",
        fixed="train, val = random_split(data, [0.8, 0.2])\ntrain = oversampled(train)",
        limits=(
            "Only exact copies are found, in the tensors, arrays and lists that a data set holds. "
            "Evaluating on the training set, and duplicates that chance gives in small discrete "
            "data, are not reported."
        ),
        unseen=f"{_NO_EVALUATION}, or its samples could not be read",
    ),
    Rule(
        id="learning/random-validation",
        needs=Needs.AUDIT,
        summary="randomness that stays on in eval mode",
        details=(
            "Attention dropout, a dropout layer that `eval()` does not reach, or a mask or noise "
            "that is drawn by hand changes the score. firstfault runs the trace without it, and "
            "gives both scores. A functional dropout is reported as `misuse/train-mode`."
        ),
        faulty="F.scaled_dot_product_attention(q, k, v, dropout_p=0.2)",
        fixed="F.scaled_dot_product_attention(q, k, v, dropout_p=0.2 if self.training else 0.0)",
        limits=(
            "Repeated passes over one batch, and noise whose size the model computes, as in a "
            "VAE, are taken to be intended. Added noise is a note until it is seen to cost score."
        ),
        unseen=_NO_EVALUATION,
    ),
    Rule(
        id="learning/stop-token",
        needs=Needs.AUDIT,
        summary="a stop token that is never a target",
        details=(
            "The model cannot learn to end its text. Either the stop token follows each sample "
            "and its label is ignored, as when it is also the pad token, or it was never added."
        ),
        faulty="tokenizer.pad_token = tokenizer.eos_token",
        fixed='tokenizer.add_special_tokens({"pad_token": "<pad>"})',
        limits=(
            "A stop token that was never added is a note, until `generate` runs on past the "
            "longest sample, or unless a loop of yours waits for it. Packed chunks of text need "
            f"none. {_FIRST_SAMPLES}"
        ),
        unseen=_NO_TOKENS,
    ),
    Rule(
        id="learning/shifted-twice",
        needs=Needs.AUDIT,
        summary="labels that are shifted twice",
        details=(
            "Each target is the input token two positions later, so the model learns the token "
            "after next. Transformers' causal models shift `labels` themselves."
        ),
        faulty='return {"input_ids": window[:-1], "labels": window[1:]}',
        fixed='return {"input_ids": window, "labels": window}',
        limits=(
            "Heads that predict several tokens ahead, and one shift by two, are taken to be "
            "intended. Encoder-decoder models that shift their own `labels` are not covered."
        ),
        unseen=_NO_TOKENS,
    ),
    Rule(
        id="learning/loss-on-padding",
        needs=Needs.AUDIT,
        summary="padding that counts in the loss",
        details=(
            "At least a tenth of the targets are positions that the attention mask hides, or a "
            "run of the pad token. The loss looks low, as padding is easy to predict."
        ),
        faulty="labels = input_ids.clone()",
        fixed="labels = input_ids.masked_fill(attention_mask == 0, -100)",
        limits=f"Without an attention mask, less than a third is a note. {_FIRST_SAMPLES}",
        unseen=_NO_TOKENS,
    ),
    Rule(
        id="learning/truncated-answer",
        needs=Needs.AUDIT,
        summary="answers that are cut off by truncation",
        details=(
            "Samples begin with a prompt, and a third of them or more are cut at the length "
            "limit before their end. The loss falls on the prompt, and the answer is not learnt."
        ),
        faulty="tokenizer(texts, truncation=True, max_length=24)",
        fixed="tokenizer(texts, truncation=True, max_length=256)",
        limits=(
            "A smaller share, documents with no prompt, and an encoder-decoder's targets give a "
            f"note at most. {_FIRST_SAMPLES}"
        ),
        unseen=_NO_TOKENS,
    ),
    Rule(
        id="learning/frozen-new-weights",
        needs=Needs.AUDIT,
        summary="new tokens or a new head that an adapter leaves frozen",
        details=(
            "Rows that `resize_token_embeddings` added are used and cannot train. Or the last "
            "layer before the loss was never loaded or trained, and is frozen with the base."
        ),
        faulty='LoraConfig(target_modules=["q_proj"])',
        fixed='LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"])',
        limits=(
            "New tokens that fit into spare rows of the embedding are not found. A head that is "
            "frozen on a line of its own is taken to be intended."
        ),
        unseen="no update was traced",
    ),
    Rule(
        id="learning/unsaved-weights",
        needs=Needs.AUDIT,
        summary="trained weights that are not saved with the adapter",
        details=(
            "A head or an embedding trains beside an adapter. The adapter is saved, and no file "
            "of the run holds those weights. This is said when the program ends."
        ),
        faulty="model.score.requires_grad_(True)",
        fixed='LoraConfig(..., modules_to_save=["score"])',
        limits="Only files that `torch.save`, safetensors, Transformers or peft write are seen.",
        unseen="no adapter was trained",
    ),
)
