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


MEETS_A_BAD_SAMPLE = """
    import torch
    torch.manual_seed(0)
    model, batches = torch.nn.Linear(4, 1), torch.randn(6, 8, 4)
    batches[3, 2, 1] = float("nan")
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)
    for x in batches:
        def closure():
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(model(x), torch.ones(8, 1))
            loss.backward()
            return loss

        optimizer.step(closure)
    print(model.weight.isfinite().all().item())
"""


def test_repair_drops_a_bad_batch_that_the_closure_would_only_meet_again(tmp_path):
    run = warm_watch(tmp_path, MEETS_A_BAD_SAMPLE, "--on-fault", "repair")

    assert (run.status, run.stdout) == (0, "True\n")
    assert [(deed["action"], deed["step"]) for deed in run.report["interventions"]] == [("skip", 3)]
