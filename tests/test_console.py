import time

from qlora_kit.console import progress


def test_without_a_terminal_long_work_shows_plain_lines(capsys, monkeypatch):
    clock = [time.time()]
    monkeypatch.setattr("tqdm.std.time", lambda: clock[0])
    for _ in progress("Scoring", "examples", range(10)):
        clock[0] += 11
    shown = capsys.readouterr().err
    assert "\r" not in shown
    assert [line.split()[2] for line in shown.splitlines()] == ["3/10", "6/10", "9/10"]


def test_short_work_shows_nothing(capsys):
    assert list(progress("Scoring", "examples", range(3))) == [0, 1, 2]
    assert capsys.readouterr().err == ""
