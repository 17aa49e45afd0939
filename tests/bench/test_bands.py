from pdeguard.bench.bands import bands


def test_bands_cover_about_nine_in_ten():
    rows = bands(seed=1, calibration=1000, cases=1000).as_json()["rows"]
    for key in ("pointwise", "pointwise_std", "simultaneous", "simultaneous_std"):
        assert 0.86 < rows[key]["value"] < 0.94
    assert rows["pointwise_width"]["value"] < rows["simultaneous_width"]["value"]
