"""From PyTorch 2.13 on, freeing a long chain of nodes that Python has seen overflows the stack."""

from support.harness import warm_watch

# A smaller stack, so that a shorter chain is enough.
PRELUDE = """
    import resource, torch
    resource.setrlimit(resource.RLIMIT_STACK, ({kilobytes} * 1024, -1))
"""

RUNNING_TOTALS = """
    class Model(torch.nn.Linear):
        seen = 0
        def forward(self, x):
            y = super().forward(x)
            self.seen = self.seen + y
            return y

    model, total, other = Model(1, 1), 0, 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    for step in range(2500):
        loss = model(torch.ones(1)).sum()
        loss.backward()
        optimizer.step()
        total += loss
        other = other + loss
    total = other = model.seen = None
    torch.ones(1) + 1
    print("freed")
"""

LONG_RECURRENCE = """
    class Model(torch.nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            for _ in range(15_000):
                x = -x
            return x

    model = Model(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    (model(torch.ones(1)) * {factor}).sum().backward()
    optimizer.step()
    print("freed")
"""


def test_totals_that_keep_their_graph_can_be_freed(tmp_path):
    run = warm_watch(tmp_path, PRELUDE.format(kilobytes=512) + RUNNING_TOTALS)

    assert (run.status, run.stdout) == (0, "freed\n"), run.stderr
    assert run.report["outcome"]["complete"]


def test_deep_graph_survives_an_audit(tmp_path):
    run = warm_watch(tmp_path, PRELUDE.format(kilobytes=4096) + LONG_RECURRENCE.format(factor=1))

    assert (run.status, run.stdout, run.alarms) == (0, "freed\n", []), run.stderr


def test_deep_graph_survives_a_replay(tmp_path):
    program = PRELUDE.format(kilobytes=4096) + LONG_RECURRENCE.format(factor="1e30 * 1e30")

    run = warm_watch(tmp_path, program)

    assert (run.status, run.finding["op"], run.finding["reproduced"]) == (0, "mul", True)
