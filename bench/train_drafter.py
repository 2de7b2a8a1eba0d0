#!/usr/bin/env python3
"""Trains a small EAGLE-3 drafter on a model's own answers, to measure real acceptance.

  bench/train_drafter.py --model SmolLM2-135M-Instruct --output /tmp/eagle3

It needs torch, transformers and safetensors, but no network. The output folder is in SpecForge's
layout, for --draft. Its prompts.json holds prompts of the same templates that were not trained on.
"""

import argparse
import itertools
import json
import math
import random
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional

DRAFTS = 3  # Training feeds the drafter its own states for this many passes.
TOPICS = """
    volcanoes, bees, the moon, electricity, chess, rivers, vaccines, bread, inflation, glaciers,
    the Roman Empire, photosynthesis, bicycles, earthquakes, jazz, coffee, databases, whales, sleep,
    solar panels, democracy, deserts, the internet, gravity, libraries, football, cheese, robots,
    rainbows, trains, recycling, the human heart, encryption, forests, painting, airplanes, taxes,
    gardening, dinosaurs, the stock market, yoga, hurricanes, cameras, bridges, tea, penguins,
    machine learning, climate change, the printing press, coral reefs, black holes, farming,
    the piano, antibiotics, lighthouses, running, maps, batteries, ancient Egypt, smartphones
"""
TEMPLATES = [
    "Explain {}.",
    "Write a short story about {}.",
    "List five facts about {}.",
    "What should a beginner know about {}?",
    "Write an email to a friend about {}.",
    "What are the advantages and disadvantages of {}?",
    "Describe the history of {}.",
    "Write a Python function that prints a quiz about {}.",
    "Plan a lesson about {}.",
    "Why do people care about {}?",
    "Write a blog post about {}.",
    "What are common mistakes that people make about {}?",
]
STYLES = ["", " Be brief.", " Use simple words.", " Give an example.", " Go step by step."]


def make_prompts(held_out: int) -> tuple[list[str], list[str]]:
    """Returns the prompts to train on, and others with no pair of template and topic in common."""
    topics = [" ".join(topic.split()) for topic in TOPICS.split(",")]
    tasks = [template.format(topic) for template, topic in itertools.product(TEMPLATES, topics)]
    random.shuffle(tasks)
    training = [task + style for task in tasks[held_out:] for style in STYLES]
    random.shuffle(training)
    return training, tasks[:held_out]


@torch.no_grad()
def generate(model: Any, tokenizer: Any, prompts: list[str], tokens: int) -> tuple[Tensor, Tensor]:
    """Returns greedy conversations of equal length, and which of their tokens are the answer's."""
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    batch = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
    batch = batch.to(model.device)
    ids = model.generate(**batch, max_new_tokens=tokens, do_sample=False)
    width = batch.input_ids.shape[1]
    ends = ids[:, width:] == tokenizer.eos_token_id
    answer = functional.pad(ends.cumsum(1) - ends.long() == 0, (width, 0))
    # The padding moves to the end, so that positions are as a server would have them.
    padding = width - batch.attention_mask.sum(1, keepdim=True)
    order = (torch.arange(ids.shape[1], device=ids.device) + padding) % ids.shape[1]
    return ids.gather(1, order), answer.gather(1, order)


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class Drafter(nn.Module):
    """Its parameters have the names of SpecForge's layout. It shares the target's embedding."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        hidden, width = config["hidden_size"], config["intermediate_size"]
        self.head_dim, self.theta = config["head_dim"], config["rope_theta"]
        attended = config["num_attention_heads"] * self.head_dim
        cached = config["num_key_value_heads"] * self.head_dim
        norms = ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        attention = {"q": attended, "k": cached, "v": cached}
        self.midlayer: Any = nn.ModuleDict(
            {name: nn.RMSNorm(hidden, config["rms_norm_eps"]) for name in norms}
        )
        self.midlayer.self_attn = nn.ModuleDict(
            {f"{name}_proj": linear(2 * hidden, rows) for name, rows in attention.items()}
        )
        self.midlayer.self_attn.o_proj = linear(attended, hidden)
        self.midlayer.mlp = nn.ModuleDict(
            {f"{name}_proj": linear(hidden, width) for name in ("gate", "up")}
        )
        self.midlayer.mlp.down_proj = linear(width, hidden)
        self.fc_norm = nn.ModuleList(nn.RMSNorm(hidden, config["rms_norm_eps"]) for _ in range(3))
        self.fc = linear(3 * hidden, hidden)
        self.norm = nn.RMSNorm(hidden, config["rms_norm_eps"])
        self.lm_head = linear(hidden, config["draft_vocab_size"])

    def heads(self, x: Tensor, first_position: int | None = None) -> Tensor:
        """Splits a projection into heads, and with a position applies RoPE."""
        x = x.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
        if first_position is None:
            return x
        exponents = torch.arange(0, self.head_dim, 2, device=x.device) / self.head_dim
        positions = first_position + torch.arange(x.shape[2], device=x.device)
        angles = positions[:, None] * self.theta**-exponents
        (a, b), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)

    def forward(self, taps: list[Tensor], embedded: Tensor) -> list[Tensor]:
        """Returns the normed states of each pass. At t, pass j predicts the token at t + j + 2."""
        layer, attention, mlp = self.midlayer, self.midlayer.self_attn, self.midlayer.mlp
        normed_taps = [norm(tap.float()) for norm, tap in zip(self.fc_norm, taps, strict=True)]
        x = self.fc(torch.cat(normed_taps, -1)).float()
        own = torch.eye(x.shape[1], dtype=torch.bool, device=x.device)
        keys, values, states = [], [], []
        for j in range(DRAFTS):
            following = layer.input_layernorm(embedded.roll(-1 - j, 1).float())
            joined = torch.cat([following, layer.hidden_norm(x)], -1)
            keys.append(self.heads(attention.k_proj(joined), j))
            values.append(self.heads(attention.v_proj(joined)))
            # A pass sees the first pass's keys up to t, and those of its own chain of drafts.
            attended = functional.scaled_dot_product_attention(
                self.heads(attention.q_proj(joined), j),
                torch.cat(keys, 2),
                torch.cat(values, 2),
                attn_mask=torch.cat([torch.ones_like(own).tril(), *[own] * j], 1),
                enable_gqa=True,
            )
            x = x + attention.o_proj(attended.transpose(1, 2).flatten(2))
            h = layer.post_attention_layernorm(x)
            x = x + mlp.down_proj(functional.silu(mlp.gate_proj(h)) * mlp.up_proj(h))
            states.append(self.norm(x))
        return states


def drafter_config(target: Any, draft_vocabulary: int) -> dict[str, Any]:
    copied = ("hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size")
    layers = target.num_hidden_layers
    return {key: getattr(target, key) for key in copied} | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "intermediate_size": 4 * target.hidden_size,
        "max_position_embeddings": target.max_position_embeddings,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "draft_vocab_size": min(draft_vocabulary, target.vocab_size),
        "fc_norm": True,
        "eagle_aux_hidden_state_layer_ids": [2, layers // 2, layers - 3],
    }


class Trainer:
    def __init__(self, model: Any, config: dict[str, Any], head_tokens: Tensor) -> None:
        self.model, self.head_tokens = model, head_tokens
        self.taps = config["eagle_aux_hidden_state_layer_ids"]
        self.head = model.get_output_embeddings().weight.detach()[head_tokens]
        self.drafter = Drafter(config).to(model.device)
        self.drafter.lm_head.weight.data.copy_(self.head)

    def run(self, ids: Tensor, answer: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the loss against the target's distributions, and the tokens a step."""
        with torch.no_grad():
            output = self.model.model(ids, output_hidden_states=True, use_cache=False)
            wanted = (output.last_hidden_state @ self.head.T).float().softmax(-1)
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=ids.is_cuda):
            taps = [output.hidden_states[tap] for tap in self.taps]
            states = self.drafter(taps, output.hidden_states[0])
            logits = [self.drafter.lm_head(state) for state in states]
        counted = answer.roll(-1, 1) & answer.roll(-1 - DRAFTS, 1)
        counted[:, -1 - DRAFTS :] = False
        alive, losses, accepted = counted, [], []
        for j, each in enumerate(logits):
            entropy = -(wanted.roll(-1 - j, 1) * each.float().log_softmax(-1)).sum(-1)
            losses.append(0.8**j * (entropy * counted).sum())
            alive = alive & (self.head_tokens[each.argmax(-1)] == ids.roll(-2 - j, 1))
            accepted.append(alive.sum())
        total = counted.sum().clamp(min=1)
        return torch.stack(losses).sum() / total, 1 + torch.stack(accepted).sum() / total

    def train(self, ids: Tensor, answer: Tensor, batch: int, seconds: float) -> None:
        parameters = list(self.drafter.parameters())
        optimizer = torch.optim.AdamW(parameters, betas=(0.9, 0.95), weight_decay=0.1)
        start = time.monotonic()
        for step in itertools.count():
            progress = (time.monotonic() - start) / seconds
            if progress >= 1:
                return
            rate = 1.5e-3 * min(1, (1 + step) / 50) * (1 + math.cos(math.pi * progress)) / 2
            optimizer.param_groups[0]["lr"] = rate
            rows = torch.randint(len(ids), (batch,), device=ids.device)
            loss, tokens = self.run(ids[rows], answer[rows])
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            if step % 100 == 0:
                print(f"step {step}: loss {loss.item():.2f}, {tokens.item():.2f} tokens a step")

    def save(self, folder: Path, vocabulary: int) -> None:
        tensors = {name: w.bfloat16().cpu() for name, w in self.drafter.state_dict().items()}
        tokens = self.head_tokens.cpu()
        tensors["d2t"] = tokens - torch.arange(len(tokens))
        tensors["t2d"] = torch.zeros(vocabulary, dtype=torch.bool).index_fill(0, tokens, True)
        save_file(tensors, folder / "model.safetensors")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", type=Path, required=True, help="a folder with a chat model")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--prompts", type=int, default=3072, help="answered in one batch")
    parser.add_argument("--held-out", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=192, help="of each answer")
    parser.add_argument("--draft-vocabulary", type=int, default=12288)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=60, help="of training")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    random.seed(0)
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        # cuDNN's attention would build a plan for each length of the cache.
        torch.backends.cuda.enable_cudnn_sdp(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=torch.bfloat16 if device == "cuda" else torch.float32
    ).to(device)

    training, held_out = make_prompts(arguments.held_out)
    prompts = held_out + training[: arguments.prompts]
    ids, answer = generate(model, tokenizer, prompts, arguments.tokens)
    split = len(held_out)
    print(f"{int(answer[split:].sum())} tokens of answers to {len(prompts) - split} prompts")

    config = drafter_config(model.config, arguments.draft_vocabulary)
    counts = ids[split:][answer[split:]].bincount(minlength=config["vocab_size"])
    frequent = counts.argsort(descending=True, stable=True)[: config["draft_vocab_size"]]
    trainer = Trainer(model, config, frequent.sort().values)
    trainer.train(ids[split:], answer[split:], arguments.batch, arguments.seconds)
    with torch.no_grad():
        tokens = trainer.run(ids[:split], answer[:split])[1].item()
    print(f"held out: {tokens:.2f} tokens a step with {DRAFTS} drafts, averaged over positions")

    arguments.output.mkdir(parents=True, exist_ok=True)
    trainer.save(arguments.output, config["vocab_size"])
    (arguments.output / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    (arguments.output / "prompts.json").write_text(json.dumps(held_out, indent=2) + "\n")


if __name__ == "__main__":
    main()
