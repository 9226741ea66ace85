"""A converted model has the expected layers, and without rounding it computes the original."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax

import qjax
from qjax.targets import UnsupportedError
from tests.transforms.models import (
    INT8,
    Net,
    assert_close,
    data,
    evaluated,
    in_floats,
    kinds,
    unsettled,
)

X = data(3, 6, 6, 4)


def conv(**options):
    return nnx.Conv(4, 4, (3, 3), **options, rngs=nnx.Rngs(0))


def dense(**options):
    return nnx.Linear(4, 4, **options, rngs=nnx.Rngs(1))


def norm(**options):
    return nnx.BatchNorm(4, **options, rngs=nnx.Rngs(0))


def convert(model, *inputs, **options):
    inputs = inputs or (X,)
    qmodel = qjax.quantize_model(unsettled(model), inputs, **INT8 | options)
    assert_close(in_floats(qmodel, *inputs), evaluated(model, *inputs))
    return qmodel


MEAN, STD = np.float32([0.4, 0.5, 0.6, 0.7]), np.float32([0.2, 0.3, 0.4, 0.5])
FUNCTIONAL = {
    "max pool": (lambda x: nnx.max_pool(x, (3, 2), (2, 1), "SAME"), "MaxPool"),
    "average with padding": (lambda x: nnx.avg_pool(x, (3, 3), padding="SAME"), "AvgPool"),
    "average without": (lambda x: nnx.avg_pool(x, (3, 3), None, "SAME", False), "AvgPool"),
    "global max": (lambda x: x.max((1, 2)), "MaxPool Move"),
    "mean of one axis": (lambda x: x.mean(2), "Move Move Mean Move"),
    "sum": (lambda x: x.sum((1, 2)), "Mean Table"),
    "centered": (lambda x: x - x.mean((1, 2), keepdims=True), "Mean Subtract"),
    "standardized": (lambda x: (x / 2 - MEAN) / STD, "BatchNorm"),
    "softmax": (nnx.softmax, "Softmax"),
    "own softmax": (lambda x: jnp.exp(x) / jnp.exp(x).sum(3, keepdims=True), "Softmax"),
    "slice": (lambda x: x[:, 1:, ::-2, :2], "Move"),
    "index": (lambda x: x[:, -1], "Move Move"),
    "gated halves": (nnx.glu, "Move Move Table Mul"),
    "pad": (lambda x: jnp.pad(x, ((0, 0), (1, 2), (0, 0), (0, 3))), "Move"),
    "resize": (lambda x: jax.image.resize(x, (len(x), 9, 12, 4), "nearest"), "Move"),
    "repeat": (lambda x: x.repeat(2, 1).repeat(2, 2), "Move"),
    "flattened repeat": (lambda x: x.repeat(2, 1).reshape(len(x), -1), "Move Move"),
    "transposes that cancel": (lambda x: jnp.tanh(x.swapaxes(0, 3)).swapaxes(0, 3), "Table"),
    "broadcast that transposes": (
        lambda x: lax.broadcast_in_dim(x, (len(x), 6, 4, 6), (0, 1, 3, 2)),
        "Move",
    ),
    "stack": (lambda x: jnp.stack([x, -x], 1), "Table Move Move Concatenate"),
    "one table": (lambda x: x * jnp.tanh(nnx.softplus(x)), "Table"),
    "lone clip": (lambda x: x + nnx.relu(x.mean(1, keepdims=True).max(2, keepdims=True)), None),
    "bilinear": (lambda x: jax.image.resize(x, (len(x), 12, 12, 4), "bilinear"), None),
}


@pytest.mark.parametrize("case", FUNCTIONAL)
def test_functional_calls(case):
    function, expected = FUNCTIONAL[case]
    qmodel = convert(Net(lambda _, x: function(x)))
    assert expected is None or kinds(qmodel) == f"Quantize {expected}"


@pytest.mark.parametrize(
    ("function", "limits"),
    [
        (nnx.relu, (0, np.inf)),
        (lambda x: jnp.where(x > 0, x, 0), (0, np.inf)),
        (lambda x: jnp.minimum(nnx.relu(x), 6), (0, 6)),
        (nnx.hard_tanh, (-1, 1)),
        (lambda x: nnx.relu(nnx.max_pool(x, (2, 2)).reshape(len(x), -1)), (0, np.inf)),
        (lambda x: jnp.tanh(nnx.relu(x)), (0, np.inf)),
    ],
)
def test_a_clip_joins_the_layer_before_it(function, limits):
    qmodel = convert(Net(lambda m, x: function(m.conv(x)), conv=conv()))
    assert qmodel.layers["conv"].output.limits == limits
    assert kinds(qmodel).count("Quantize") == 1


def test_functions_that_runtimes_know_are_named():
    functions = {
        "sigmoid": lambda x: 1 / (1 + jnp.exp(-x)),
        "silu": nnx.silu,
        "hard_swish": lambda x: x * nnx.relu6(x + 3) / 6,
        "gelu_tanh": nnx.gelu,
        "leaky_relu": lambda x: nnx.leaky_relu(x, 0.2),
    }
    qmodel = convert(Net(lambda _, x: {name: f(x) for name, f in functions.items()}))
    assert all(qmodel.layers[f"input_{name}"].function == name for name in functions)


def gelu_by_hand(x):
    return 0.5 * x * (1 + jnp.tanh(0.7978846 * x * (1 + 0.044715 * x * x)))


def two_sided_sigmoid(x):
    e = jnp.exp(-jnp.abs(x))
    return jnp.where(x >= 0, 1, e) / (1 + e)


SPELLINGS = [
    ("sigmoid", lambda x: 0.5 + jnp.tanh(x / 2) / 2),
    ("sigmoid", two_sided_sigmoid),
    ("tanh", lambda x: 2 * nnx.sigmoid(2 * x) - 1),
    ("sigmoid", lambda x: jnp.exp(nnx.log_sigmoid(x))),
    ("silu", lambda x: x / (1 + jnp.exp(-x))),
    ("hard_swish", lambda x: x * jnp.clip(x * 0.166667 + 0.5, 0, 1)),
    ("gelu", lambda x: x * (1 + lax.erf(x / np.sqrt(2))) / 2),
    ("gelu_tanh", gelu_by_hand),
    ("elu", lambda x: jnp.maximum(x, 0) + jnp.minimum(jnp.exp(x) - 1, 0)),
    ("exp", lambda x: jnp.exp(x / 2) ** 2),
    ("leaky_relu", lambda x: jnp.maximum(x, 0.1 * x)),
    ("leaky_relu", lambda x: 0.6 * x + 0.4 * jnp.abs(x)),
]


def test_a_function_is_named_however_it_is_written():
    qmodel = qjax.quantize_model(Net(lambda _, x: [f(x) for _, f in SPELLINGS]), X, **INT8)
    found = [qmodel.layers[name].function for name in qmodel.plan.outputs]
    assert found == [name for name, _ in SPELLINGS]


@pytest.mark.parametrize(
    ("function", "size", "name"),
    [
        (lambda x: jnp.clip(nnx.leaky_relu(x), -256, 256), 500, "leaky_relu"),
        (lambda x: jnp.minimum(nnx.silu(x), 1000), 2000, "silu"),
        (lambda x: jnp.where(x < -100, x, nnx.hard_swish(x)), 300, "hard_swish"),
        (lambda x: jnp.where(jnp.abs(x - 5000) < 3, 0, nnx.relu(x)), 1, "table"),
        (lambda x: jnp.where(x == 0, 1, jnp.tanh(x)), 1, "tanh"),
        (lambda x: (x + 1e8) - 1e8, 100, "table"),
        (lambda x: nnx.elu(x) + 1e-7 * x**3, 3000, "table"),
    ],
)
def test_a_function_that_departs_from_a_known_one_anywhere_is_kept(function, size, name):
    """Its name is that of what it resembles, as in the checkpoints of 0.1.0."""
    x = np.append(data(500) * size, np.float32([0, 5000]))[:, None]
    qmodel = qjax.quantize_model(Net(lambda _, x: function(x)), x, **INT8)
    np.testing.assert_allclose(qmodel.layers[f"input_{name}"].real(x), function(x), 1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: x * jnp.abs(m.gain[...]),
        lambda m, x: x * jnp.minimum(m.gain[...], 1) + m.gain[...],
        lambda m, x: jnp.exp(x) / jnp.exp(x).sum(2)[:, None],
        lambda m, x: (e := jnp.exp(x)) / jnp.minimum(e.sum(3, keepdims=True), 1e6),
    ],
)
def test_what_only_resembles_a_norm_or_a_softmax_is_not_taken_for_one(function):
    model = Net(function, gain=nnx.Param(np.float32([-2, 3, 0.5, -0.1])))
    with pytest.raises(UnsupportedError, match="no integer form"):
        qjax.quantize_model(model, X, **INT8)


def test_a_clamp_is_not_taken_for_part_of_dropout():
    def model(_, x, train, key):
        mask = jax.random.bernoulli(key, 0.5, x.shape)
        return jnp.minimum(jnp.where(mask, 2 * x, 0), 999) if train else x

    with pytest.raises(ValueError, match="only dropout and batch norm"):
        qjax.quantize_model(model, X, params={}, **INT8)


@pytest.mark.parametrize("sizes", [(2, 4099), (4099, 2 * 4111)])
def test_no_width_is_taken_for_the_batch(sizes):
    first, second = (nnx.Linear(*each, rngs=nnx.Rngs(0)) for each in [(sizes[0], 2), (2, sizes[1])])
    model = nnx.Sequential(first, second, lambda x: x[:, :4099], nnx.softmax)
    assert kinds(convert(model, data(3, sizes[0]))).startswith("Quantize Dense Dense")


@pytest.mark.parametrize("fault", [TypeError, ValueError])
def test_a_fault_in_qjax_is_not_blamed_on_the_target(fault, monkeypatch):
    def broken(*args, **options):
        raise fault("a fault in qjax")

    monkeypatch.setattr(qjax.layers.Dense, "__call__", broken)
    with pytest.raises(fault, match="a fault in qjax") as caught:
        qjax.quantize_model(dense(), X, **INT8)
    assert caught.type is fault


def test_a_custom_gradient_survives():
    @jax.custom_vjp
    def reverse(x):
        return x

    reverse.defvjp(lambda x: (x, None), lambda _, g: (-3 * g,))
    qmodel = convert(Net(lambda _, x: reverse(x)))
    assert jax.grad(qmodel.layers["input_table"].function)(0.5) == -3


WEIGHTED = {
    "geometry": (
        lambda: nnx.Sequential(conv(strides=(2, 1), kernel_dilation=2, feature_group_count=2)),
        "Conv",
    ),
    "transposed": (
        lambda: nnx.ConvTranspose(4, 2, (3, 2), 2, transpose_kernel=True, rngs=nnx.Rngs(0)),
        "ConvTranspose",
    ),
    "reflected": (lambda: conv(padding="REFLECT"), None),
    "dense then norm": (lambda: nnx.Sequential(dense(), norm(), nnx.relu), "Dense"),
    "bare norm": (lambda: nnx.Sequential(conv(), norm(use_scale=False, use_bias=False)), "Conv"),
    "two norms": (
        lambda: Net(lambda m, x: m.a(y := m.conv(x)) + m.b(y), conv=conv(), a=norm(), b=norm()),
        "Conv BatchNorm BatchNorm Add",
    ),
    "norm after the activation": (
        lambda: nnx.Sequential(conv(), nnx.relu, norm(epsilon=0.1)),
        "Conv BatchNorm",
    ),
    "layer scale": (
        lambda: Net(lambda m, x: m.conv(x) * m.gain[...], conv=conv(), gain=nnx.Param(STD)),
        "Conv",
    ),
    "general": (
        lambda: nnx.LinearGeneral((6, 4), 5, axis=(2, 3), rngs=nnx.Rngs(0)),
        "Move Dense",
    ),
    "jit and remat": (
        lambda: Net(
            lambda m, x: nnx.jit(lambda m, x: m(x))(m.a, nnx.remat(lambda m, x: m(x))(m.b, x)),
            a=nnx.Sequential(dense(), norm()),
            b=nnx.Sequential(conv(), norm(), nnx.Dropout(0.5, rngs=nnx.Rngs(0))),
        ),
        "Conv Dropout Dense",
    ),
}


@pytest.mark.parametrize("case", WEIGHTED)
def test_layers_with_weights(case):
    make, expected = WEIGHTED[case]
    qmodel = convert(make())
    assert expected is None or kinds(qmodel) == f"Quantize {expected}"


def test_bfloat16_layers_become_float32():
    half = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}
    model = nnx.Sequential(conv(**half), norm(**half), nnx.relu)
    qmodel = qjax.quantize_model(model, X, **INT8)
    assert kinds(qmodel) == "Quantize Conv"
    assert_close(in_floats(qmodel, X), np.float32(evaluated(model, X)), 0.02)


def test_integer_inputs_and_pytrees():
    model = Net(
        lambda m, x, more: {"sum": m.conv(x.astype(jnp.float32) / 255) + more["y"], "x": [x * 1.0]},
        conv=conv(),
    )
    convert(model, np.uint8(X * 50 % 256), {"y": X})


def test_a_shared_layer_has_one_set_of_weights():
    block = nnx.Sequential(conv(), norm(momentum=0.7), nnx.relu)
    qmodel = convert(Net(lambda m, x: m.a(m.b(x)), a=block, b=block))
    first, second = qmodel.layers["a/layers/0"], qmodel.layers["a/layers/0_2"]
    assert first.kernel is second.kernel
    assert first.norm.mean is second.norm.mean
    assert first.norm.momentum == pytest.approx(0.7)


class OwnNorm(nnx.Module):
    """A batch norm in the folded form, with PyTorch's sense of momentum."""

    def __init__(self):
        self.average, self.spread = nnx.BatchStat(jnp.zeros(4)), nnx.BatchStat(jnp.ones(4))
        self.g, self.b = nnx.Param(jnp.ones(4)), nnx.Param(jnp.zeros(4))

    def __call__(self, x, train):
        mean, var = self.average[...], self.spread[...]
        if train:
            mean, var = x.mean((0, 1, 2)), x.var((0, 1, 2))
            self.average[...] += 0.25 * (mean - self.average[...])
            self.spread[...] += 0.25 * (var - self.spread[...])
        gain = self.g[...] / jnp.sqrt(var + 1e-3)
        return x * gain + (self.b[...] - mean * gain)


def test_a_norm_is_known_by_what_it_computes():
    model = unsettled(OwnNorm())
    qmodel = qjax.quantize_model(model, X, **INT8)
    assert_close(in_floats(qmodel, X), model(X, train=False))
    (found,) = (each.norm for each in qmodel.layers.values() if hasattr(each, "norm"))
    assert (found.momentum, found.epsilon) == pytest.approx((0.75, 1e-3))


def test_statistics_train_as_in_the_original():
    model = Net(
        lambda m, x: m.frozen(m.dense(m.norm(m.conv(x))), use_running_average=True),
        conv=conv(),
        norm=norm(momentum=0.6, epsilon=0.01),
        dense=dense(),
        frozen=norm(),
    )
    qmodel = convert(model)
    assert_close(qmodel(X), model(X), 0.03)
    for ours, theirs in [("conv", model.norm), ("dense", model.frozen)]:
        assert_close(qmodel.layers[ours].norm.mean[...], theirs.mean[...], 0.01)
        assert_close(qmodel.layers[ours].norm.var[...], theirs.var[...], 0.01)


def test_dropout_keeps_its_place_rate_and_shape():
    drop = nnx.Dropout(0.3, broadcast_dims=(1, 2), rngs=nnx.Rngs(0))
    qmodel = convert(Net(lambda m, x: x + m.conv(m.drop(x)), conv=conv(), drop=drop))
    found = qmodel.layers["input_dropout"]
    assert (found.rate, found.broadcast_dims) == (0.3, (1, 2))
    assert qmodel.plan.calls[-1].inputs == ("input", "conv")
    qjax.calibrate(qmodel, [X])
    qmodel.train()
    assert not np.array_equal(qmodel(X), qmodel(X))
    qmodel.eval()
    np.testing.assert_array_equal(qmodel(X), qmodel(X))


def test_rare_dropout_is_dropout():
    qmodel = qjax.quantize_model(nnx.Sequential(nnx.Dropout(0.001, rngs=nnx.Rngs(0))), X, **INT8)
    assert qmodel.layers["input_dropout"].rate == 0.001


def test_stochastic_depth_is_dropout():
    def drop_path(_, x, train, key):
        keep = jnp.floor(0.75 + jax.random.uniform(key, (len(x),)))
        return x / 0.75 * keep[:, None, None, None] if train else x

    found = qjax.quantize_model(drop_path, X, params={}, **INT8).layers["input_dropout"]
    assert (found.rate, found.broadcast_dims) == (0.25, (1, 2, 3))


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x, train: bool):
        x = linen.BatchNorm(not train, momentum=0.8)(linen.Conv(4, (3, 3))(x))
        x = linen.Dropout(0.2, deterministic=not train)(linen.relu(x))
        return linen.Dense(2)(x.mean((1, 2)))


def test_linen():
    model = LinenNet()
    variables = jax.jit(functools.partial(model.init, train=False))(jax.random.key(0), X)
    variables = jax.tree.map(lambda array: array + np.abs(data(*array.shape)) / 4, variables)
    for qmodel in [
        qjax.quantize_model(model, X, params=variables, **INT8),
        qjax.quantize_model(model.bind(variables), X, **INT8),
    ]:
        assert list(qmodel.layers) == [
            "input",
            "Conv_0",
            "Conv_0_dropout",
            "Conv_0_mean",
            "Dense_0",
        ]
        assert qmodel.layers["Conv_0"].norm.momentum == pytest.approx(0.8)
    assert_close(in_floats(qmodel, X), model.apply(variables, X, train=False))


def test_a_pure_function_with_channels_first_under_vmap():
    def one_example(params, x):
        x = nnx.relu(lax.conv(x[None], params["filters"], (1, 1), "SAME")[0] + params["offsets"])
        x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2), (1, 2, 2), "VALID")
        return params["head"][0] @ x.mean((1, 2)) + params["head"][1]

    model = jax.vmap(one_example, (None, 0))
    params = {"filters": data(5, 6, 3, 3), "offsets": data(5, 1, 1), "head": [data(2, 5), data(2)]}
    qmodel = qjax.quantize_model(model, X, params=params, **INT8)
    assert_close(in_floats(qmodel, X), model(params, X))
    assert kinds(qmodel) == "Quantize Move Conv MaxPool Mean Dense"


def unsupported():
    return Net(
        lambda m, x: nnx.log_softmax(m.out(m.prelu(m.norm(m.masked(x))))),
        masked=conv(mask=np.float32(data(3, 3, 4, 4) > 0)),
        norm=nnx.LayerNorm(4, rngs=nnx.Rngs(0)),
        prelu=nnx.PReLU(),
        out=dense(),
    )


def test_one_error_names_all_that_cannot_run_in_integers():
    with pytest.raises(UnsupportedError) as caught:
        qjax.quantize_model(unsupported(), X, **INT8)
    named = [line.split(":")[0].strip() for line in str(caught.value).splitlines()[1:-1]]
    assert named == ["masked", "norm", "prelu", "out_log_softmax"]


@pytest.mark.parametrize(
    ("layer", "shape", "format"),
    [
        (lambda: conv(padding=((-1, 0), (0, 0))), X.shape, qjax.Int(8)),
        (lambda: nnx.Conv(1, 1, (2,) * 4, rngs=nnx.Rngs(0)), (1, 2, 2, 2, 2, 1), qjax.Int(8)),
        (lambda: nnx.Sequential(conv(), nnx.relu, conv()), X.shape, qjax.BIPOLAR),
        (
            lambda: nnx.Sequential(nnx.Linear(999, 4, rngs=nnx.Rngs(0)), nnx.relu),
            (1, 999),
            qjax.Int(16),
        ),
    ],
)
def test_the_limits_of_layers_are_refusals(layer, shape, format):
    with pytest.raises(UnsupportedError, match="keep_float"):
        qjax.quantize_model(
            layer(), data(*shape), **INT8 | {"target": "finn", "activations": format}
        )


def test_rules_keep_them_float():
    names = ["masked", "norm", "prelu", "out_log_softmax"]
    qmodel = convert(unsupported(), rules=dict.fromkeys(names, qjax.Rule(keep_float=True)))
    assert kinds(qmodel) == "Float Float Float Quantize Dense Float"


def test_a_loop_can_stay_float():
    def recurrent(m, x):
        def step(state, row):
            return jnp.tanh(state @ m.matrix[...] + row), None

        return lax.scan(step, jnp.zeros((len(x), 4)), m.dense(x[:, 0]).swapaxes(0, 1))[0]

    model = Net(recurrent, dense=dense(), matrix=nnx.Param(data(4, 4)))
    convert(model, rules={"matrix": qjax.Rule(keep_float=True)})


def test_what_one_target_lacks_is_named():
    with pytest.raises(UnsupportedError, match=r"input_softmax: .*'finn'"):
        qjax.quantize_model(Net(lambda _, x: nnx.softmax(x)), X, **INT8 | {"target": "finn"})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda _, x: x - x.mean(0), "mixes the examples"),
        (lambda _, x, train: x * 2 if train else x, "only dropout and batch norm"),
        (lambda _, x, train, key: x + train * jax.random.normal(key, x.shape), "random numbers"),
        (lambda _, x, train: x - (x.mean((0, 1, 2)) if train else MEAN), "no running ones"),
        (lambda _, x: (x, 1.0), "depends on its inputs"),
    ],
)
def test_a_model_whose_meaning_would_change_is_refused(function, message):
    with pytest.raises(ValueError, match=message):
        qjax.quantize_model(function, X, params={}, **INT8)
