from dem_jax._internal import progress


def test_progress_logs_every_30_seconds(monkeypatch, capsys):
    monkeypatch.setattr(progress, "monotonic", iter([0, 10, 40, 50, 75]).__next__)
    with progress.show_progress("Training", 1100, 100) as advance:
        advance("loss 3", count=50)
        advance("loss 2", count=50)
        advance()
        advance(count=149)
    assert capsys.readouterr().err == "Training: 200/1,100, 0:06:00 left, loss 2\nTraining: 350/1,100, 0:03:45 left\n"
