"""Other shapes with the same meaning: padding, a batch, a cache."""

import csv

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support.comparing import assert_silent, is_only_placed, subjects, the_fault
from torch import nn
from torch.nn import functional as F

import firstfault
from firstfault.compare.alignment import windows
from firstfault.errors import UsageError

SHAPES = subjects("shapes")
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


def never_masked(lm, ids):
    return lm(F.pad(ids, (3, 0), value=2)).logits[:, -1]


def masked_in_the_prompt_only(lm, ids):
    ids, cache = F.pad(ids, (3, 0), value=2), transformers.DynamicCache()
    lm(ids[:, :-1], (ids != 2)[:, :-1], None, cache)
    return lm(ids[:, -1:], None, None, cache).logits[:, -1]


@pytest.mark.parametrize("drive", [never_masked, masked_in_the_prompt_only])
def test_shifted_rotary_positions_are_not_blamed_beside_a_missing_mask(drive):
    model, _ = tiny("llama")
    alone = Driven(model, lambda lm, ids: lm(ids).logits[:, -1])

    finding = the_fault((alone, (TOKENS,)), Driven(model, drive))

    assert finding.op == "scaled_dot_product_attention" and "reads the padding" in finding.title
    assert is_only_placed(finding)


def test_second_fault_behind_the_positions_is_found_too_and_the_chart_marks_both(tmp_path):
    report = firstfault.compare_models(tiny("bert", "AutoModel"), "left-padded", out=tmp_path)

    positions, pooling = report.findings
    assert positions.title.endswith("gives the wrong positions") and is_only_placed(positions)
    assert pooling.title == "`getitem` in `pooler` (BertPooler) picks the wrong position"
    rows = csv.DictReader((tmp_path / "operations.csv").read_text().splitlines())
    assert [row["op"] for row in rows if row["blamed"] == "1"] == [positions.op, pooling.op]


def test_pooling_that_counts_on_right_padding_is_named():
    def last(model, ids):
        return model.head(model.words(ids).tanh()[[0], (ids != 0).sum(1) - 1])

    model = Driven(SHAPES.Encoder(), last)

    finding = the_fault((model, (TOKENS,)), (model, (F.pad(TOKENS, (2, 0)),)))

    assert "takes [:, 6:7] of its operand" in finding.cause and "at [:, 8:9]" in finding.cause
    assert_silent((model, (TOKENS,)), (model, (F.pad(TOKENS, (0, 2)),)))


@pytest.mark.parametrize("norm", [nn.GroupNorm(4, 4), nn.BatchNorm1d(4)])
def test_padded_sound_is_paired_at_the_rate_of_its_frames(norm):
    torch.manual_seed(0)
    model, sound = nn.Sequential(nn.Conv1d(1, 4, 10, 5), norm).eval(), torch.randn(1, 1, 100)
    batch = torch.cat([torch.randn(1, 1, 160), F.pad(sound, (0, 60))])

    report = firstfault.compare_models((model, (sound,)), (model, (batch,)))

    expected = ["`group_norm` in `1` (GroupNorm) reads the padding"] * (type(norm) is nn.GroupNorm)
    assert [finding.title for finding in report.findings] == expected


def test_window_that_a_step_of_decoding_forgets_is_named():
    finding = the_fault((SHAPES.Decoder(window=4), (TOKENS,)), SHAPES.Decoder(2, window=4))

    assert finding.title.endswith("lacks a part of the reference's mask") and is_only_placed(
        finding
    )
    assert_silent((SHAPES.Decoder(window=7), (TOKENS,)), SHAPES.Decoder(2, window=7))


@given(st.data())
def test_every_window_cuts_equal_slices_from_two_tensors_that_are_shifted_so(data):
    sizes = st.lists(st.integers(1, 5), min_size=2, max_size=2).map(tuple)
    theirs, ours = data.draw(sizes), data.draw(sizes)

    for window in windows.every(theirs, ours):
        expected = np.indices(theirs) + np.reshape(window.shifts, (2, 1, 1))
        for a, b in zip(expected, np.indices(ours), strict=True):
            assert window.of_reference(a).size == np.minimum(theirs, ours).prod()
            assert np.array_equal(window.of_reference(a), window.of_candidate(b))


def test_cap_that_a_registered_attention_leaves_out_is_named():
    def uncapped(module, query, key, value, mask, **_):
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return mixed.transpose(1, 2), None

    transformers.AttentionInterface.register("uncapped", uncapped)
    options = {"head_dim": 12, "num_key_value_heads": 2, "query_pre_attn_scalar": 12}
    capped = tiny("gemma2", attn_logit_softcapping=2.0, **options)

    finding = the_fault(capped, "attention:uncapped")

    assert finding.title.endswith("lacks the reference's `tanh`")
    assert "Add `div(2)`, `tanh` and `mul(2)` before" in finding.fix.text
    assert_silent(tiny("gemma2", attn_logit_softcapping=None, **options), "attention:uncapped")


@pytest.mark.parametrize(
    ("mistake", "operation", "words"),
    [
        ("offset", "arange", "from the number of tokens that came before"),
        ("causal", "scaled_dot_product_attention", "tril(keys - queries)"),
    ],
)
def test_mistake_in_a_cache_is_found_at_its_first_step_and_cured_in_all(mistake, operation, words):
    finding = the_fault((SHAPES.Decoder(), (TOKENS,)), SHAPES.Decoder(2, mistake))

    assert (finding.op, finding.module) == (operation, "blocks.0")
    assert finding.fix.verified if mistake == "causal" else is_only_placed(finding)
    assert words in finding.fix.text


def test_one_mistake_in_many_steps_is_one_finding_though_its_line_counts_twice():
    def step(model, ids):
        angles = torch.arange(ids.shape[1])[:, None] * 0.9 ** torch.arange(model.embedding_dim)
        return (model(ids) * angles.cos()).tanh()

    def decode(model, ids):
        return torch.cat([step(model, part) for part in ids.split([2, 1, 1, 1, 1, 1], 1)], 1)

    torch.manual_seed(0)
    words = nn.Embedding(int(TOKENS.max()) + 1, 16)

    finding = the_fault((Driven(words, step), (TOKENS,)), Driven(words, decode))

    assert (finding.op, finding.count, is_only_placed(finding)) == ("arange", 5, True)


def test_sound_cache_is_silent():
    assert paired_share(assert_silent((SHAPES.Decoder(), (TOKENS,)), SHAPES.Decoder(2))) > 0.6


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

    assert (finding.op, is_only_placed(finding)) == (operation, True)
    assert finding.title.endswith("reads the padding") and words in finding.fix.text


def test_padded_batch_is_held_against_each_sample_alone():
    batch = torch.cat([TOKENS, F.pad(TOKENS[:, 2:] + 1, (0, 2)), F.pad(TOKENS[:, 4:] + 2, (0, 4))])

    def alone(model, ids):
        return torch.cat([model(row[row != 0][None]) for row in ids])

    def sides(mistake):
        model = SHAPES.Encoder(mistake)
        return (Driven(model, alone), (batch,)), model

    finding = the_fault(*sides("mask"))

    assert (finding.op, is_only_placed(finding)) == ("softmax", True)
    assert_silent(*sides(None))


@pytest.mark.parametrize(
    ("layer", "operation", "words"),
    [
        (nn.BatchNorm1d(6), "batch_norm", "model.eval()"),
        (nn.BatchNorm1d(6, track_running_stats=False).eval(), "batch_norm", "track_running_stats"),
        (nn.Softmax(0), "softmax", "each sample"),
    ],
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
