"""Each drafter's reference class, behind one interface.

A class here draws its weights, and has the `config` and the `tensors` of its checkpoint. draft()
continues ids[: position + 1] greedily. It returns a Draft for each token, given what the target
computed before that position.
"""

import copy
from dataclasses import dataclass

import dflash.model
import storage
import torch
import transformers
from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from transformers.modeling_layers import MtpModel

DRAFTS = 3


@dataclass
class Draft:
    logits: torch.Tensor
    token: int
    margin: float  # To the second best token.
    is_sure: bool = True  # False if rounding could change a route or a cluster.


def choose(logits, d2t=None, is_sure=True):
    best = logits.topk(2)
    row = int(best.indices[0])
    token = row if d2t is None else row + int(d2t[row])
    return Draft(logits, token, float(best.values[0] - best.values[1]), is_sure)


def is_clear(scores, kept):
    best = scores.topk(kept + 1).values
    return bool(best[-2] - best[-1] > 0.06)


def fill(module, skipped=(), norm_offset=0, stored_bits=None, pack=None):
    """Returns new weights for a module, which itself gets them as nibble will round them."""
    tensors = {}
    for name, parameter in module.state_dict().items():
        if not parameter.is_floating_point() or name.startswith(skipped):
            continue
        weight = tensors[name] = storage.draw(name, parameter.shape, norm_offset)
        if stored_bits:
            weight = storage.rounded(name, weight, stored_bits)
        if pack and storage.is_packed(name, weight):
            packed, weight = pack(name, weight)
            tensors |= packed
        else:
            weight = storage.rounded(name, weight)
        parameter.copy_(weight)
    module.eval()
    return tensors


def draw_d2t(rows, vocabulary):
    return torch.randperm(vocabulary)[:rows].sort().values - torch.arange(rows)


def token_tables(d2t, vocabulary):
    t2d = torch.zeros(vocabulary, dtype=torch.bool)
    t2d[d2t + torch.arange(len(d2t))] = True
    return {"d2t": d2t, "t2d": t2d}


class Chain:
    """A subclass has features(), and run() for a whole sequence of features and next tokens."""

    def draft(self, states, ids, position):
        features, following = self.features(states)[:, :position], ids[1 : position + 1]
        drafts = []
        for _ in range(DRAFTS):
            feature, draft = self.run(features, torch.tensor([following]))
            drafts.append(draft)
            features, following = torch.cat([features, feature], 1), [*following, draft.token]
        return drafts


class Mtp(Chain):
    RENAMES = (
        ("layers.0.enorm", "pre_fc_norm_embedding"),
        ("layers.0.hnorm", "pre_fc_norm_hidden"),
        ("layers.0.eh_proj", "fc"),
        ("layers.0.post_norm", "norm"),
        ("mtp_block.", ""),
    )

    def __init__(self, target, mlx_bits=None, pack=None):
        main = copy.deepcopy(target.model)
        text = main.config.get_text_config()
        text.num_mtp_layers, text.mtp_layer_types = 1, ["full_attention"]
        # The class copies the kind of the last layer, and a tiny model may end with a recurrence.
        decoder = main.get_decoder()
        decoder.layers = decoder.layers[: text.layer_types.index("full_attention") + 1]
        self.model, self.head = MtpModel(main, 1), target.rounded_head
        drawn = fill(self.model, ("embed_tokens", "shared_head"), 1, mlx_bits, pack)
        self.model.layers[0].mtp_block.mlp.register_forward_pre_hook(self.watch_routes)
        self.is_sure = True

        tensors = {self.stored_name(name): weight for name, weight in drawn.items()}
        self.config, self.tensors = None, {f"mtp.{name}": w for name, w in tensors.items()}
        if mlx_bits:
            self.config = {
                "model_type": "qwen3_5_mtp",
                "quantization": {"bits": mlx_bits, "group_size": 64, "mode": "affine"},
                "text_config": target.text_config,
            }
            self.tensors = self.as_mlx(tensors, mlx_bits)

    def stored_name(self, name):
        for old, new in self.RENAMES:
            name = name.replace(old, new)
        return name

    @staticmethod
    def as_mlx(tensors, bits):
        prefix = "layers.0.mlp."
        if f"{prefix}experts.down_proj" in tensors:
            gate, up = tensors.pop(f"{prefix}experts.gate_up_proj").chunk(2, dim=1)
            down = tensors.pop(f"{prefix}experts.down_proj")
            for part, weight in {"gate": gate, "up": up, "down": down}.items():
                tensors[f"{prefix}switch_mlp.{part}_proj.weight"] = weight
        stored = {}
        for name, weight in tensors.items():
            if "norm" in name:
                stored[name] = 1 + weight.float()
            else:
                stored |= storage.mlx_tensors(name, weight, bits)
        return stored

    def watch_routes(self, mlp, inputs):
        if hasattr(mlp, "experts"):
            self.is_sure = is_clear(mlp.gate.weight @ inputs[0][0, -1], mlp.gate.top_k)

    def features(self, states):
        return states.normed

    def run(self, features, following):
        positions = torch.arange(following.shape[1])[None]
        output = self.model.forward_layer(0, features, positions, None, input_ids=following)
        return output[:, -1:], choose(self.head @ output[0, -1], is_sure=self.is_sure)


class SpecForgeEagle3(Chain):
    def __init__(self, target, taps, config):
        self.config = {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", **config}
        self.model, self.taps = LlamaForCausalLMEagle3(transformers.LlamaConfig(**config)), taps
        shares = config["hidden_size"] == target.embedding.shape[1]
        self.tensors = fill(self.model, ("embed_tokens",) if shares else ())
        if shares:
            self.model.embed_tokens.weight.copy_(target.embedding)
        self.d2t = draw_d2t(config["draft_vocab_size"], config["vocab_size"])
        self.tensors |= token_tables(self.d2t, config["vocab_size"])

    def features(self, states):
        return self.model.project_hidden_states(states.taps(self.taps))

    def run(self, features, following):
        positions = torch.arange(following.shape[1])[None]
        embedded = self.model.embed_input_ids(following)
        output = self.model.backbone(embedded, features, None, None, positions)
        return output[:, -1:], choose(self.model.compute_logits(output[0, -1]), self.d2t)


class SpeculatorsEagle3(Chain):
    """The class's forward pass is for training, so this calls its modules in the same order."""

    def __init__(self, target, config, copies_embedding=False):
        self.config = {"speculators_model_type": "eagle3", **config}
        parsed = Eagle3SpeculatorConfig(**copy.deepcopy(config))
        parsed.transformer_layer_config._attn_implementation = "eager"
        self.model = Eagle3DraftModel(parsed)
        self.tensors = fill(self.model, ("verifier_",))
        if copies_embedding:
            self.tensors["embed_tokens.weight"] = target.embedding.bfloat16()
            self.model.embed_tokens.weight.copy_(target.embedding)
        self.d2t = None
        if config["draft_vocab_size"] < len(target.embedding):
            self.d2t = draw_d2t(config["draft_vocab_size"], len(target.embedding))
            self.tensors |= token_tables(self.d2t, len(target.embedding))

    def features(self, states):
        taps = states.taps(self.config["eagle_aux_hidden_state_layer_ids"])
        return self.model.fc(self.model.input_norm(taps) if self.model.input_norm else taps)

    def run(self, features, following):
        model, length = self.model, following.shape[1]
        output = model.layers[0](
            torch.cat([model.embed_tokens(following), features], -1),
            attention_mask=torch.full((1, 1, length, length), -torch.inf).triu(1),
            position_embeddings=model.rotary_emb(features, torch.arange(length)[None]),
        )[:, -1:]
        normed = model.norm(output)
        draft = choose(model.lm_head(normed[0, 0]), self.d2t)
        return normed if model.config.norm_output else output, draft


class DFlash:
    """With `as_speculators`, the checkpoint has that config, and a head of its own."""

    def __init__(self, target, config, second=False, as_speculators=None):
        kind = dflash.model.DFlash2DraftModel if second else dflash.model.DFlashDraftModel
        self.config = {"architectures": [kind.__name__], "model_type": "qwen3", **config}
        self.model = kind(transformers.Qwen3Config(**copy.deepcopy(config)))
        self.tensors = {
            name.replace("codebook.weight", "codebook"): weight
            for name, weight in fill(self.model).items()
        }
        scale = config["dflash_config"].get("input_embedding_scale", 1)
        self.embedding, self.head, self.d2t = scale * target.embedding, target.rounded_head, None
        if as_speculators:
            self.config = as_speculators
            rows, (vocabulary, hidden) = as_speculators["draft_vocab_size"], self.head.shape
            self.d2t = draw_d2t(rows, vocabulary)
            self.tensors |= token_tables(self.d2t, vocabulary)
            self.tensors["lm_head.weight"] = storage.draw("lm_head", (rows, hidden))
            self.head = storage.rounded("lm_head", self.tensors["lm_head.weight"])

    def draft(self, states, ids, position):
        model = self.model
        block = [ids[position]] + [model.mask_token_id] * DRAFTS
        context = dflash.model.extract_context_feature(states.residuals, model.target_layer_ids)
        hidden = model(
            position_ids=torch.arange(position + len(block))[None],
            noise_embedding=self.embedding[block][None],
            target_hidden=context[:, :position],
        )
        hidden = hidden[:, :-1] if self.config.get("sample_from_anchor") else hidden[:, 1:]
        logits = model.compute_logits(hidden, lambda x: x @ self.head.T)
        if not hasattr(model, "candidate_selector"):
            return [choose(row, self.d2t) for row in logits[0]]
        selector, drafts, before = model.candidate_selector, [], torch.tensor([ids[position]])
        for j, row in enumerate(logits[0]):
            # At a temperature of 1 the selector also returns its candidates' probabilities.
            _, tokens, odds = selector.select(hidden[:, j : j + 1], row[None, None], before, 1.0)
            best = odds[0, 0].log().topk(2)
            before = tokens[0, 0, best.indices[:1]]
            # The choice may also hinge on whether a token makes the list of candidates.
            cut = row.topk(selector.top_k + 1).values
            margin = min(best.values[0] - best.values[1], cut[-2] - cut[-1])
            drafts.append(Draft(row, int(before), float(margin)))
        return drafts


class MuseAssistant:
    """Its logits get the target's factor and cap, which change no greedy draft."""

    def __init__(self, target, config):
        self.config = {"model_type": "muse_glimmer_assistant", **config}
        parsed = transformers.AutoConfig.for_model(**copy.deepcopy(self.config))
        self.model, self.target = transformers.AutoModel.from_config(parsed), target
        self.tensors = fill(self.model)

    def draft(self, states, ids, position):
        block = [ids[position]] + [self.config["mask_token_id"]] * DRAFTS
        taps = states.taps([layer + 1 for layer in self.config["target_layer_ids"]])
        # The class would make its masks only as wide as the block, unless a cache told it more.
        distances = (
            torch.arange(len(block))[:, None] + position - torch.arange(position + len(block))
        )
        far = distances.abs()[None, None] > self.config["sliding_window"]
        masks = {"full_attention": None, "sliding_attention": torch.where(far, -torch.inf, 0.0)}
        output = self.model(self.target.embedding[block][None], taps[:, :position], masks)
        text = self.target.text_config
        logits = (
            text["output_multiplier"] * output.last_hidden_state[0, 1:] @ self.target.rounded_head.T
        )
        cap = text["final_logit_softcapping"]
        return [choose(row) for row in cap * (logits / cap).tanh()]


class Assistant:
    def __init__(self, target, config):
        self.config = {"model_type": "gemma4_assistant", **config}
        parsed = transformers.Gemma4AssistantConfig(**copy.deepcopy(config))
        self.model, self.target = transformers.Gemma4AssistantForCausalLM(parsed), target
        self.tensors = fill(self.model, ("lm_head",))
        for name, weight in self.tensors.items():
            if name.endswith("q_norm.weight"):  # Gemma 4 does not scale its scores.
                weight *= 0.25
                self.model.get_parameter(name).copy_(weight)
        if embedder := self.model.masked_embedding:
            embedder.token_ordering.copy_(torch.randperm(len(embedder.token_ordering)))
            self.tensors["masked_embedding.token_ordering"] = embedder.token_ordering
            embedder.centroids.register_forward_hook(self.watch_clusters)
        self.is_sure = True

    def watch_clusters(self, module, inputs, scores):
        self.is_sure = is_clear(scores[0, 0], self.config["centroid_intermediate_top_k"])

    def draft(self, states, ids, position):
        # The class would admit one key more than the window.
        window = self.config["text_config"]["sliding_window"]
        first = {"full_attention": 0, "sliding_attention": max(0, position - window)}
        shared = {
            kind: tuple(part[:, :, first[kind] : position] for part in pair)
            for kind, pair in states.keys_and_values.items()
        }
        feature, token, drafts = states.normed[:, position - 1 : position], ids[position], []
        for _ in range(DRAFTS):
            embedded = self.target.model.get_input_embeddings()(torch.tensor([[token]]))
            output = self.model(
                inputs_embeds=torch.cat([embedded, feature], -1),
                position_ids=torch.tensor([[position - 1]]),
                shared_kv_states=shared,
            )
            logits = output.logits[0, 0]
            if self.model.masked_embedding:
                logits = logits.masked_fill(logits == logits.min(), -torch.inf)
            drafts.append(choose(logits, is_sure=self.is_sure))
            feature, token = output.last_hidden_state, drafts[-1].token
        return drafts
