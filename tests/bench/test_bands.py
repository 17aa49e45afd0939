import pdeguard as pg


def test_bands_cover_about_nine_in_ten():
    rows = pg.run_benchmark("bands", seed=1, quick=True).as_json()["rows"]
    for key in ("pointwise", "pointwise_std", "simultaneous", "simultaneous_std"):
        assert 0.86 < rows[key]["value"] < 0.94
    assert rows["pointwise_width"]["value"] < rows["simultaneous_width"]["value"]
    assert (
        rows["rain"]["value"] < 0.6 < 0.86 < min(rows["rain_forecast"]["value"], rows["rain_fallen"]["value"])
    )
