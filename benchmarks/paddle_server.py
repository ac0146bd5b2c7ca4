"""The CTR network on Paddle 2.6's own parameter server, written with plain Paddle.

One server and two workers, async, with `train_from_dataset`: the job that PaddleRec's DNN model
runs. `with_paddle_server` is a side for the harness, and needs a Python with the CPU wheel,
paddlepaddle==2.6.2: without a GPU, `train_from_dataset` crashes in the GPU wheel.
"""

import json
import math
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

SLOTS, COUNTS, DIM, HIDDEN = 26, 13, 16, (400, 400, 400)
# By default a worker sums a dozen gradients into one update, and so learns far less in an
# epoch. Naming any flag drops the four that Paddle sets, so they are repeated.
EVERY_UPDATE = (
    "-pserver_push_dense_merge_limit=0 -pserver_push_sparse_merge_limit=1 "
    "-max_body_size=314217728 -bthread_concurrency=40 "
    "-socket_max_unwritten_bytes=2048000000 -max_connection_pool_size=1950"
)


def parse(line):
    label, *fields = line.rstrip("\n").split("\t")
    dense = [math.log1p(max(int(field or 0), 0)) for field in fields[:COUNTS]]
    tokens = enumerate(fields[COUNTS:], 1)
    return int(label), dense, [slot << 33 | int(token or "100000000", 16) for slot, token in tokens]


def convert():
    """The dataset's pipe command: Criteo lines in, MultiSlot lines out."""
    template = f"1 %d {COUNTS}" + " %.6g" * COUNTS + " 1 %d" * SLOTS + "\n"
    for label, dense, ids in map(parse, sys.stdin):
        sys.stdout.write(template % (label, *dense, *ids))


def network():
    import paddle
    from paddle import nn, static

    label = static.data("label", [None, 1], "int64")
    dense = static.data("dense", [None, COUNTS], "float32")
    slots = [static.data(f"C{slot}", [None, 1], "int64", lod_level=1) for slot in range(SLOTS)]
    table = paddle.ParamAttr("table", initializer=nn.initializer.Uniform(-0.01, 0.01))
    rows = [static.nn.sparse_embedding(ids, [1_000_001, DIM], param_attr=table) for ids in slots]
    features = paddle.concat([*(row.reshape([-1, DIM]) for row in rows), dense], 1)
    for size in HIDDEN:
        features = nn.functional.relu(nn.Linear(features.shape[1], size)(features))
    logit = nn.Linear(HIDDEN[-1], 1)(features)
    loss = nn.functional.binary_cross_entropy_with_logits(logit, label.astype("float32"))
    return [label, dense, *slots], logit, loss


def held_out_auc(executor, logit, path, batch_size):
    import numpy as np
    import paddle
    from sklearn.metrics import roc_auc_score

    forward = paddle.static.default_main_program().clone()
    block = forward.global_block()
    last = next(i for i, op in enumerate(block.ops) if logit.name in op.output_arg_names)
    for index in reversed(range(last + 1, len(block.ops))):
        block._remove_op(index, sync=False)
    labels, scores = [], []
    with open(path) as lines:
        while rows := [parse(line) for line in islice(lines, batch_size)]:
            label, dense, ids = map(np.array, zip(*rows, strict=True))
            feed = {f"C{slot}": ids[:, [slot]].copy() for slot in range(SLOTS)}
            feed["dense"] = dense.astype("float32")
            labels.append(label)
            scores.append(executor.run(forward, feed, [logit.name])[0])
    return roc_auc_score(np.concatenate(labels), np.concatenate(scores))


def meet(name, rank, workers):
    """Fleet's own barrier does nothing without a further gloo set-up."""
    Path(f"{name}-{rank}").touch()
    while len(list(Path().glob(f"{name}-*"))) < workers:
        time.sleep(0.01)


def job(val, batch_size, epochs, threads):
    import paddle
    from paddle.distributed import fleet

    paddle.enable_static()
    paddle.seed(0)
    fleet.init()
    inputs, logit, loss = network()
    strategy = fleet.DistributedStrategy()
    strategy.a_sync = True
    strategy.sparse_table_configs = {"table": {"table_parameters.table.shard_num": 10}}
    fleet.distributed_optimizer(paddle.optimizer.Adam(), strategy).minimize(loss)
    if fleet.is_server():
        fleet.init_server()
        return fleet.run_server()

    rank, workers = fleet.worker_index(), fleet.worker_num()
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(paddle.static.default_startup_program())
    fleet.fleet._runtime_handle.ps_desc_builder.ps_desc.init_gflags = EVERY_UPDATE
    fleet.init_worker()
    dataset = paddle.distributed.QueueDataset()
    pipe = shlex.join([sys.executable, __file__, "convert"])
    dataset.init(batch_size=batch_size, thread_num=threads, use_var=inputs, pipe_command=pipe)
    dataset.set_filelist(sorted(map(str, Path().glob("part-*")))[rank::workers])
    meet("ready", rank, workers)
    start = time.perf_counter()
    for _ in range(epochs):
        executor.train_from_dataset(paddle.static.default_main_program(), dataset)
    meet("done", rank, workers)
    if rank == 0:
        seconds = time.perf_counter() - start
        auc = held_out_auc(executor, logit, val, batch_size)
        Path("result").write_text(json.dumps({"seconds": seconds, "auc": auc}))
    fleet.stop_worker()


def with_paddle_server(train, val, batch_size=1024, epochs=1, workers=2, threads=1):
    """The seconds of training and the AUC on `val`. Splitting the file and start-up are not timed.

    `batch_size` is that of each of a worker's `threads`.
    """
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        lines, parts = Path(train).read_bytes().splitlines(keepends=True), workers * threads
        for part in range(parts):
            Path(folder, f"part-{part}").write_bytes(b"".join(lines[part::parts]))
        del lines
        with ExitStack() as held:
            free = [socket.create_server(("127.0.0.1", 0)) for _ in range(1 + workers)]
            ports = [str(held.enter_context(each).getsockname()[1]) for each in free]
        common = {
            "PADDLE_PSERVERS_IP_PORT_LIST": f"127.0.0.1:{ports[0]}",
            "PADDLE_TRAINER_ENDPOINTS": ",".join(f"127.0.0.1:{port}" for port in ports[1:]),
            "PADDLE_TRAINERS_NUM": str(workers),
            "POD_IP": "127.0.0.1",
            "CPU_NUM": str(threads),
        }
        roles = [{"TRAINING_ROLE": "PSERVER"}]
        roles += [{"TRAINING_ROLE": "TRAINER", "PADDLE_TRAINER_ID": str(i)} for i in range(workers)]
        arguments = json.dumps([str(Path(val).resolve()), batch_size, epochs, threads])
        processes = []
        for role, port in zip(roles, ports, strict=True):
            variables = {**os.environ, **common, **role, "PADDLE_PORT": port}
            command = [sys.executable, __file__, "job", arguments]
            processes.append(process := subprocess.Popen(command, cwd=folder, env=variables))
            stack.callback(process.wait)
            stack.callback(process.kill)  # the server never ends by itself
        server, *trainers = processes
        while any(process.poll() is None for process in trainers):
            if server.poll() is not None or any(process.poll() for process in trainers):
                raise RuntimeError("a process of the job has failed")
            time.sleep(0.2)
        return json.loads(Path(folder, "result").read_text())


if __name__ == "__main__":
    convert() if sys.argv[1] == "convert" else job(*json.loads(sys.argv[2]))
