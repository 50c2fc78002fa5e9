"""What a message advises makes the job fit."""

import re

import pytest

from tests.gpu.runs import AMPLE_MIB, JOB, MIB, run


@pytest.mark.parametrize(
    ("fault", "limit", "advice"),
    [
        ("optimizer", 1500, "use a smaller optimizer"),
        pytest.param("kept", 1000, "delete those other tensors", marks=pytest.mark.slow),
        pytest.param("batch", 1000, "a smaller batch", marks=pytest.mark.slow),
    ],
)
def test_the_advice_for_a_job_that_cannot_fit(tmp_path, fault, limit, advice):
    job, flags = [JOB.with_name("advised_job.py"), fault], [f"--memory={limit}MiB"]
    assert advice in run(tmp_path, AMPLE_MIB, *job, flags=flags).checked().warnings[-1]
    followed = run(tmp_path, AMPLE_MIB, *job, "followed", flags=flags).checked()
    assert not followed.warnings
    assert followed.peak <= limit * MIB


@pytest.mark.slow
def test_a_loss_that_is_too_large_is_warned_of_in_time_and_fits_once_in_chunks(tmp_path):
    job = JOB, "--layers=1", "--compile=no", "--steps=3"
    failed = run(tmp_path, 12_000, *job, flags=["--memory=auto", "--no-chunk"])
    warning, _, note = failed.log.partition("torch.OutOfMemoryError")
    assert "leave out --no-chunk, so that the logits" in warning
    assert "Leave out --no-chunk, so that the logits" in note
    assert re.search(r"3\.9 GiB  float32\[32768, 32000\], \w+ in \S+ \(no room for this one", note)
    assert "haversack: ran out of memory after 0 steps: peak" in note
    followed = run(tmp_path, 12_000, *job).checked()
    assert not followed.warnings
    assert followed.peak <= followed.settled["limit"]


@pytest.mark.parametrize(
    ("fault", "flags", "advice", "row"),
    [
        (
            "pinned",
            ["--offload=never"],
            "Leave out --offload never",
            r"\d+ x float32\[16384, 1024\], pinned in several layers",
        ),
        pytest.param(
            "evaluation",
            [],
            "Use a smaller batch in the code between steps",
            r"1\.0 GiB  float32\[262144, 1024\], _softmax in \S+ \(no room",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_advice_on_an_out_of_memory_error(tmp_path, fault, flags, advice, row):
    job = JOB.with_name("advised_job.py"), fault
    note = run(tmp_path, 1500, *job, flags=["--memory=auto", *flags]).log.rpartition("Haversack: ")[
        2
    ]
    assert advice in note
    assert re.search(row, note)
    assert not run(tmp_path, 1500, *job, "followed").checked().warnings
