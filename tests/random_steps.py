"""Random steps with axes. Each is a chain of moves, and each move keeps the batch as the first axis."""

import math
import warnings
from functools import partial

import torch
from torch import distributions, linalg, nn
from torch.nn import functional

SIZES = [1, 2, 3, 4, 5, 8, 16, 19, 35]
MOST_NUMBERS = 1500  # in one sequence's part of a value


class RandomStep(nn.Module):
    """`random` is a `random.Random`. The step reads its state and input, and folds the chain's end back in."""

    def __init__(self, random, batch, moves=5, kinds=None):
        super().__init__()
        self.weights, self.batch = nn.ParameterList(), batch
        self.shape = tuple(random.sample(SIZES[:7], random.randint(0, 3)))
        self.chain, value = [], torch.zeros(batch, *self.shape)
        while len(self.chain) < moves:
            if value.dim() == 1:
                self.chain.append(lambda v: v[:, None])
                value = value[:, None]
            move = random.choice(kinds or MOVES)(
                random, value.shape, random.randrange(1, value.dim()), self._weight
            )
            if (result := move(value))[0].numel() <= MOST_NUMBERS and result.dim() <= 5:
                self.chain.append(move)
                value = result.detach()

    def _weight(self, *shape):
        self.weights.append(nn.Parameter(torch.randn(shape) / 2))
        return self.weights[-1]

    def forward(self, state, x):
        values = [state * x]
        for move in self.chain:
            values.append(move(values[-1]))
        row, size = values[-1].reshape(len(state), -1), math.prod(self.shape)
        fitted = row.repeat(1, -(-size // row.shape[1]))[:, :size].view(state.shape)
        return 0.5 * state + fitted.tanh(), (values[-1], values[len(values) // 2])

    def example(self, steps):
        return torch.randn(self.batch, *self.shape), torch.randn(steps, self.batch, *self.shape)


class StepWithOtherStates(RandomStep):
    """Beside its floats, the state may have a count, a flag that could end the loop, and a complex number."""

    def __init__(self, random, batch, moves=5):
        super().__init__(random, batch, moves, ALL_MOVES)
        self.others = random.sample(["count", "flag", "wave"], random.randint(0, 3))

    def forward(self, states, x):
        new = dict(states)
        new["h"], ys = super().forward(states["h"], x)
        lead = new["h"].reshape(self.batch, -1)[:, 0]
        if "count" in new:
            new["count"] = (states["count"] * 3 - (lead > 0.1).long()) % 11
            ys += (lead * (new["count"] // 2),)
        if "flag" in new:
            new["flag"] = states["flag"] ^ (lead < -0.1)
            ys += torch.where(new["flag"], lead, lead.cos()), new["flag"].all()
        if "wave" in new:
            new["wave"] = states["wave"].conj() * (0.3 + 0.6j) + lead
            ys += (new["wave"].imag * lead,)
        return new, ys

    def example(self, steps):
        (h, xs), count = super().example(steps), torch.randint(-9, 9, (self.batch,))
        others = {"count": count, "flag": count > 0, "wave": torch.randn(self.batch, dtype=torch.complex64)}
        return {"h": h} | {name: others[name] for name in self.others}, xs


def rearrange(random, shape, axis, weight):
    order = [0, *random.sample(range(1, len(shape)), len(shape) - 1)]
    factor = random.choice([n for n in range(1, shape[axis] + 1) if shape[axis] % n == 0])
    return random.choice(
        [
            lambda v: v.permute(order),
            lambda v: v.permute(order).flatten(1),
            lambda v: v.unflatten(axis, (factor, -1)),
            lambda v: v.unflatten(axis, (factor, -1)).transpose(axis, -1).sin(),
            lambda v: v.unsqueeze(axis).expand(*shape[:axis], 3, *shape[axis:]),
            lambda v: v.transpose(0, axis).contiguous().cos().transpose(0, axis),
            lambda v: v.flatten(0, 1).tanh().view(shape),
            lambda v: v.flip(axis) + v,
        ]
    )


def cut_and_join(random, shape, axis, weight):
    start, stride = random.randrange(shape[axis]), random.randint(1, 3)
    return random.choice(
        [
            lambda v: v[(slice(None),) * axis + (slice(start, None, stride),)],
            lambda v: v.select(axis, start),
            lambda v: v.roll(start - 2, axis) * v,
            lambda v: torch.cat([v.sin(), v.narrow(axis, start, 1), v], axis),
            lambda v: torch.stack([v, v * v], axis + start % 2),
            lambda v: torch.cat([part.cos() for part in reversed(v.chunk(3, axis))], axis),
            lambda v: functional.pad(v, (stride, start), value=0.5),
            lambda v: functional.glu(torch.cat([v, -v], axis), axis),
        ]
    )


def along_an_axis(random, shape, axis, weight):
    keep, axes = random.random() < 0.5, sorted({axis, random.randrange(1, len(shape))})
    return random.choice(
        [
            lambda v: v.sum(axes, keep).tanh(),
            lambda v: v - v.mean(axes, True) / 2,
            lambda v: v.amax(axes, keep),
            lambda v: v * v.amin(axis, True),
            lambda v: v.max(axis, keep).values,
            lambda v: v.logsumexp(axes, keep),
            lambda v: v.softmax(axis),
            lambda v: v.log_softmax(axis),
            lambda v: v.cumsum(axis).sin(),
            lambda v: (v.square() + 1).norm(2, axes, keep),
            lambda v: v.var(axes, correction=0, keepdim=keep),
            lambda v: functional.layer_norm(v, shape[axis:], eps=0.1),
            lambda v: (
                functional.group_norm(v, math.gcd(shape[1], 2), eps=0.1) if v.dim() > 2 < v[0].numel() else v
            ),
        ]
    )


def with_weights(random, shape, axis, weight):
    kind, size = random.randrange(6), random.choice(SIZES)
    if kind < 2:
        sizes = [random.choice([1, n]) for n in shape[1:]]
        gain = weight(shape[0], *sizes) if kind else weight(*sizes[axis - 1 :])
        return lambda v: v * gain + gain
    if kind == 2:
        matrix, bias = weight(size, shape[-1]), weight(size)
        return lambda v: functional.linear(v, matrix, bias).tanh()
    if kind == 3:
        matrix = weight(size, shape[axis])
        return lambda v: (matrix @ v.movedim(axis, -1)[..., None])[..., 0].tanh()
    if kind == 4 and len(shape) == 3:
        blocks = weight(*shape[1:], size)
        return lambda v: torch.einsum("bhi,hij->bhj", v, blocks).tanh()
    memory = weight(shape[0], shape[-1], size)
    return lambda v: torch.bmm(v.reshape(shape[0], -1, shape[-1]), memory).tanh()


def with_itself(random, shape, axis, weight):
    return random.choice(
        [
            lambda v: v[..., None] * v.sin()[..., None, :],
            lambda v: torch.einsum("...i,...j->...ji", v, v.cos()),
            lambda v: torch.einsum("...i,...i->...", v, v.sin()).tanh(),
            lambda v: (v @ v.cos().mT if v.dim() > 2 else v).tanh(),
            lambda v: (v.mT @ v.sin() if v.dim() > 2 else v).tanh(),
            lambda v: (v.square() + 0.5) ** v.mean(axis, True).tanh(),
        ]
    )


def choose(random, shape, axis, weight):
    size, table = shape[axis], weight(shape[axis], random.choice(SIZES[:5]))
    # The slope parts ties, which two precisions could break differently.
    slope = torch.arange(size).view(-1, *[1] * (len(shape) - axis - 1)) / 7

    order = torch.tensor(random.choices(range(size), k=3))

    def index(v):
        return (v + slope).argmax(axis, True)

    return random.choice(
        [
            lambda v: v.sin().gather(axis, (index(v) * 5 + 3) % size),
            lambda v: v.scatter(axis, index(v), v.mean(axis, True)),
            lambda v: v.scatter_add(axis, size - 1 - index(v), v.narrow(axis, 0, 1)),
            lambda v: v * functional.one_hot(index(v).squeeze(axis), size).movedim(-1, axis),
            lambda v: functional.embedding(index(v).squeeze(axis), table) * v.sum(axis)[..., None].cos(),
            lambda v: table[-index(v)] + v.amax(axis, True)[..., None],
            lambda v: (v + slope).topk(min(2, size), axis).values,
            lambda v: v * (v + slope).min(axis, True).indices,
            lambda v: v * (v + slope).argmin(axis, True).fmod(3),
            lambda v: v * torch.div(index(v) - 2, 3, rounding_mode="floor"),
            lambda v: v.index_select(axis, order),
        ]
    )


def write_a_part(random, shape, axis, weight):
    part = (slice(None),) * axis + (random.choice([-1, slice(0, None, 2), slice(shape[axis] // 2, None)]),)

    def by_place(v):
        changed = v.sin()
        changed[part] *= v[part]
        return changed

    def by_mask(v):
        changed = v * 2
        changed[v > 0.37] -= v[v > 0.37].sqrt()
        return changed

    def into_zeros(v):
        changed = torch.zeros_like(v)
        changed[part] = v[part].cos()
        return changed + v

    def by_index(v):
        changed = v.flatten(1).sin()
        changed[rows, (changed + torch.arange(changed.shape[1]) / 7).argmax(1)] = v.flatten(1).mean(1)
        return changed

    rows = torch.arange(shape[0])
    return random.choice([by_place, by_mask, into_zeros, by_index])


def solve(random, shape, axis, weight):
    size, kind = min(shape[axis], 5), random.randrange(7)

    def move(v):
        u = v.movedim(axis, -1)[..., :size].tanh()
        symmetric = u[..., None] * u[..., None, :] + torch.eye(size)
        if kind == 0:
            return symmetric.roll(1, -1).inverse().sum(-1)
        if kind == 1:
            return linalg.solve(symmetric.flip(-2), u.cos()[..., None])[..., 0]
        if kind == 2:
            return symmetric.logdet() + symmetric.roll(1, -2).det()
        if kind == 5:
            return linalg.slogdet(
                symmetric.triu(1) + torch.diag_embed(u - 2) + symmetric.tril(-1) / 9
            ).logabsdet
        factor = linalg.cholesky(symmetric)
        if kind == 6:
            return torch.cholesky_solve(u.sin()[..., None], factor)[..., 0]
        return (
            factor.sum(-2)
            if kind == 3
            else linalg.solve_triangular(factor, u[..., None], upper=False)[..., 0]
        )

    return move


def rewritten(random, shape, axis, weight):
    matrix, filters, slopes = weight(2, shape[-1], 3), weight(2, shape[1], 3), weight(shape[1])
    normal, gamma, student = distributions.Normal, distributions.Gamma, distributions.StudentT
    return random.choice(
        [
            lambda v: (torch.complex(v, v.cos()) @ torch.complex(*matrix)).imag.tanh(),
            lambda v: ((1j * v).exp() / (v.sin() + 2j) + 3).abs(),
            lambda v: functional.conv1d(v.reshape(*shape[:2], -1)[..., :9], filters, padding=1).tanh(),
            lambda v: functional.prelu(v, slopes),
            lambda v: v.cos().cumprod(axis) + v.sin().prod(axis, True),
            lambda v: torch.atan2(v, v.cos() + 2) + (v.tanh() * 9 % 2 * math.pi).sin(),
            lambda v: gamma(v.sigmoid() * 9 + 1, 2.0).log_prob(v.cos() + 2),
            lambda v: distributions.kl_divergence(normal(v, v.cos() + 2), normal(v.sin(), 1.5)).tanh(),
            lambda v: student(v.sigmoid() * 9 + 1, v.sin(), v.cos() + 2).log_prob(v.tanh()),
            lambda v: (v.cos() * 4 + 5).digamma(),
        ]
    )


def through_a_layer(random, shape, axis, weight):
    filters, (mean, spread, gain, bias) = weight(2, 1, 3, 2), (weight(shape[1]) for _ in range(4))
    matrix, layout = torch.randn(3, shape[-1]).relu(), random.choice([torch.sparse_coo, torch.sparse_csr])
    with warnings.catch_warnings(action="ignore"):  # PyTorch calls one of the layouts a beta.
        sparse = {
            dtype: matrix.to(dtype).to_sparse(layout=layout) for dtype in (torch.float32, torch.float64)
        }
    return random.choice(
        [
            lambda v: functional.conv2d(
                v.reshape(shape[0], 1, shape[1], -1)[..., :6, :6], filters, padding=1
            ).tanh(),
            lambda v: functional.batch_norm(v, mean.detach(), spread.detach().exp(), gain, bias),
            lambda v: torch.sparse.mm(sparse[v.dtype], v.reshape(shape[0], -1, shape[-1]).mean(1).T).T.tanh(),
        ]
    )


def take_a_loss(random, shape, axis, weight):
    shares = torch.rand(shape[-1]) + 0.5

    def of_classes(loss, v, reduction):
        scores = v.reshape(shape[0], -1, shape[-1]).mean(1)
        target = (scores.cos() + torch.arange(shape[-1]) / 7).argmax(1)
        return loss(scores, target, shares.to(v.dtype), ignore_index=1, reduction=reduction)

    loss = random.choice(
        [
            partial(of_classes, functional.cross_entropy),
            partial(of_classes, functional.nll_loss),
            lambda v, **how: functional.mse_loss(v.tanh(), v.cos(), **how),
            lambda v, **how: functional.l1_loss(v, v.cos(), **how),
            lambda v, **how: functional.huber_loss(v, v.cos(), delta=0.7, **how),
            lambda v, **how: functional.smooth_l1_loss(v, v.cos(), beta=0.7, **how),
            lambda v, **how: functional.binary_cross_entropy(v.sin().sigmoid(), v.sigmoid(), **how),
            lambda v, **how: functional.binary_cross_entropy_with_logits(v, v.sigmoid(), **how),
        ]
    )
    return partial(loss, reduction="none")


def sample(random, shape, axis, weight):
    def scored(distribution):
        value = distribution.sample()
        return (distribution.log_prob(value) + distribution.entropy() * value).tanh()

    return random.choice(
        [
            lambda v: distributions.Normal(v, v.cos() + 2).rsample().tanh(),
            lambda v: scored(distributions.Normal(v.sin(), v.cos() + 2)),
            lambda v: scored(distributions.Bernoulli(logits=v.sin())),
            lambda v: scored(distributions.Categorical(logits=v.movedim(axis, -1).sin())),
            lambda v: v.flatten(1).gather(1, torch.multinomial(v.flatten(1).cos() + 2, 1)),
            lambda v: v * torch.rand_like(v) + functional.dropout(v.cos(), 0.3),
        ]
    )


MOVES = [rearrange, cut_and_join, along_an_axis, with_weights, with_itself]
ALL_MOVES = [*MOVES, choose, write_a_part, solve, rewritten, through_a_layer, take_a_loss, sample]
