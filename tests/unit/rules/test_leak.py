import math

import pytest

from firstfault.observations.leak import Probe, VisibleTokens
from firstfault.rules.leak import judge_tokens


def judge(offset=0, selective=False, masked_model=False, depends=8, **probe):
    return judge_tokens(
        VisibleTokens(
            step=0,
            model="model",
            argument=None,
            offset=offset,
            scored=100,
            matching=100,
            selective=selective,
            masked_model=masked_model,
            training=False,
            probe=Probe(tried=8, depends=depends, **probe),
            called_at=None,
            scored_at=None,
        )
    )


@pytest.mark.parametrize(
    "facts",
    [
        {"offset": 1, "depends": 0},
        {"offset": 1, "bottleneck": True},
        {"sees_earlier": True, "sees_later": True},
        {"selective": True, "depends": 1},
    ],
    ids=["causal model", "sentence autoencoder", "copy task", "masked inside the model"],
)
def test_labels_that_equal_the_input_are_not_enough(facts):
    assert judge(**facts) is None


def test_masked_model_gives_both_perplexities():
    finding = judge(masked_model=True, loss=math.log(1.12), honest_loss=math.log(5.5))

    assert "perplexity is 1.12; 5.5 once masked" in finding.cause


def test_prediction_is_said_to_follow_only_if_it_did():
    untrained, trained = (judge(offset=1, follows=follows).cause for follows in (0, 8))

    assert "became the new token" in trained
    assert "became the new token" not in untrained
