from spits_apps.simulation.charts import create_panels, save_png


def test_title_with_invalid_mathtext_is_drawn_literally(tmp_path):
    figure, _ = create_panels("$\\frac{$ \x1b")
    save_png(figure, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
