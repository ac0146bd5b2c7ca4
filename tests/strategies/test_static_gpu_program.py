"""The programs that two GPUs would run on Paddle 2.6. They can be built, and read, without one."""

import paddle
import pytest
from paddle import nn

from fleettrain import Trainer
from fleettrain.callbacks import AMP, Recompute
from fleettrain.errors import ConfigError
from fleettrain.strategies.static import graph, options
from fleettrain.strategies.static.compat import meta_optimizers, programs
from tests.strategies import static_cases as cases

pytestmark = pytest.mark.skipif(
    not (cases.ON_FLEET and paddle.is_compiled_with_cuda()), reason="needs Paddle 2.6's GPU wheel"
)


def operations(program):
    return [op for block in program.blocks for op in block.ops]


@pytest.fixture
def build(monkeypatch):
    def build(fleet_strategy=None, resolved=False, model=None, **arguments):
        model = model or cases.mlp(nn.BatchNorm1D(8))
        context = Trainer(model, cases.momentum(model), progress=False, **arguments)._run.context
        context.state.device, context.state.world_size, startups = "gpu:0", 2, []
        monkeypatch.setattr(programs.Memory, "start", lambda _, p: startups.append(p))
        strategy = fleet_strategy if resolved else options.resolve(fleet_strategy, context)
        batch = paddle.to_tensor(cases.X), paddle.to_tensor(cases.Y)
        context.objective(batch)  # the rehearsal, from which the loss learns its labels' layout
        built = graph.Graph(context, strategy, programs.Memory(), batch)
        made = *startups, built.differentiate.program, built.update.program
        return [operations(program) for program in made]

    monkeypatch.setattr(meta_optimizers, "_nccl_started", False)
    return build


def types(ops):
    return [op.type for op in ops]


def test_nccl_starts_once_and_the_exchange_stays_in_the_backward_pass(build):
    startup, passes, update = map(types, build())
    assert {"c_gen_nccl_id", "c_comm_init", "c_broadcast"} <= set(startup)
    assert "c_allreduce_sum" in passes and "all_reduce" not in passes
    assert set(update) == {"momentum"}
    assert set(types(build()[0])) == {"fill_constant"}


def test_merged_gradients_are_exchanged_once(build):
    _, passes, update = build(accumulate=2)
    assert "conditional_block" not in types(passes) and "c_allreduce_sum" in types(update)


def test_callbacks_become_fleets_options(build):
    amp = AMP(init_scale=512)
    startup, passes, update = build(callbacks=[amp, Recompute("3")])
    half = paddle.base.core.VarDesc.VarType.FP16
    assert any(op.type == "cast" and op.attr("out_dtype") == int(half) for op in passes)
    assert types(passes).count("matmul_v2") > 3
    assert {"check_finite_and_unscale", "update_loss_scaling"} <= set(types(update))
    (scale,) = (op for op in startup if op.output_arg_names == [meta_optimizers.LOSS_SCALE])
    assert scale.attr("value") == 512
    with pytest.raises(ConfigError, match="only O1"):
        build(callbacks=[AMP("O2")])


def test_sync_batch_norm_replaces_the_operation(build):
    passes = types(build(cases.options(sync_batch_norm=True))[1])
    assert "sync_batch_norm" in passes and "batch_norm" not in passes


def test_sync_batch_norm_leaves_a_layer_in_eval_mode_alone(build):
    model = cases.mlp(nn.BatchNorm1D(8), nn.BatchNorm1D(8))
    model[2].eval()
    found = types(build(cases.options(sync_batch_norm=True), model=model)[1])
    norms = [kind for kind in found if "batch_norm" in kind]
    assert norms == ["sync_batch_norm", "batch_norm", "batch_norm_grad", "sync_batch_norm_grad"]


def test_why_the_ring_options_are_refused(build):
    rings = cases.options(nccl_comm_num=2, use_hierarchical_allreduce=True)
    rings.hierarchical_allreduce_inter_nranks = 2
    asked = list(map(types, build(rings, resolved=True)))
    meta_optimizers._nccl_started = False
    assert asked == list(map(types, build()))


def test_why_dgc_is_refused(build):
    model = nn.Sequential(nn.Linear(5, 4096), nn.Linear(4096, 3))
    dgc = cases.options(dgc=True, fuse_all_reduce_ops=False)
    _, passes, update = build(dgc, resolved=True, model=model)
    (compress,) = (op for op in passes + update if op.type == "dgc")
    sent = {name for op in passes + update if op.type.startswith("c_") for name in op.input("X")}
    assert compress.input("Grad")[0] in sent and compress.output("EncodeGrad")[0] not in sent
