"""Recurrent steps as their papers give them, each a module for `bt.scan` with an example (state, xs)."""

import torch
from torch import nn
from torch.nn import functional

B, T, I, H = 3, 6, 5, 12  # noqa: E741


def weights(*shape):
    return nn.Parameter(torch.randn(shape) / 2)


class LiquidTimeConstant(nn.Module):
    """Hasani et al. 2021: a synapse for each pair of neurons, and the fused Euler solver."""

    def __init__(self):
        super().__init__()
        self.sensory = nn.ParameterList(weights(I, H) for _ in range(4))
        self.inner = nn.ParameterList(weights(H, H) for _ in range(4))
        self.leak, self.rest, self.capacity = weights(H), weights(H), weights(H)

    def currents(self, v, w, mu, sigma, reversal):
        conductance = functional.softplus(w) * torch.sigmoid(sigma * (v.unsqueeze(-1) - mu))
        return (conductance * reversal).sum(1), conductance.sum(1)

    def forward(self, v, x):
        driven, opened = self.currents(x, *self.sensory)
        capacity, leak = functional.softplus(self.capacity) * 3, functional.softplus(self.leak)
        for _ in range(3):
            current, conductance = self.currents(v, *self.inner)
            v = (capacity * v + leak * self.rest + current + driven) / (
                capacity + leak + conductance + opened
            )
        return v, v

    def example(self):
        return torch.randn(B, H), torch.randn(T, B, I)


class ClosedFormContinuous(nn.Module):
    """Hasani et al. 2022, with the time that has passed as an input."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Linear(I + H, 20)
        self.g, self.h, self.a, self.b = (nn.Linear(20, H) for _ in range(4))

    def forward(self, h, x):
        shared = 1.7159 * torch.tanh(2 / 3 * self.backbone(torch.cat([x["value"], h], -1)))
        gate = torch.sigmoid(self.a(shared) * x["elapsed"].unsqueeze(1) + self.b(shared))
        h = self.g(shared).tanh() * (1 - gate) + gate * self.h(shared).tanh()
        return h, h

    def example(self):
        return torch.randn(B, H), {"value": torch.randn(T, B, I), "elapsed": torch.rand(T, B)}


class OrderedNeurons(nn.Module):
    """Shen et al. 2019: master gates from cumax, each over a chunk of three units."""

    def __init__(self):
        super().__init__()
        self.from_x, self.from_h = nn.Linear(I, 4 * H + 8), nn.Linear(H, 4 * H + 8, bias=False)

    def forward(self, state, x):
        h, c = state
        gates = self.from_x(x) + self.from_h(h)
        master_i, master_f = (part.softmax(-1).cumsum(-1)[:, :, None] for part in gates[:, :8].chunk(2, 1))
        master_i = 1 - master_i
        o, g, i, f = gates[:, 8:].view(-1, 16, 3).chunk(4, 1)
        both = master_f * master_i
        c = (f.sigmoid() * both + master_f - both) * c + (i.sigmoid() * both + master_i - both) * g.tanh()
        h = (o.sigmoid() * c.tanh()).view(-1, H)
        return (h, c), h

    def example(self):
        return (torch.randn(B, H), torch.randn(B, 4, 3)), torch.randn(T, B, I)


class MassConserving(nn.Module):
    """Hoedt et al. 2021: mass enters, moves between the cells and leaves, and none is lost."""

    def __init__(self):
        super().__init__()
        self.entering, self.moving, self.leaving = (nn.Linear(I + H, size) for size in (2 * H, H * H, H))

    def forward(self, c, x):
        mass, context = x
        features = torch.cat([context, c / (c.norm(1, dim=-1, keepdim=True) + 1e-5)], -1)
        entering = functional.normalize(self.entering(features).sigmoid().view(-1, 2, H), p=1, dim=-1)
        moving = self.moving(features).view(-1, H, H).softmax(-1)
        total = (mass.unsqueeze(1) @ entering + c.unsqueeze(1) @ moving).squeeze(1)
        leaving = self.leaving(features).sigmoid()
        return (1 - leaving) * total, leaving * total

    def example(self):
        return torch.rand(B, H), (torch.rand(T, B, 2), torch.randn(T, B, I))


class RealGatedLinear(nn.Module):
    """De et al. 2024, with block-diagonal gates."""

    def __init__(self):
        super().__init__()
        self.recurrence, self.admission, self.decay = weights(3, 4, 4), weights(3, 4, 4), weights(H)

    def forward(self, h, x):
        r, i = (
            torch.einsum("bhi,hij->bhj", x.view(-1, 3, 4), blocks).flatten(1).sigmoid()
            for blocks in (self.recurrence, self.admission)
        )
        a = self.decay.sigmoid() ** (8 * r)
        h = a * h + torch.sqrt(1 - a**2) * (i * x)
        return h, h

    def example(self):
        return torch.randn(B, H), torch.randn(T, B, H)


class LinearAttention(nn.Module):
    """Katharopoulos et al. 2020, equations 16 to 20."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(I, 3 * H)

    def forward(self, state, x):
        q, k, v = self.project(x).view(len(x), 3, 2, 6).unbind(1)
        q, k = functional.elu(q) + 1, functional.elu(k) + 1
        s, z = state["s"] + torch.einsum("nhd,nhm->nhdm", k, v), state["z"] + k
        y = torch.einsum("nhd,nhdm->nhm", q, s) / torch.einsum("nhd,nhd->nh", q, z).unsqueeze(-1)
        return {"s": s, "z": z}, y

    def example(self):
        return {"s": torch.randn(B, 2, 6, 6), "z": torch.rand(B, 2, 6)}, torch.randn(T, B, I)


class Spike(torch.autograd.Function):
    """A step forwards, and the slope of a fast sigmoid backwards (Zenke and Ganguli 2018)."""

    @staticmethod
    def forward(ctx, potential, sharpness):
        ctx.save_for_backward(potential)
        ctx.sharpness = sharpness
        spikes = torch.zeros_like(potential)
        spikes[potential > 0] = 1.0
        return spikes

    @staticmethod
    def backward(ctx, gradient):
        (potential,) = ctx.saved_tensors
        return gradient.clone() / (ctx.sharpness * potential.abs() + 1) ** 2, None


class LeakyIntegrateAndFire(nn.Module):
    """Neftci et al. 2019, with recurrent synapses and a reset by subtraction."""

    def __init__(self):
        super().__init__()
        self.from_x, self.from_spikes, self.beta = nn.Linear(I, H), nn.Linear(H, H), weights(H)

    def forward(self, state, x):
        current, potential = state
        spikes = Spike.apply(potential - 1, 5.0)
        potential = self.beta.sigmoid() * potential + current - spikes.detach()
        return (0.8 * current + self.from_x(x) + self.from_spikes(spikes), potential), spikes

    def example(self):
        return (torch.randn(B, H), torch.randn(B, H) + 1), torch.randn(T, B, I)


class Pendulum(nn.Module):
    """A damped pendulum under a torque, by semi-implicit Euler steps, with a length for each sequence."""

    def __init__(self):
        super().__init__()
        self.length, self.damping = nn.Parameter(1 + torch.rand(B)), nn.Parameter(torch.tensor(0.1))

    def forward(self, state, torque):
        angle, speed = state.unbind(-1)
        speed = speed + 0.1 * (torque - 9.81 / self.length * torch.sin(angle) - self.damping * speed)
        angle = angle + 0.1 * speed
        return torch.stack([angle, speed], -1), torch.stack([angle.sin(), -angle.cos()], -1)

    def example(self):
        return torch.randn(B, 2), torch.randn(T, B)


class AttendingDecoder(nn.Module):
    """Bahdanau et al. 2015, with teacher forcing, and a mask over the encoder's padding."""

    def __init__(self):
        super().__init__()
        self.memory, self.embed, self.cell = weights(B, 7, H), nn.Embedding(9, I), nn.GRUCell(I + H, H)
        self.key, self.query, self.score = nn.Linear(H, 8), nn.Linear(H, 8), nn.Linear(8, 1, bias=False)
        self.register_buffer("padding", torch.arange(7) >= torch.tensor([7, 2, 5])[:, None])

    def forward(self, h, token):
        scores = self.score(torch.tanh(self.key(self.memory) + self.query(h)[:, None])).squeeze(-1)
        attention = scores.masked_fill(self.padding, -torch.inf).softmax(-1)
        context = torch.bmm(attention[:, None], self.memory)[:, 0]
        h = self.cell(torch.cat([self.embed(token), context], -1), h)
        return h, (h, attention)

    def example(self):
        return torch.randn(B, H), torch.randint(9, (T, B))


class TorchCells(nn.Module):
    """PyTorch's three cells, one upon another."""

    def __init__(self):
        super().__init__()
        self.lstm, self.gru, self.rnn = nn.LSTMCell(I, H), nn.GRUCell(H, H), nn.RNNCell(H, H)

    def forward(self, state, x):
        lstm = self.lstm(x, state[0])
        gru = self.gru(lstm[0], state[1])
        rnn = self.rnn(gru, state[2])
        return (lstm, gru, rnn), rnn

    def example(self):
        h, c, gru, rnn = torch.randn(4, B, H)
        return ((h, c), gru, rnn), torch.randn(T, B, I)


class Zoneout(nn.Module):
    """Krueger et al. 2017: in training, each unit keeps its old value with some probability."""

    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(I, H)

    def forward(self, state, x):
        kept = [torch.empty_like(old).bernoulli_(rate) for old, rate in zip(state, (0.2, 0.5), strict=True)]
        new = self.cell(x, state)
        state = tuple(k * old + (1 - k) * fresh for k, old, fresh in zip(kept, state, new, strict=True))
        return state, (state[0], *kept)

    def example(self):
        return (torch.randn(B, H), torch.randn(B, H)), torch.randn(T, B, I)


STEPS = [
    LiquidTimeConstant,
    ClosedFormContinuous,
    OrderedNeurons,
    MassConserving,
    RealGatedLinear,
    LinearAttention,
    LeakyIntegrateAndFire,
    Pendulum,
    AttendingDecoder,
    TorchCells,
]
