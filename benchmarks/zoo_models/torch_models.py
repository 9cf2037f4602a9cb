"""Architectures in plain PyTorch. A model's `inputs(batch, a, b)` makes arguments for it."""

from __future__ import annotations

import torch
from torch import nn
from torch.nn import functional as F


def image(batch, a, b):
    return [torch.randn(batch, 3, 9 * a + 20, 9 * b + 20)]


def sequence(batch, a, b):
    return [torch.randn(batch, 5 * a - 4, 16)]


def ids(*shape):
    return torch.randint(1, 100, shape)


def conv(ins, outs, stride=1):
    return nn.Sequential(nn.Conv2d(ins, outs, 3, stride, 1), nn.BatchNorm2d(outs), nn.SiLU())


class UNet(nn.Module):
    field, inputs = "vision", staticmethod(image)

    def __init__(self):
        super().__init__()
        self.down, self.middle, self.up, self.head = (
            conv(3, 8),
            conv(8, 16),
            nn.ConvTranspose2d(16, 8, 2, 2),
            conv(16, 2),
        )

    def forward(self, x):
        skip = self.down(x)
        y = self.up(self.middle(F.max_pool2d(skip, 2)))
        rows, columns = skip.shape[2] - y.shape[2], skip.shape[3] - y.shape[3]
        y = F.pad(y, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2])
        return self.head(torch.cat([skip, y], 1))


class Fcos(nn.Module):
    """A feature pyramid, with boxes around each cell's centre."""

    field, inputs = "detection", staticmethod(image)

    def __init__(self):
        super().__init__()
        self.fine, self.coarse, self.head = conv(3, 16, 4), conv(16, 16, 2), nn.Conv2d(16, 7, 1)

    def forward(self, x):
        coarse = self.coarse(fine := self.fine(x))
        levels = {4: fine + F.interpolate(coarse, fine.shape[2:]), 8: coarse}
        return torch.cat([self.decode(self.head(level), stride) for stride, level in levels.items()], 2)

    def decode(self, y, stride):
        grid = torch.stack(torch.meshgrid(torch.arange(y.shape[2]), torch.arange(y.shape[3]), indexing="ij")) + 0.5
        return torch.cat([(grid - y[:, :2]) * stride, (grid + y[:, 2:4]) * stride, y[:, 4:].sigmoid()], 1).flatten(2)


class CenterNet(nn.Module):
    field, inputs = "detection", staticmethod(image)

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(conv(3, 16, 2), conv(16, 16, 2), nn.Conv2d(16, 3, 1))

    def forward(self, x):
        heat, sizes = self.body(x).split([1, 2], 1)
        scores, places = torch.where(F.max_pool2d(heat, 3, 1, 1) == heat, heat, heat - 10).flatten(1).topk(3)
        centres = torch.stack([places // x.new_ones(heat.shape[3]).sum().long(), places % heat.shape[3]], 1)
        return scores, centres, sizes.flatten(2).gather(2, places[:, None].expand(-1, 2, -1))


class BiLstm(nn.Module):
    field, inputs = "recurrent", staticmethod(sequence)

    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTM(16, 32, 2, batch_first=True, bidirectional=True), nn.Linear(64, 9)

    def forward(self, x):
        return self.head(self.cell(x)[0]).log_softmax(-1)


class Gru4Rec(nn.Module):
    field, inputs = "recommender", staticmethod(lambda batch, a, b: [ids(batch, 3 * a - 2)])

    def __init__(self):
        super().__init__()
        self.items, self.cell = nn.Embedding(100, 32), nn.GRU(32, 32, batch_first=True)

    def forward(self, x):
        return self.cell(self.items(x))[0][:, -1] @ self.items.weight.T


class Crnn(nn.Module):
    field, inputs = "recurrent", staticmethod(lambda batch, a, b: [torch.randn(batch, 3, 16, 11 * a)])

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(conv(3, 8), nn.MaxPool2d(2, ceil_mode=True), conv(8, 8, 2))
        self.cell = nn.LSTM(32, 16, bidirectional=True)

    def forward(self, x):
        return self.cell(self.body(x).flatten(1, 2).permute(2, 0, 1))[0]


class Dlrm(nn.Module):
    field = "recommender"
    inputs = staticmethod(lambda batch, a, b: [torch.randn(batch * a, 13), ids(batch * a, b), ids(batch * a, 4)])

    def __init__(self):
        super().__init__()
        self.bottom, self.top = nn.Linear(13, 16), nn.Linear(16 + 15, 4)
        self.bag, self.table = nn.EmbeddingBag(100, 16, mode="sum"), nn.Embedding(100, 16)
        self.register_buffer("pairs", torch.tril_indices(6, 6, -1))

    def forward(self, dense, history, fields):
        x = self.bottom(dense).relu()
        rows = torch.cat([x[:, None], self.bag(history)[:, None], self.table(fields)], 1)
        return self.top(torch.cat([x, (rows @ rows.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]], 1))


class SasRec(nn.Module):
    field, inputs = "recommender", staticmethod(lambda batch, a, b: [ids(batch, 3 * a - 2), ids(batch, b)])

    def __init__(self):
        super().__init__()
        self.items, self.places = nn.Embedding(100, 32), nn.Parameter(torch.randn(64, 32))
        self.project = nn.Linear(32, 96)

    def forward(self, history, candidates):
        x = self.items(history) + self.places[-history.shape[1] :]
        x = x + F.scaled_dot_product_attention(*self.project(x)[:, None].chunk(3, -1), is_causal=True)[:, 0]
        return torch.einsum("bd,bnd->bn", x[:, -1], self.items(candidates))


class ConvTasNet(nn.Module):
    field, inputs = "speech", staticmethod(lambda batch, a, b: [torch.randn(batch, 1, 331 * a)])

    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Conv1d(1, 32, 16, 8), nn.ConvTranspose1d(32, 1, 16, 8)
        self.mask = nn.Sequential(nn.GroupNorm(1, 32), nn.Conv1d(32, 32, 3, 1, 2, 2, 32), nn.PReLU(), nn.Sigmoid())

    def forward(self, x):
        y = self.encode(F.pad(x, (8, 8 + (8 - x.shape[2] % 8) % 8)))
        return self.decode(y * self.mask(y))[..., 8 : 8 + x.shape[2]]


class FastSpeech(nn.Module):
    """Speech synthesis, in which each token lasts for a number of frames that is data."""

    field, inputs = "speech", staticmethod(lambda batch, a, b: [ids(3 * a), ids(3 * a) % 4 + 1])

    def __init__(self):
        super().__init__()
        self.tokens, self.decode = nn.Embedding(100, 16), nn.Linear(16, 8)

    def forward(self, tokens, durations):
        ends = durations.cumsum(0)
        frames = torch.arange(ends[-1].item() if torch.compiler.is_exporting() else ends[-1])
        return self.decode(self.tokens(tokens)[(frames[:, None] >= ends).sum(1)]).tanh()


class Raft(nn.Module):
    """Optical flow: all pairs are correlated, and one image is warped by a refined guess."""

    field, inputs = "vision", staticmethod(lambda *size: image(*size) + image(*size))

    def __init__(self):
        super().__init__()
        self.features, self.update = conv(3, 8, 4), nn.Conv2d(17, 2, 3, padding=1)

    def forward(self, first, second):
        a, b = self.features(first), self.features(second)
        best = (a.flatten(2).transpose(1, 2) @ b.flatten(2)).amax(2).reshape(a.shape[0], 1, *a.shape[2:])
        rows, columns = ((torch.arange(n) + 0.5) * 2 / n - 1 for n in a.shape[2:])
        grid = torch.stack(torch.meshgrid(rows, columns, indexing="ij")[::-1])[None]
        flow = self.update(torch.cat([a, b, best], 1)).tanh() / 8
        warped = F.grid_sample(b, (grid + flow).permute(0, 2, 3, 1), align_corners=False)
        return F.interpolate(flow + self.update(torch.cat([a, warped, best], 1)), first.shape[2:], mode="bilinear")


class Bert4Rec(nn.Module):
    """A recommender. Only the masked places, whose number is data, are scored."""

    field, inputs = (
        "recommender",
        staticmethod(lambda batch, a, b: [ids(batch, 4 * a) * (torch.arange(4 * a) % (b + 1) > 0)]),
    )

    def __init__(self):
        super().__init__()
        self.items, self.project = nn.Embedding(100, 32), nn.Linear(32, 96)

    def forward(self, history):
        x = self.items(history)
        x = x + F.scaled_dot_product_attention(*self.project(x)[:, None].chunk(3, -1))[:, 0]
        return x[history == 0] @ self.items.weight.T


MODELS = {each.__name__.lower(): each for each in list(globals().values()) if hasattr(each, "field")}
