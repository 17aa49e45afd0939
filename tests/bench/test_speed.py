from pdeguard.bench.options import Options
from pdeguard.bench.speed.tables import bench_speed


def test_the_peers_that_are_timed_give_the_same_answers():
    table = bench_speed(Options(quick=True, methods=("arrays", "features", "peers", "local")))
    gaps = [row for row in table.rows if row.key.endswith("_gap")]
    assert len(gaps) >= 3
    assert all(row.met for row in gaps)
