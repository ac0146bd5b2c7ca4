"""A sampler of given rows. Paddle 2.6 takes no plain list."""

import paddle


class Given(paddle.io.Sampler):
    def __iter__(self):
        return iter(self.data_source)
