import os

from collectives.launch import processes


def supervise_shell(script, monkeypatch):
    monkeypatch.setattr(processes, "_STRANDED_SECONDS", 0.3)
    return processes.supervise(["sh", "-c", script], os.environ, [], seconds=30, is_launcher=True)


def test_a_launcher_that_outlives_all_its_ranks_is_ended(monkeypatch, capfd):
    assert supervise_shell("sleep 0.5; exec sleep 60", monkeypatch) == 1
    assert "every rank has ended" in capfd.readouterr().err


def test_a_launcher_is_left_alone_while_a_rank_runs(monkeypatch):
    assert supervise_shell("sleep 1; exit 7", monkeypatch) == 7
