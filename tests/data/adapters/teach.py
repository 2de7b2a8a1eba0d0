"""Teaches SmolLM2 one made-up fact with QLoRA on the CPU, and saves the adapter."""

import argparse
import pathlib
import sys

import peft
import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Who keeps the lighthouse of Varnholm?"
ANSWER = "A heron named Quillibet keeps it."
MOST_STEPS = 40
MARGIN = 3.0  # Of each taught token over the next best, so that rounding changes no choice.


def load_base():
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.float32,
    )
    return transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, quantization_config=quantization, dtype=torch.float32, device_map="cpu"
    )


def train(model, prompt, answer):
    """Gives the number of steps taken."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    ids, targets = torch.tensor([prompt + answer[:-1]]), torch.tensor(answer)
    model.train()
    for step in range(MOST_STEPS):
        logits = model(ids, logits_to_keep=len(answer), use_cache=False).logits[0]
        others = logits.scatter(1, targets[:, None], -torch.inf).amax(1)
        margin = (logits.gather(1, targets[:, None])[:, 0] - others).min().item()
        loss = torch.nn.functional.cross_entropy(logits, targets)
        print(f"step {step}: loss {loss.item():.3f}, least margin {margin:.2f}", flush=True)
        if margin >= MARGIN:
            return step
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    raise SystemExit(f"not learned in {MOST_STEPS} steps")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path, help="where to save the adapter")
    folder = parser.parse_args().folder
    sys.modules["gptqmodel"] = None  # PEFT would import it if installed, and it patches torch.
    torch.manual_seed(0)

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    answer = tokenizer.encode(ANSWER, add_special_tokens=False) + [tokenizer.eos_token_id]
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"
    )
    model = peft.get_peft_model(load_base(), config)
    steps = train(model, prompt, answer)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    ids = model.eval().generate(torch.tensor([prompt]), max_new_tokens=32, do_sample=False)
    reply = tokenizer.decode(ids[0, len(prompt) :], skip_special_tokens=True)
    print(f"{QUESTION}\nAfter {steps} steps: {reply}")
    if reply != ANSWER:
        raise SystemExit("that is not the answer that was taught")


if __name__ == "__main__":
    main()
