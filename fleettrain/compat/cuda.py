"""What PyPI's GPU wheel of Paddle lacks. Importing this does not import Paddle."""

from collections.abc import Iterator

PADDLE_3 = (
    "run `pip uninstall paddlepaddle-gpu paddle2onnx`, and install Paddle 3 for your CUDA from "
    "https://www.paddlepaddle.org.cn/install/quick, as in `pip install paddlepaddle-gpu==3.3.1 -i "
    "https://www.paddlepaddle.org.cn/packages/stable/cu129/`"
)
_WHEEL = "paddlepaddle-gpu 2.6.2 from PyPI"
# It has no PTX to compile from. A card runs the kernels of its own major version, up to its minor.
_KERNELS = ((6, 1), (7, 0), (7, 5), (8, 0), (8, 6))


def is_pypi_wheel() -> bool:
    import paddle

    return (paddle.__version__, paddle.version.cuda()) == ("2.6.2", "11.8")


def card_problems(card: int) -> Iterator[str]:
    """Why Paddle cannot compute on this GPU, each with what to do."""
    import paddle

    if not is_pypi_wheel():
        return
    major, minor = paddle.device.cuda.get_device_capability(card)
    if not any(major == kernel[0] and minor >= kernel[1] for kernel in _KERNELS):
        name, newer = paddle.device.cuda.get_device_name(card), (major, minor) > _KERNELS[-1]
        advice = f"For this card, {PADDLE_3}" if newer else "Use a card of sm_61 or later"
        yield f"{_WHEEL} has no kernels for the {name} (sm_{major}{minor}). {advice}."
    elif paddle.device.get_cudnn_version() is None:
        yield _missing("cuDNN 8", "libcudnn.so")


def nccl_problems() -> Iterator[str]:
    """Why GPUs cannot exchange gradients, with what to do."""
    import paddle

    if is_pypi_wheel():
        try:
            paddle.base.core.nccl_version()
        except RuntimeError:
            yield _missing("NCCL 2", "libnccl.so")


def _missing(library: str, file: str) -> str:
    return (
        f"{_WHEEL} cannot load {library}, which it does not bring. Install that for CUDA 11, with "
        f"the folder of {file} on LD_LIBRARY_PATH. Or, for a Paddle that brings it, {PADDLE_3}."
    )
