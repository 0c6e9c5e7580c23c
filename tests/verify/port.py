"""A port of GPT-2 and Llama to PyTorch, in which mistakes can be injected. It imports no minigpt.

It decodes with a real KV cache and has no batch axis. Its tensors have the names of a trace.
"""

import math

import torch
import torch.nn.functional as F

ACTIVATIONS = {
    "erf GELU": F.gelu,
    "tanh GELU": lambda x: F.gelu(x, approximate="tanh"),
    "sigmoid GELU": lambda x: x * torch.sigmoid(1.702 * x),
    "SiLU": F.silu,
    "ReLU": F.relu,
    "sigmoid": torch.sigmoid,
    "no activation": lambda x: x,
}
INTERNAL_NAMES = "q_rope", "k_rope", "attend", "probs", "act"


def scale_gradient(x, factor):
    return x.detach() + factor * (x - x.detach())


class Port:
    """`mistakes` holds pairs (module name, mistake). A name may have `*` for its layer index."""

    def __init__(self, config, weights, mistakes=(), dtype=torch.float32):
        self.config, self.is_gpt = config, config.model_type == "gpt2"
        self.weights = {k: torch.tensor(v).to(dtype).requires_grad_() for k, v in weights.items()}
        layers = range(config.num_hidden_layers)
        self.mistakes = {(name.replace("*", str(n)), m) for name, m in mistakes for n in layers}

    def has(self, name, mistake):
        return (name, mistake) in self.mistakes

    def choose(self, name, options, default):
        return next((value for key, value in options.items() if self.has(name, key)), default)

    def record(self, name, x):
        self.tensors[self.prefix + name] = x
        return x

    def trace(self, ids, decode_steps=0, grad=True):
        ids = torch.tensor(ids)
        self.tensors, self.cache, self.ids = {"ids": ids}, {}, ids
        prefill_length = len(ids) - decode_steps
        self.prefix, self.start, self.is_decoding = "", 0, False
        logits = [self.forward(ids[:prefill_length])] if prefill_length else []
        for position in range(prefill_length, len(ids)):
            self.prefix, self.start, self.is_decoding = f"decode.{position}.", position, True
            logits.append(self.forward(ids[position : position + 1]))
        if grad:
            self.backward(torch.cat(logits).float(), ids)
        tensors = {name: x.detach() for name, x in self.tensors.items()}
        return {
            k: (x.float() if x.dtype == torch.bfloat16 else x).numpy() for k, x in tensors.items()
        }

    def backward(self, logits, ids):
        if self.has("loss", "unshifted targets"):
            losses = F.cross_entropy(logits, ids, reduction="none")
        else:
            losses = F.cross_entropy(logits[:-1], ids[1:], reduction="none")
        count = self.choose("loss", {"summed loss": 1, "loss over T": len(ids)}, len(losses))
        loss = self.tensors["loss"] = losses.sum() / count
        (loss * self.choose("loss", {"scaled gradient": 0.37}, 1)).backward()
        for name, weight in self.weights.items():
            if weight.grad is not None:
                is_transposed = self.has(name.removesuffix(".weight"), "transposed gradient")
                self.tensors[f"grad.{name}"] = weight.grad.T if is_transposed else weight.grad

    def forward(self, ids):
        name = "wte" if self.is_gpt else "embed_tokens"
        table = self.weights[f"{name}.weight"]
        x = self.record(name, self.embed(name, table, ids))
        if self.is_gpt:
            embedding = self.weights["wpe.weight"][self.get_positions("wpe", len(ids))]
            x = x + self.record("wpe", embedding * (not self.has("wpe", "no positions")))
        for layer in range(self.config.num_hidden_layers):
            x = self.run_block(f"h.{layer}" if self.is_gpt else f"layers.{layer}", x)
        x = self.normalize("ln_f" if self.is_gpt else "norm", x)
        head = (
            table if self.has("logits", "tied head") else self.weights.get("lm_head.weight", table)
        )
        if self.has(name, "head gradient overwritten"):
            head = head.detach()
        if self.has(name, "head gradient overwritten at ids"):
            is_unused = ~torch.isin(torch.arange(len(head)), self.ids)
            head = scale_gradient(head, is_unused[:, None])
        return self.record("logits", x @ head.T)

    def embed(self, name, table, ids):
        rows = []
        for position, token in enumerate(ids, self.start):
            is_overwritten = self.has(name, "lookup gradient overwritten") or (
                self.has(name, "repeated id overwritten") and token in self.ids[position + 1 :]
            )
            rows.append(table[token].detach() if is_overwritten else table[token])
        scale = math.sqrt(table.shape[1]) if self.has(name, "scaled embedding") else 1
        return torch.stack(rows) * scale

    def get_positions(self, name, count):
        start = self.start
        if self.is_decoding:
            start = self.choose(name, {"step position 0": 0, "step position - 1": start - 1}, start)
        return torch.arange(count) + start + self.has(name, "positions from 1")

    def run_block(self, name, x):
        names = ["ln_1", "attn", "ln_2"]
        if not self.is_gpt:
            names = ["input_layernorm", "self_attn", "post_attention_layernorm"]
        for kind, norm_name, branch_name, run_branch in (
            ("attention", names[0], names[1], self.run_attention),
            ("MLP", names[2], "mlp", self.run_mlp),
        ):
            normalized = self.normalize(f"{name}.{norm_name}", x)
            y = self.record(
                f"{name}.{branch_name}", run_branch(f"{name}.{branch_name}", normalized)
            )
            residuals = {
                f"no {kind} residual": 0,
                f"normalized {kind} residual": normalized,
                f"{kind} residual gradient overwritten": x.detach(),
            }
            x = self.choose(name, residuals, x) + y
        return self.record(name, x)

    def get_weights(self, name):
        source = name
        if self.has(name, "weights of layer 0"):
            stack, _, rest = name.split(".", 2)
            source = f"{stack}.0.{rest}"
        for sibling in "ln_1", "up_proj", "k_proj":
            if self.has(name, f"weights of {sibling}"):
                source = f"{name.rpartition('.')[0]}.{sibling}"
        weight, bias = self.weights[f"{source}.weight"], self.weights.get(f"{source}.bias")
        if source != name:  # as if the loader had copied them
            weight, bias = weight.detach(), bias if bias is None else bias.detach()
        return weight, 0 if bias is None or self.has(name, "no bias") else bias

    def normalize(self, name, x):
        if self.has(name, "no norm"):
            return self.record(name, x)
        weight, bias = self.get_weights(name)
        weight = self.choose(name, {"no gain": 1, "gain plus 1": weight + 1}, weight)
        eps = self.config.layer_norm_epsilon if self.is_gpt else self.config.rms_norm_eps
        eps = self.choose(name, {"epsilon 1e-6": 1e-6, "epsilon 3e-4": 3e-4, "no epsilon": 0}, eps)
        dtype, x, width = x.dtype, x.float(), x.shape[-1]
        if self.is_gpt != self.has(name, "other norm"):
            x = x - x.mean(-1, keepdim=True)
        count = self.choose(name, {"unbiased variance": width - 1, "summed squares": 1}, width)
        variance = x.square().sum(-1, keepdim=True) / count
        if self.has(name, "constant variance"):
            variance = variance.detach()
        std = (
            variance.sqrt() + eps if self.has(name, "epsilon outside") else (variance + eps).sqrt()
        )
        return self.record(name, (x / std).to(dtype) * weight + bias)

    def project(self, name, x):
        weight, bias = self.get_weights(name)
        if self.has(name, "read as [out, in]"):
            y = F.linear(x, weight.view(weight.shape[1], -1)) + bias
        elif self.has(name, "stored as [out, in]"):
            y = x @ weight.T.contiguous().view(weight.shape) + bias
        else:
            y = x @ weight + bias
        if self.has(name, "GGUF permutation"):
            first, second = y.unflatten(-1, (-1, self.config.head_dim)).chunk(2, -1)
            y = torch.stack([first, second], -1).flatten(1)
        return self.record(name, y)

    def run_mlp(self, name, x):
        act = f"{name}.act"
        activate = self.choose(
            act, ACTIVATIONS, ACTIVATIONS["tanh GELU" if self.is_gpt else "SiLU"]
        )
        if self.is_gpt:
            hidden = activate(self.project(f"{name}.c_fc", x))
            return self.project(f"{name}.c_proj", self.record(act, hidden))
        gate, up = self.project(f"{name}.gate_proj", x), self.project(f"{name}.up_proj", x)
        hidden = (
            activate(up) * gate if self.has(act, "gate and up swapped") else activate(gate) * up
        )
        return self.project(f"{name}.down_proj", self.record(act, hidden))

    def run_attention(self, name, x):
        count, head_dim = len(x), self.config.head_dim
        if not self.is_gpt:
            q, k, v = (self.project(f"{name}.{part}_proj", x) for part in "qkv")
        elif self.has(name, "qkv by head"):
            qkv = self.project(f"{name}.c_attn", x).view(count, -1, 3 * head_dim)
            q, k, v = (part.flatten(1) for part in qkv.chunk(3, -1))
        elif self.has(name, "order v, q, k"):
            v, q, k = self.project(f"{name}.c_attn", x).chunk(3, -1)
        elif self.has(name, "order k, q, v"):
            k, q, v = self.project(f"{name}.c_attn", x).chunk(3, -1)
        else:
            q, k, v = self.project(f"{name}.c_attn", x).chunk(3, -1)
        if self.config.model_type == "qwen3":
            q = self.normalize(f"{name}.q_norm", q.view(count, -1, head_dim))
            k = self.normalize(f"{name}.k_norm", k.view(count, -1, head_dim))
        if self.has(name, "split by reshape"):
            q, k, v = (part.reshape(-1, count, head_dim) for part in (q, k, v))
        else:
            q, k, v = (part.reshape(count, -1, head_dim).transpose(0, 1) for part in (q, k, v))
        if not self.is_gpt:
            q, k = self.rotate(f"{name}.q_rope", q), self.rotate(f"{name}.k_rope", k)
        heads = self.attend(f"{name}.attend", q, *self.update_cache(f"{name}.attend", k, v))
        if not self.has(f"{name}.attend", "merge by reshape"):
            heads = heads.transpose(0, 1)
        merged = self.record(f"{name}.attend", heads.reshape(count, -1))
        return self.project(f"{name}.{'c_proj' if self.is_gpt else 'o_proj'}", merged)

    def rotate(self, name, x):
        if self.has(name, "no positions"):
            return self.record(name, x)
        base = self.choose(name, {"base 10000": 1e4, "base 2500": 2500}, self.config.rope_theta)
        frequencies = 1 / base ** (torch.arange(0, x.shape[2], 2) / x.shape[2])
        if self.config.rope_scaling and not self.has(name, "no RoPE scaling"):
            frequencies /= self.config.rope_scaling["factor"]
        angles = torch.outer(self.get_positions(name, x.shape[1]), frequencies)
        rotations = torch.exp((-1j if self.has(name, "reversed rotation") else 1j) * angles)
        if self.has(name, "adjacent pairs"):
            z = torch.complex(x[..., 0::2].float(), x[..., 1::2].float()) * rotations
            return self.record(name, torch.view_as_real(z).flatten(2).to(x.dtype))
        z = torch.complex(*x.float().chunk(2, -1)) * rotations
        return self.record(name, torch.cat([z.real, z.imag], -1).to(x.dtype))

    def update_cache(self, name, k, v):
        """Store [G, T, D] keys and values by slot, and return those that attention reads."""
        slots = self.cache.setdefault(name, {})
        start = self.start - (self.is_decoding and self.has(name, "cache write - 1"))
        slots |= {start + i: (k[:, i], v[:, i]) for i in range(k.shape[1])}
        indices = range(start + k.shape[1])
        if self.is_decoding:
            wrong_indices = {
                "cache length - 1": range(start),
                "cache length + 1": range(start + 2),
                "cache unread": [start],
                "top-left mask": [0],
            }
            indices = self.choose(name, wrong_indices, indices)
        pairs = [slots.get(i, (0 * k[:, 0], 0 * v[:, 0])) for i in indices]
        return (torch.stack(part, 1) for part in zip(*pairs, strict=True))

    def attend(self, name, q, k, v):
        if self.has(name, "tiled KV heads"):
            k, v = (x.repeat(len(q) // len(x), 1, 1) for x in (k, v))
        else:
            k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
        scales = {"scale by width": self.config.hidden_size**-0.5, "no scale": 1, "scale 0.3": 0.3}
        scale = self.choose(name, scales, q.shape[2] ** -0.5)
        scores = q @ k.mT * scale
        if self.has(name, "no scale in backward"):
            scores = scale_gradient(scores, 1 / scale)
        ones = torch.ones(scores.shape[1:], dtype=torch.bool)
        masks = {
            "no mask": ones,
            "mask + 1": ones.tril(1),
            "mask - 1": ones.tril(-1),
            "transposed mask": ones.triu(),
        }
        mask = ones if self.is_decoding else self.choose(name, masks, ones.tril())
        fill = 0 if self.has(name, "mask with 0") else torch.finfo(scores.dtype).min
        if self.has(name, "mask after softmax"):
            probabilities = scores.softmax(-1) * mask
        else:
            axis = -2 if self.has(name, "softmax over queries") else -1
            probabilities = scores.masked_fill(~mask, fill).softmax(axis)
        if k.shape[1] == self.start + q.shape[1]:  # a mistake in the cache changes the key count
            self.record(f"{name}.probs", probabilities)
        return probabilities @ v
