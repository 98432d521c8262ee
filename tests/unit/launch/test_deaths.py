"""Which deaths count, from what torchrun says of its workers."""

import pytest

from firstfault.launch.child import Ending
from firstfault.launch.collector import Collector, ProcessRecord
from firstfault.launch.deaths import deaths
from firstfault.launch.ranks import RankRecord


@pytest.mark.parametrize(("earlier", "killed"), [({}, [1]), ({100: 1}, []), ({100: -15}, [])])
def test_late_kill_is_torchruns_own_only_after_a_failure(tmp_path, earlier, killed):
    collector = Collector(tmp_path, print, print)
    collector.child_statuses = {**earlier, 101: -9}
    collector.rank_processes += [
        ProcessRecord(str(n), 100 + n, rank=RankRecord("job", n, 2), gone_at=30.0 * n)
        for n in range(2)
    ]

    found = deaths(collector, Ending(99, 1, (), None))

    assert [death.rank for death in found] == killed
