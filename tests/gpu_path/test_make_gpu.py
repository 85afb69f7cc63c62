"""tests/gpu.py's own work: its time limit, its report, and resuming."""

import tarfile
from unittest import mock

from tests import gpu


def test_a_run_that_was_cut_short_resumes(tmp_path):
    def run(folder, seconds, resumes):
        (logs := tmp_path / folder).mkdir()
        started = gpu.Run(tmp_path / "out", logs, seconds, resumes)
        for job in jobs:
            started(job)
        return [started.verdict(job) for job in jobs]

    jobs = [
        gpu.Job("first", ["platform"], 60),
        gpu.Job("broken", ["no_such_module"], 60),
        gpu.Job("hangs", ["timeit", "-n1", "-r1", "import time; time.sleep(60)"], 60),
        gpu.Job("last", ["platform"], 60),
    ]
    with (
        mock.patch.object(gpu, "STAGES", {"all": [jobs]}),
        mock.patch("torch.cuda.get_device_name"),
    ):
        assert run("a", 3, False) == ["ok", "FAILED", gpu.OUT_OF_TIME, "not run"]
        jobs[0].arguments, jobs[2].arguments = ["no_such_module"], ["platform"]
        assert run("b", 60, True) == ["ok", "FAILED", "ok", "ok"]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "logs.tar.gz",
        "report.md",
    ]
    assert "| broken | FAILED |" in (tmp_path / "out/report.md").read_text()
    with tarfile.open(tmp_path / "out/logs.tar.gz") as archive:
        assert b"no_such_module" in archive.extractfile("./broken.log").read()
