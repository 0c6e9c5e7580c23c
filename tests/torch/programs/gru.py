"""A recurrent language model: a GRU that is written out, then `nn.GRU` and `nn.GRUCell`."""

import torch
import torch.nn as nn


class Cell(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gates = nn.Linear(2 * width, 2 * width)
        self.weight = nn.Parameter(torch.empty(2 * width, width))
        self.bias = nn.Parameter(torch.zeros(width))
        nn.init.xavier_uniform_(self.weight)

    def forward(self, x, h):
        reset, update = torch.sigmoid(self.gates(torch.cat([x, h], dim=1))).chunk(2, dim=1)
        candidate = torch.tanh(torch.cat([x, reset * h], dim=1) @ self.weight + self.bias)
        return (1 - update) * h + update * candidate


class Model(nn.Module):
    def __init__(self, vocab_size, width=12):
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, width, padding_idx=0)
        self.initial_state = nn.Parameter(torch.zeros(1, width))
        self.cell = Cell(width)
        self.gru = nn.GRU(width, width, num_layers=2, batch_first=True)
        self.top = nn.GRUCell(width, width)
        self.head = nn.Linear(width, vocab_size)
        self.criterion = nn.CrossEntropyLoss(label_smoothing=0.1)

    def forward(self, ids, targets=None):
        x = self.embedding(ids)
        h, states = self.initial_state.expand(len(ids), -1), torch.zeros_like(x)
        for t in range(x.size(1)):
            h = self.cell(x[:, t, :], h)
            states[:, t] = h
        h, outputs = None, []
        for state in self.gru(states)[0].unbind(dim=1):
            h = self.top(state, h)
            outputs.append(h)
        logits = self.head(torch.stack(outputs, dim=1))
        return logits, None if targets is None else self.criterion(logits.permute(0, 2, 1), targets)

    def generate(self, ids, token_count, temperature=1.0):
        with torch.no_grad():
            for _ in range(token_count):
                logits = self(ids)[0][:, -1]
                if temperature:
                    tokens = torch.multinomial(logits.div(temperature).exp(), 1)
                else:
                    tokens = logits.max(dim=1).indices.unsqueeze(1)
                ids = torch.cat([ids, tokens], dim=1)
        return ids
