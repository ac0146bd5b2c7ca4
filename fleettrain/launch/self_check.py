"""The doctor's job: two ranks take one step, which has to equal the step worked out by hand."""

import numpy as np
import paddle

from fleettrain.trainer.trainer import Trainer


def main() -> None:
    device = "auto" if paddle.device.cuda.device_count() > 1 else "cpu"  # NCCL shares no card
    inputs = np.arange(10, dtype="float32").reshape(5, 2)
    labels = inputs.sum(axis=1, keepdims=True)
    model = paddle.nn.Linear(2, 1, paddle.nn.initializer.Constant(0.0), bias_attr=False)
    optimizer = paddle.optimizer.SGD(0.01, model.parameters())
    trainer = Trainer(model, optimizer, loss=paddle.nn.MSELoss(), device=device, progress=False)
    trainer.fit((inputs, labels), global_batch_size=5)
    np.testing.assert_equal(trainer.world_size, 2)
    np.testing.assert_allclose(model.weight.numpy(), 0.02 * inputs.T @ labels / 5, rtol=1e-3)


if __name__ == "__main__":
    main()
