"""Time five of the written loops under `bt.accelerate`, beside ports to JAX's jitted `scan`.

    pip install ".[studies]"
    python benchmarks/accelerated_jax.py

A port takes the module's weights and inputs, and must give its outputs and gradients. Run it with nothing else on the
machine.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch
from accelerated import DECODERS, plain_and_fast
from jax.lax import scan
from jax.nn import relu, sigmoid, silu, softplus
from timing import against, header, race, row
from written_loops import LOOPS


def mamba(module, p, u, z):
    def convolved(name, x):
        return jnp.einsum("oc,bct->bot", p[f"{name}.weight"][..., 0], x)

    dt, b, c = jnp.split(convolved("x_proj", u), np.cumsum(module.sizes[:-1]), 1)
    dt, a = softplus(convolved("dt_proj", dt) + p["dt_proj.bias"][:, None]), -jnp.exp(p["A_log"])

    # Making the decay and the drive in the step is faster than storing them for all steps, as the loop does.
    def step(h, frames):
        dt, u, b, c = frames
        h = jnp.exp(dt[..., None] * a) * h + (dt * u)[..., None] * b[:, None]
        return h, jnp.einsum("bcn,bn->bc", h, c)

    _, ys = scan(step, jnp.zeros((len(u), *a.shape)), [jnp.moveaxis(each, -1, 0) for each in (dt, u, b, c)])
    return ((jnp.moveaxis(ys, 0, -1) + p["D"][:, None] * u) * silu(z),)


def ltc(module, p, x, elapsed):
    def conductances(pre, name):
        w, mu, sigma, reversal = (p[f"{name}.{part}"] for part in ("w", "mu", "sigma", "reversal"))
        g = softplus(w) * sigmoid(sigma * (pre[..., None] - mu))
        return (g * reversal).sum(1), g.sum(1)

    def step(v, frames):
        drive_in, g_in = conductances(frames[0], "sensory")
        inertia, leak = (
            softplus(p["capacitance"]) / (frames[1][:, None] / module.unfolds),
            softplus(p["leak"]),
        )
        for _ in range(module.unfolds):
            drive, g = conductances(v, "inter")
            v = (inertia * v + leak * p["v_leak"] + drive + drive_in) / (inertia + leak + g + g_in)
        return v, v

    last, sequence = scan(step, jnp.zeros((len(x), module.units)), (x.swapaxes(0, 1), elapsed.T))
    return sequence.swapaxes(0, 1), last


def viterbi(module, p, emissions):
    def forwards(score, emitted):
        paths = score[:, :, None] + p["transitions"]
        return paths.max(1) + emitted, paths.argmax(1)

    def backwards(tag, pointers):
        return jnp.take_along_axis(pointers, tag[:, None], 1)[:, 0], tag

    score, backpointers = scan(forwards, p["start"] + emissions[0], emissions[1:])
    first, rest = scan(backwards, score.argmax(1), backpointers, reverse=True)
    return jnp.concatenate([first[None], rest]), score.max(1)


def kalman(module, p, ys):
    a, h, q, r = p["A"], p["H"], jnp.diag(jnp.exp(p["log_q"])), jnp.diag(jnp.exp(p["log_r"]))
    batch, size = ys.shape[1], len(a)

    def step(state, y):
        mean, cov = state
        residual, s = (y - mean @ h.T)[..., None], h @ cov @ h.T + r
        inverse = jnp.linalg.inv(s)
        gain = cov @ h.T @ inverse
        shrink, distance = jnp.eye(size) - gain @ h, (residual.mT @ inverse @ residual).ravel()
        log_prob = -0.5 * (distance + jnp.linalg.slogdet(s)[1] + len(h) * np.log(2 * np.pi))
        mean, cov = mean + (gain @ residual)[..., 0], shrink @ cov @ shrink.mT + gain @ r @ gain.mT
        return (mean @ a.T, a @ cov @ a.T + q), (mean, log_prob)

    _, (means, log_probs) = scan(step, (jnp.zeros((batch, size)), jnp.tile(jnp.eye(size), (batch, 1, 1))), ys)
    return means, log_probs.mean(0)


def hbv(module, weights, forcing):
    shares = zip(module.bounds.items(), sigmoid(weights["raw"]), strict=True)
    p = {name: low + (high - low) * share for (name, (low, high)), share in shares}

    def day(stores, weather):
        (snow, soil, upper, lower), (rain, temperature, pet) = stores, weather.T
        liquid = jnp.where(temperature < p["TT"], 0, rain)
        snow = snow + rain - liquid
        melt = relu(p["CFMAX"] * (temperature - p["TT"]))
        melt = jnp.where(melt > snow, snow, melt)
        recharge = (liquid + melt) * jnp.minimum((soil / p["FC"]) ** p["BETA"], 1)
        soil = soil + liquid + melt - recharge
        evaporation = jnp.minimum(pet * jnp.minimum(soil / (p["LP"] * p["FC"]), 1), soil)
        percolation = jnp.minimum(upper + recharge, p["PERC"])
        upper, lower = upper + recharge - percolation, lower + percolation
        q0 = p["K0"] * relu(upper - p["UZL"])
        q1, q2 = p["K1"] * (upper - q0), p["K2"] * lower
        stores = snow - melt, jnp.maximum(soil - evaporation, 1e-4), upper - q0 - q1, lower - q2
        return stores, (q0 + q1 + q2, evaporation, snow - melt)

    empty = jnp.zeros(forcing.shape[1])
    return scan(day, (empty, 0.5 * p["FC"], empty, empty + 1), forcing)[1]


def jitted(port, module, inputs):
    """Return a function that gives the outputs and, in training, the gradients of the sum of their squares."""
    weights = {name: jnp.asarray(each.detach().numpy()) for name, each in module.named_parameters()}
    arrays = [jnp.asarray(each.numpy()) for each in inputs]

    def loss(*arguments):
        outputs = port(module, *arguments)
        return sum(jnp.square(each).sum() for each in outputs), outputs

    def trained(*arguments):
        gradients, outputs = jax.grad(loss, has_aux=True)(*arguments)
        return *outputs, *map(gradients.get, weights)

    function = jax.jit(trained if torch.is_grad_enabled() else partial(port, module))
    return lambda: jax.block_until_ready(function(weights, *arrays))


if __name__ == "__main__":
    print(f"PyTorch {torch.__version__} on {torch.get_num_threads()} threads, JAX {jax.__version__}\n")
    header("Loop", "Accelerated, ms", "JAX's `scan`")
    for port in mamba, ltc, viterbi, kalman, hbv:
        torch.manual_seed(0)
        module, inputs = LOOPS[port.__name__]()
        with torch.set_grad_enabled(port.__name__ not in DECODERS):
            (plain, fast), ported = plain_and_fast(module, inputs), jitted(port, module, inputs)
            for written, *others in zip(plain(), fast(), ported(), strict=True):
                expected = written.detach().numpy()
                for found in others[0].detach(), others[1]:
                    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3 * abs(expected).max())
            ours, theirs = race(fast, ported)
        row(port.__name__, f"{ours:.3g}", against(theirs, ours))
