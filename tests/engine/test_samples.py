"""PyTorch's own samples of each operator that a step may use, also with infinities and NaNs among their values.

A sample may fall back, but must never give another result. BACKTHROUGH_SAMPLES=N takes N samples of each type.
"""

import os
import random
import warnings
from functools import cache, partial

import pytest
import torch
from interpreted import interpreted, through_the_state, with_gradients
from torch.utils._pytree import tree_flatten, tree_unflatten

COUNT = int(os.environ.get("BACKTHROUGH_SAMPLES", 0))
if not COUNT:
    pytest.skip("`make test-samples` runs these", allow_module_level=True)

OPERATORS = """
    __getitem__ __rpow__ __rsub__ abs add addcdiv addcmul addmm addmv all amax amin angle any argmax argmin atan atan2
    baddbmm bmm cat ceil cholesky_solve chunk clamp clamp_max clamp_min complex conj constant_pad_nd cos cosh cumprod
    cumsum diag_embed diagonal digamma div dot einsum eq erf exp exp2 expand expm1 fill flip floor floor_divide fmod
    gather ge gt imag index_select isfinite isinf isnan le lerp lgamma log log10 log1p log2 log_softmax logaddexp
    logdet logical_and logical_not logical_or logical_xor logsumexp lt masked_fill matmul max maximum mean min minimum
    mm mul mv nan_to_num ne neg permute polar pow prod real reciprocal remainder repeat reshape roll round rsqrt
    scatter scatter_add select select_scatter sigmoid sign sin sinh slice_scatter softmax split sqrt stack std sub sum
    tan tanh topk trace transpose tril triu trunc unbind unfold unsqueeze var var_mean view view_as_real where xlogy
    linalg.cholesky linalg.det linalg.inv linalg.slogdet linalg.solve linalg.solve_triangular linalg.vector_norm
"""
FUNCTIONAL = """
    batch_norm binary_cross_entropy binary_cross_entropy_with_logits conv1d conv2d cross_entropy elu embedding gelu glu
    group_norm hardsigmoid hardswish hardtanh huber_loss l1_loss layer_norm leaky_relu linear logsigmoid mish mse_loss
    nll_loss normalize one_hot prelu relu relu6 rms_norm selu silu smooth_l1_loss softplus softsign
"""
TYPES = torch.float32, torch.int64, torch.bool, torch.complex64
MOST_NUMBERS = 8000
# The order of PyTorch's arithmetic in these can turn an infinity into NaN, where we keep the infinity.
UNSETTLED_AT_INFINITY = "var_mean", "nn.functional.gelu", "nn.functional.group_norm"


@cache
def table():
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db


def as_function(info, sample):
    """Return the sample as a function of its tensors, and those."""
    leaves, form = tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [k for k, leaf in enumerate(leaves) if torch.is_tensor(leaf)]

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        x, args, kwargs = tree_unflatten([given.get(k, leaf) for k, leaf in enumerate(leaves)], form)
        return info.op(x, *args, **kwargs)

    return function, [leaves[k] for k in places]


def with_extremes(tensor, infinity):
    if not tensor.is_floating_point():
        return tensor
    extremes = torch.tensor([infinity, -infinity, torch.nan, 0])[torch.randint(4, tensor.shape)]
    return torch.where(torch.rand(tensor.shape) < 0.2, extremes.to(tensor.dtype), tensor)


def values(function, *tensors):
    with torch.no_grad():
        return tree_flatten(function(*tensors))[0], []


def compiles_to_itself(run, function, tensors):
    """Return whether the call compiled. If it did, it must have given PyTorch's results and finite gradients."""
    try:
        expected, slopes = run(function, *[each.clone() for each in tensors])
    except (RuntimeError, ValueError):  # An argument takes no gradient, or an extreme is refused.
        return run is with_gradients and compiles_to_itself(values, function, tensors)
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        found, our_slopes = run(partial(through_the_state, function), *[each.clone() for each in tensors])
    torch.testing.assert_close(found, expected, rtol=2e-4, atol=2e-4, equal_nan=True)
    if all(each.isfinite().all() for each in (*expected, *slopes)):
        for ours, theirs in zip(our_slopes, slopes, strict=True):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-4 * max(1, float(theirs.abs().max())))
    return not any("reference loop" in str(each.message) for each in told)


@pytest.mark.parametrize("name", OPERATORS.split() + [f"nn.functional.{name}" for name in FUNCTIONAL.split()])
def test_an_operator_gives_pytorchs_result_on_its_own_samples(name):
    compiled, infinity = 0, torch.nan if name in UNSETTLED_AT_INFINITY else torch.inf
    for info, dtype in ((info, dtype) for info in table() if info.name == name for dtype in TYPES):
        if not info.supports_dtype(dtype, "cpu"):
            continue
        torch.manual_seed(0)
        samples = [(sample, *as_function(info, sample)) for sample in info.sample_inputs("cpu", dtype)]
        samples = [s for s in samples if s[2] and all(0 < t.numel() <= MOST_NUMBERS for t in s[2])]
        count = COUNT if dtype is torch.float32 else -(-COUNT // 3)
        random.Random(0).shuffle(samples)
        for sample, function, tensors in samples[: 4 * count]:
            if name in ("lgamma", "digamma"):  # Only positive numbers compile.
                tensors = [(each * 1.0).abs() + 0.01 for each in tensors]
            try:
                with interpreted():
                    if not compiles_to_itself(with_gradients, function, tensors):
                        continue
                    if dtype is torch.float32:
                        compiles_to_itself(
                            values, function, [with_extremes(each, infinity) for each in tensors]
                        )
            except AssertionError as error:
                raise AssertionError(f"{sample.summary()}: {error}") from error
            compiled += 1
            if not (count := count - 1):
                break
    assert compiled
