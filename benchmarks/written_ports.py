"""These are eleven of `written_loops`, ported to `bt.scan` by hand. Each takes the module and then its inputs."""

import torch
import torch.nn.functional as F
from written_loops import Spike

import backthrough as bt


def mamba(m, u, z):
    dt, B, C = m.x_proj(u).split(m.sizes, dim=1)
    dt, A = F.softplus(m.dt_proj(dt)), -m.A_log.exp()
    decay = torch.exp(dt[..., None] * A[:, None, :])
    drive = (dt * u)[..., None] * B.transpose(1, 2)[:, None]

    def step(h, x):
        h = x[0] * h + x[1]
        return h, torch.einsum("bcn,bn->bc", h, x[2])

    _, ys = bt.scan(step, u.new_zeros(*u.shape[:2], A.size(1)), [x.movedim(2, 0) for x in (decay, drive, C)])
    return (ys.movedim(0, -1) + m.D[:, None] * u) * F.silu(z)


def rwkv(m, x):
    w, x = -torch.exp(m.time_decay), x.transpose(0, 1)

    def step(state, pair):
        (num, den, top), (k, v, r) = state, m.project(*pair)
        peak = torch.maximum(top, m.time_first + k)
        old, new = torch.exp(top - peak), torch.exp(m.time_first + k - peak)
        out = r * (old * num + new * v) / (old * den + new)
        peak = torch.maximum(top + w, k)
        old, new = torch.exp(top + w - peak), torch.exp(k - peak)
        return (old * num + new * v, old * den + new, peak), out

    zero = torch.zeros(x.shape[1:])
    _, out = bt.scan(step, (zero, zero, zero - 1e30), (x, torch.cat([zero[None], x[:-1]])))
    return m.output(out.transpose(0, 1))


def mlstm(m, x):
    (B, S, _), H, D = x.shape, m.heads, m.head_dim
    q, k, v = m.qkv(x).view(B, S, 3, H, D).permute(2, 1, 0, 3, 4)
    gates = m.igate(x).transpose(0, 1), m.fgate(x).transpose(0, 1)
    state = x.new_zeros(B, H, D, D), x.new_zeros(B, H, D), x.new_zeros(B, H)
    _, hs = bt.scan(lambda state, x: m.step(state, *x)[::-1], state, (q, k, v, *gates))
    return torch.sigmoid(m.ogate(x)) * hs.transpose(0, 1).reshape(B, S, H * D)


def spiking(m, spikes):
    def fire(lif, mem, current):
        mem = lif.beta * mem + current
        spike = Spike.apply(mem - lif.threshold, 10.0)
        return spike, mem - spike.detach() * lif.threshold

    def step(mems, x):
        hidden, first = fire(m.lif1, mems[0], m.fc1(x))
        out, second = fire(m.lif2, mems[1], m.fc2(hidden))
        return (first, second), (out, second)

    return bt.scan(
        step, tuple(torch.zeros(spikes.size(1), fc.out_features) for fc in (m.fc1, m.fc2)), spikes
    )[1]


def ltc(m, x, elapsed):
    def step(v, given):
        v = m.solve(given[0], v, given[1])
        return v, v

    v, sequence = bt.scan(step, torch.zeros(x.size(0), m.units), (x.transpose(0, 1), elapsed.T[..., None]))
    return sequence.transpose(0, 1), v


def crf(m, emissions, tags, mask):
    rows, first = torch.arange(tags.size(1)), m.start + emissions[0]

    def step(state, x):
        (alpha, gold), (emission, before, tag, live) = state, x
        paths = alpha.unsqueeze(2) + m.transitions + emission.unsqueeze(1)
        alpha = torch.where(live.unsqueeze(1), torch.logsumexp(paths, dim=1), alpha)
        return (alpha, gold + (m.transitions[before, tag] + emission[rows, tag]) * live), None

    (alpha, gold), _ = bt.scan(
        step, (first, first[rows, tags[0]]), (emissions[1:], tags[:-1], tags[1:], mask[1:])
    )
    return torch.logsumexp(alpha + m.stop, dim=1) - gold - m.stop[tags[mask.sum(0) - 1, rows]]


def rk4(m, y0, times):
    def step(y, span):
        start, end = span
        h = end - start
        k1 = m.field(start, y)
        k2 = m.field(start + h / 2, y + h / 2 * k1)
        k3 = m.field(start + h / 2, y + h / 2 * k2)
        k4 = m.field(end, y + h * k3)
        y = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return y, y

    return torch.cat([y0[None], bt.scan(step, y0, (times[:-1], times[1:]))[1]])


def hbv(m, forcing):
    p = {
        name: lo + (hi - lo) * r
        for (name, (lo, hi)), r in zip(m.bounds.items(), m.raw.sigmoid(), strict=True)
    }

    def step(stores, weather):
        (snow, soil, upper, lower), (rain, temperature, pet) = stores, weather
        liquid = rain.masked_fill(temperature < p["TT"], 0)
        snow = snow + rain - liquid
        melt = p["CFMAX"] * (temperature - p["TT"])
        melt = melt.masked_fill(melt < 0, 0)
        melt = torch.where(melt > snow, snow, melt)
        recharge = (liquid + melt) * ((soil / p["FC"]) ** p["BETA"]).clamp(max=1.0)
        soil = soil + liquid + melt - recharge
        evaporation = torch.min(pet * (soil / (p["LP"] * p["FC"])).clamp(max=1.0), soil)
        upper = upper + recharge
        percolation = torch.min(upper, p["PERC"])
        upper, lower = upper - percolation, lower + percolation
        q0 = p["K0"] * torch.relu(upper - p["UZL"])
        q1, q2 = p["K1"] * (upper - q0), p["K2"] * lower
        stores = snow - melt, torch.clamp(soil - evaporation, min=1e-4), upper - q0 - q1, lower - q2
        return stores, (q0 + q1 + q2, evaporation, stores[0])

    zero = torch.zeros(forcing.size(1))
    return bt.scan(step, (zero, 0.5 * p["FC"], zero, zero + 1), forcing.unbind(2))[1]


def recurrent_ppo(m, observations, dones, h, c):
    def step(memory, x):
        alive = (1.0 - x[1])[:, None]
        memory = torch.lstm_cell(x[0], [alive * part for part in memory], *m.lstm.all_weights[0])
        return memory, memory[0]

    (h, c), features = bt.scan(step, (h[0], c[0]), (m.torso(observations), dones))
    return m.actor(features).log_softmax(-1), m.critic(features).squeeze(-1), h[None], c[None]


def compressor(m, audio):
    attack = torch.exp(-1000 / (m.sample_rate * m.attack_ms))
    release = torch.exp(-1000 / (m.sample_rate * m.release_ms))

    def step(state, level):
        kept = torch.where(level > state, attack, release)
        state = kept * state + (1 - kept) * level
        return state, state

    _, envelope = bt.scan(step, audio.new_zeros(()), audio.abs())
    over = torch.relu(20 * torch.log10(envelope + 1e-5) - m.threshold_db)
    return audio * 10 ** (over * (1 / m.ratio - 1) / 20)


def mc_lstm(m, mass, auxiliary):
    def step(stored, x):
        outflow, stored = m._step(*x, stored)
        return stored, (outflow, stored)

    _, (outflows, stores) = bt.scan(step, mass.new_zeros(mass.shape[1], m.cells), (mass, auxiliary))
    return outflows[..., 1:].sum(-1), stores


PORTS = {
    port.__name__: port
    for port in (mamba, rwkv, mlstm, spiking, ltc, crf, rk4, hbv, recurrent_ppo, compressor, mc_lstm)
}
