"""Other shapes with the same meaning: padding, a batch, a cache."""

import pytest
import torch
import transformers
from support.comparing import assert_silent, subjects, the_fault
from torch import nn
from torch.nn import functional as F

import firstfault
from firstfault.errors import UsageError

SHAPES, CASES = subjects("shapes"), subjects("precisions")
TOKENS, Driven, tiny = SHAPES.TOKENS, SHAPES.Driven, SHAPES.tiny


def paired_share(facts):
    measured = facts["summary"].partition("Compared ")[2].split()[0]
    return int(measured) / facts["operations"]


def test_left_padding_without_position_ids_is_blamed_on_the_count_and_they_cure_it():
    finding = the_fault(tiny("gpt2"), "left-padded")

    assert finding.title == "`arange` in `transformer` (GPT2Model) gives the wrong positions"
    assert "counts 3, 4, 5 and so on where the reference counts 0, 1, 2" in finding.cause
    assert finding.fix.verified and "attention_mask.cumsum" in finding.fix.text


@pytest.mark.parametrize(
    ("kind", "candidate"),
    [
        ("gpt2", "right-padded"),
        ("gpt2", "kv-cache"),
        ("gpt2", "batched"),
        ("llama", "left-padded"),  # Rotary positions may be shifted.
        ("llama", "sdpa"),
    ],
)
def test_sound_way_to_call_a_model_is_silent_and_most_operations_are_paired(kind, candidate):
    assert paired_share(assert_silent(tiny(kind), candidate)) > 0.6


def test_shifted_rotary_positions_are_not_blamed_beside_a_missing_mask():
    model, _ = tiny("llama")
    alone = Driven(model, lambda lm, ids: lm(ids).logits[:, -1])
    padded = Driven(model, lambda lm, ids: lm(F.pad(ids, (3, 0), value=2)).logits[:, -1])

    finding = the_fault((alone, (TOKENS,)), padded)

    assert finding.op == "scaled_dot_product_attention" and "reads the padding" in finding.title


def test_cap_that_a_registered_attention_leaves_out_is_named():
    def uncapped(module, query, key, value, mask, **_):
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return mixed.transpose(1, 2), None

    transformers.AttentionInterface.register("uncapped", uncapped)
    options = {"head_dim": 12, "num_key_value_heads": 2, "query_pre_attn_scalar": 12}
    capped = tiny("gemma2", attn_logit_softcapping=2.0, **options)

    finding = the_fault(capped, "attention:uncapped")

    assert finding.title.endswith("lacks the reference's `tanh`")
    assert "Add `div(2)`, `tanh`, `mul(2)`" in finding.fix.text
    assert_silent(tiny("gemma2", attn_logit_softcapping=None, **options), "attention:uncapped")


@pytest.mark.parametrize(
    ("mistake", "operation", "words"),
    [
        ("offset", "arange", "from the number of tokens that came before"),
        ("causal", "scaled_dot_product_attention", "tril(keys - queries)"),
    ],
)
def test_mistake_in_a_cache_is_found_at_its_first_step_and_cured_in_all(mistake, operation, words):
    finding = the_fault((SHAPES.Decoder(), (TOKENS,)), SHAPES.Decoder(3, mistake))

    assert (finding.op, finding.module, finding.fix.verified) == (operation, "blocks.0", True)
    assert words in finding.fix.text


def test_sound_cache_is_silent():
    assert paired_share(assert_silent((SHAPES.Decoder(), (TOKENS,)), SHAPES.Decoder(3))) > 0.6


@pytest.mark.parametrize(
    ("mistake", "operation", "words"),
    [
        ("conv", "conv1d", "to zero"),
        ("mask", "softmax", "Mask"),
        ("mean", "mean", "real positions"),
    ],
)
def test_operation_that_reads_the_padding_is_named(mistake, operation, words):
    model = SHAPES.Encoder(mistake)

    finding = the_fault((model, (TOKENS,)), (model, (F.pad(TOKENS, (0, 4)),)))

    assert (finding.op, finding.fix.verified) == (operation, True)
    assert finding.title.endswith("reads the padding") and words in finding.fix.text


def test_padded_batch_is_held_against_each_sample_alone():
    batch = torch.cat([TOKENS, F.pad(TOKENS[:, 2:] + 1, (0, 2)), F.pad(TOKENS[:, 4:] + 2, (0, 4))])

    def alone(model, ids):
        return torch.cat([model(row[row != 0][None]) for row in ids])

    def sides(mistake):
        model = SHAPES.Encoder(mistake)
        return (Driven(model, alone), (batch,)), model

    finding = the_fault(*sides("mask"))

    assert (finding.op, finding.fix.verified) == ("softmax", True)
    assert_silent(*sides(None))


@pytest.mark.parametrize(
    ("layer", "operation", "words"),
    [(nn.BatchNorm1d(6), "batch_norm", "model.eval()"), (nn.Softmax(0), "softmax", "each sample")],
)
def test_operation_that_mixes_the_samples_of_a_batch_is_named(layer, operation, words):
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(8, 6), layer, nn.Linear(6, 5)), (torch.randn(4, 8),)

    finding = the_fault((model, inputs), "batched")

    assert (finding.op, finding.module) == (operation, "1")
    assert "other samples" in finding.title and words in finding.fix.text
    model[1] = nn.LayerNorm(6)
    assert_silent((model, inputs), "batched")


def test_ready_candidate_says_what_it_needs():
    with pytest.raises(UsageError, match="is for a Transformers model"):
        firstfault.compare_models((SHAPES.Decoder(), (TOKENS,)), "kv-cache")
    with pytest.raises(UsageError, match="returns no cache"):
        firstfault.compare_models(tiny("bert", "AutoModel"), "kv-cache")
