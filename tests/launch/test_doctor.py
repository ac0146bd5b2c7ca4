import paddle
import pytest

from fleettrain.launch.doctor import version_problems
from tests import jobs

GOOD = {"paddlepaddle-gpu": "2.6.2", "numpy": "2.3.5", "protobuf": "6.33.0"}


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"numpy": "2.4.0rc1"}, "numpy<2.4"),
        ({"protobuf": "7.34.0"}, "protobuf<7"),
        ({"paddlepaddle": "3.3.1"}, "overwrite each other"),
        ({"paddlepaddle-gpu": "2.4.2.post117"}, "older than 2.6"),
        ({"paddle2onnx": "2.1.0"}, "paddle2onnx<2"),
        ({"paddlepaddle-gpu": "3.3.1", "paddle2onnx": "1.3.1"}, "paddle2onnx>=2"),
    ],
)
def test_bad_versions_are_flagged(change, word):
    (problem,) = version_problems(GOOD | change)
    assert word in problem


def test_good_versions_pass():
    assert not [
        *version_problems(GOOD),
        *version_problems({"paddlepaddle": "3.3.1", "protobuf": "7"}),
    ]


def test_the_report_and_the_check_inside_another_job():
    role = {"RANK": "1", "WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    ((_, output),) = jobs.run(["-m", "fleettrain", "doctor"], [role])
    for text in (paddle.__version__, "worker 1 of 4", "CPU tuning", "trained, and agree"):
        assert text in output


def test_a_broken_paddle_is_reported(tmp_path):
    (tmp_path / "paddle.py").write_text("raise OSError('libcudnn.so is missing')")
    broken = {"PYTHONPATH": f"{tmp_path}:{jobs.ROOT}", "PADDLE_TRAINER_ID": "1"}
    ((code, output),) = jobs.run(["-m", "fleettrain", "doctor"], [broken], check=False)
    assert code == 1 and output.count("PROBLEM") == 3
    assert "Paddle cannot be imported: OSError('libcudnn.so is missing')" in output
