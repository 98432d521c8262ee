"""An optimizer that moves the weights between two evaluations of its closure."""

import pytest
from support.harness import warm_watch

SPOILS_ITS_WEIGHTS = """
    import torch
    model = torch.nn.Linear(2, 1).to(torch.float64)
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)

    def closure():
        optimizer.zero_grad()
        loss = model(torch.ones(2, dtype=torch.float64)).exp().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    optimizer.param_groups[0]["lr"] = float("nan")
    optimizer.step(closure)
"""


@pytest.mark.parametrize("policy", ["stop", "continue"])
def test_nan_that_it_wrote_is_not_blamed_on_the_last_line_that_set_the_weight(tmp_path, policy):
    finding = warm_watch(tmp_path, SPOILS_ITS_WEIGHTS, "--on-fault", policy).finding

    assert (finding["rule"], finding["location"]["line"]) == ("nonfinite/optimizer", 14)
    assert "gradient is nan" not in finding["cause"]
