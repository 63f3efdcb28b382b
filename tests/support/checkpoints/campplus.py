"""The tensors of CAM++, under 3D-Speaker's names."""

from tests.support.checkpoints.layouts import linear

# These are the arguments of 3D-Speaker's `CAMPPlus` that differ from its defaults. Its depths are fixed.
REAL = {"embedding_size": 192}
TINY = REAL | {"growth_rate": 2, "bn_size": 2, "init_channels": 8}


def shapes(embedding_size, growth_rate=32, bn_size=4, init_channels=128, depths=(12, 24, 16)):
    found = _conv2d("head.conv1", "head.bn1", 1, 3) | _conv2d("head.conv2", "head.bn2", 32, 3)
    for stage in ("head.layer1", "head.layer2"):
        found |= _conv2d(f"{stage}.0.shortcut.0", f"{stage}.0.shortcut.1", 32, 1)
        for block, n in ((0, 1), (0, 2), (1, 1), (1, 2)):
            found |= _conv2d(f"{stage}.{block}.conv{n}", f"{stage}.{block}.bn{n}", 32, 3)
    width, narrow = init_channels, bn_size * growth_rate
    found |= linear("xvector.tdnn.linear", width, 320, 5, bias=False)
    found |= _norm("xvector.tdnn.nonlinear.batchnorm", width)
    for block, depth in enumerate(depths, 1):
        for name in (f"xvector.block{block}.tdnnd{n + 1}" for n in range(depth)):
            found |= _norm(f"{name}.nonlinear1.batchnorm", width) | _norm(
                f"{name}.nonlinear2.batchnorm", narrow
            )
            found |= linear(f"{name}.linear1", narrow, width, 1, bias=False)
            found |= linear(f"{name}.cam_layer.linear_local", growth_rate, narrow, 3, bias=False)
            found |= linear(f"{name}.cam_layer.linear1", narrow // 2, narrow, 1)
            found |= linear(f"{name}.cam_layer.linear2", growth_rate, narrow // 2, 1)
            width += growth_rate
        found |= _norm(f"xvector.transit{block}.nonlinear.batchnorm", width)
        found |= linear(f"xvector.transit{block}.linear", width // 2, width, 1, bias=False)
        width //= 2
    found |= _norm("xvector.out_nonlinear.batchnorm", width)
    found |= linear("xvector.dense.linear", embedding_size, 2 * width, 1, bias=False)
    return found | _norm("xvector.dense.nonlinear.batchnorm", embedding_size, affine=False)


def _conv2d(name, norm, inputs, taps):
    return linear(name, 32, inputs, taps, taps, bias=False) | _norm(norm, 32)


def _norm(name, width, affine=True):
    parts = ("running_mean", "running_var", *(("weight", "bias") if affine else ()))
    return {f"{name}.{part}": (width,) for part in parts} | {f"{name}.num_batches_tracked": ()}
