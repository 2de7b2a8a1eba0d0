"""Trains a small tokenizer in each family's pipeline, and records what `tokenizers` does with it.

    pip install tokenizers==0.23.3
    python tests/data/tokenizers/make_tokenizers.py

Each folder gets a tokenizer.json and an expected.json. The texts are in texts.json.
"""

import json
import random
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as pre
from tokenizers.trainers import BpeTrainer

HERE = Path(__file__).parent
MARKER = "\u2581"
VOCABULARY_SIZE = 600

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LLAMA3 = rf"{CONTRACTIONS}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{SYMBOLS}[\r\n]*|{SPACES}"
QWEN = rf"{CONTRACTIONS}|{LEAD}\p{{L}}+|\p{{N}}|{SYMBOLS}[\r\n]*|{SPACES}"
QWEN3_5 = (
    rf"{CONTRACTIONS}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}"
)
NEMO = rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*|\p{{N}}|{SYMBOLS}[\r\n/]*|{SPACES}"

TEXTS = [
    "",
    " ",
    "a",
    "The ferry leaves at noon.",
    " One leading space,  two inside, and three after.   ",
    "  \t mixed \n\n white\r\n\r\nspace \n",
    "I'm sure they'Re late; HE'LL say it's the tide, 'tis so.",
    "1 12 123 1234 12345 3.14159 1,000,000 2024-01-01 x86_64",
    "\u0663\u0664\u0665 \u00bd \u00b2 \u2167 \uff11\uff12",
    "camelCaseName HTTPServer ALLCAPS snake_case path/to//file\n/",
    "def f(x):\n    if x:\n\t\treturn {'a': [1, 2]}  # done\n",
    "a" * 37 + " " * 19 + "-" * 21 + "\n" * 5,
    "harbour overboard",
    "caf\u00e9 cafe\u0301 \u212b A\u030a \u1e9b\u0323 q\u0307\u0323 \u0958 \u0301alone",
    "\u1112\u1161\u11ab \ud55c \uac00\u11a7 \uac00\u11a8",
    "a\u0301\u1df9 e\u1ac0\u0301 \U00011935\U00011930",
    "Паром уходит. Το πλοίο. السفينة नाव สวัสดี",
    "渡船早上离开港口。フェリーが出ます。龘𠮷",
    "🙂 👩\u200d👩\u200d👧 🇳🇴👍🏽 ❤\ufe0f",
    "nul\0byte \0\0 \x01\x04\x1b[0m\x7f",
    "\ufeffmark\u00a0no\u2003break\u2028line\u3000wide\u0085\u00ad \ufffd \U0010ffff",
    f"{MARKER}marker {MARKER}{MARKER} Ġ Ċ <0x41> <unk>",
    "<s>",
    "<s>Hello</s> world<s> again </s>\n<s></s>",
    "<s <s<s>> </ s> <S>",
    "<think>\nWhy?\n</think>\n\n<think><thinking> a <think> b",
    "[INST] Hi [/INST]Hello[INST]",
    "a \t<left> b <right> \n\u3000c <both>  <both> d<right>",
    "word sword words word_ (word) \u00e9word word\u0301 1word word",
    "one two  one two\u00e9 e\u0301clair \u00e9clair",
]


def train(pre_tokenizer, alphabet, *, byte_tokens=False, more_text="", **flags):
    """A BPE model whose first tokens are <unk>, <s> and </s>."""
    reserved = ["<unk>", "<s>", "</s>"]
    if byte_tokens:
        reserved += [f"<0x{byte:02X}>" for byte in range(256)]
    trainee = Tokenizer(models.BPE())
    trainee.pre_tokenizer = pre_tokenizer
    trainer = BpeTrainer(
        vocab_size=VOCABULARY_SIZE + len(reserved),
        special_tokens=reserved,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    corpus = (HERE / "corpus.txt").read_text(encoding="utf-8") + more_text
    # Llama 2 has no token for a newline or a tab, and spells them as bytes.
    parts = corpus.replace("\t", "\n").splitlines() if byte_tokens else [corpus]
    trainee.train_from_iterator(parts, trainer)
    trained = json.loads(trainee.to_str())["model"]
    vocabulary = trained["vocab"]
    if flags.get("ignore_merges"):
        vocabulary["Ġoverboard"] = len(vocabulary)  # No merge leads to it.
    tokenizer = Tokenizer(models.BPE(vocabulary, [tuple(m) for m in trained["merges"]], **flags))
    tokenizer.add_special_tokens(reserved[:3])
    return tokenizer


def byte_level(*steps, alphabet=None, use_regex=False, add_prefix_space=False, **flags):
    spell = pre.ByteLevel(add_prefix_space=add_prefix_space, use_regex=use_regex)
    pre_tokenizer = pre.Sequence([*steps, spell]) if steps else spell
    tokenizer = train(pre_tokenizer, alphabet or pre.ByteLevel.alphabet(), **flags)
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def byte_fallback(*, strip):
    # Training on wider pieces than words gives tokens that hold runs of markers.
    pieces = pre.Sequence(
        [pre.Metaspace(split=False), pre.Split(Regex("\u2581*[^\u2581]+"), "isolated")]
    )
    tokenizer = train(
        pieces, [], byte_tokens=True, unk_token="<unk>", fuse_unk=True, byte_fallback=True
    )
    steps = [decoders.Replace(MARKER, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)] if strip else steps)
    tokenizer.post_processor = template("<s> $A")
    return tokenizer


def template(single):
    return processors.TemplateProcessing(single=single, special_tokens=[("<s>", 1), ("</s>", 2)])


def llama2():
    tokenizer = byte_fallback(strip=True)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend(MARKER), normalizers.Replace(" ", MARKER)]
    )
    tokenizer.add_tokens([AddedToken(tag, normalized=True) for tag in ["<think>", "[INST]"]])
    return tokenizer


def mistral():
    tokenizer = byte_fallback(strip=True)
    tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
    tokenizer.add_special_tokens(["[INST]", "[/INST]"])
    return tokenizer


def gemma():
    tokenizer = byte_fallback(strip=False)
    tokenizer.normalizer = normalizers.Replace(" ", MARKER)
    tokenizer.pre_tokenizer = pre.Split(" ", "merged_with_previous")
    runs = ["\n", "\n\n", "\n\n\n", MARKER * 2, "\t\t"]
    tokenizer.add_tokens([AddedToken(run, normalized=False) for run in runs])
    return tokenizer


def llama3():
    tokenizer = byte_level(pre.Split(Regex(LLAMA3), "isolated"), ignore_merges=True)
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template("<s> $A")])
    return tokenizer


def nemo():
    tokenizer = byte_level(pre.Split(Regex(NEMO), "isolated"), ignore_merges=True)
    tokenizer.post_processor = template("<s> $A")
    return tokenizer


def qwen(regex=QWEN, more_text=""):
    tokenizer = byte_level(pre.Split(Regex(regex), "isolated"), more_text=more_text)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.post_processor = processors.ByteLevel()
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in ["<think>", "</think>"]])
    return tokenizer


def qwen3_5():
    # Words with combining marks become tokens that Qwen's earlier regex would split.
    return qwen(QWEN3_5, " नाव สวัสดี q\u0323\u0307" * 50)


def smollm2():
    # Like the real one, it has no token for some bytes, such as 0x04.
    alphabet = [character for character in pre.ByteLevel.alphabet() if character != "\u0104"]
    return byte_level(pre.Digits(individual_digits=True), alphabet=alphabet, use_regex=True)


def added_flags():
    """Every flag of an added token, and the options of ByteLevel that no family above uses."""
    tokenizer = byte_level(pre.Digits(), use_regex=True, add_prefix_space=True)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.post_processor = template("<s> <s> $A </s>")
    tokenizer.add_tokens(
        [
            AddedToken("<left>", lstrip=True, normalized=False),
            AddedToken("<right>", rstrip=True, normalized=False),
            AddedToken("<both>", lstrip=True, rstrip=True),
            AddedToken("word", single_word=True),
            AddedToken("one two"),
            AddedToken("e\u0301clair"),
            AddedToken("<think"),
            AddedToken("<thinking>"),
        ]
    )
    return tokenizer


def unknowns():
    """No byte fallback, the other ways to split, and the Metaspace decoder."""
    tokenizer = train(pre.Metaspace(), [], unk_token="<unk>", fuse_unk=True)
    tokenizer.pre_tokenizer = pre.Sequence(
        [
            pre.Split(Regex(r"[^\r]+"), "removed", invert=True),
            pre.Split(Regex(r"\d"), "contiguous"),
            pre.Split(",", "merged_with_previous"),
            pre.Metaspace(),
        ]
    )
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer


def as_older_files_have_it(description):
    """Before tokenizers 0.20 a merge was one string."""
    description["model"]["merges"] = [" ".join(pair) for pair in description["model"]["merges"]]


def record(tokenizer):
    rng = random.Random(0)
    size = tokenizer.get_vocab_size()
    encoded = [tokenizer.encode(text, add_special_tokens=False).ids for text in TEXTS]
    # Random ids break characters, and a few are past the vocabulary.
    noise = [[rng.randrange(size + 10) for _ in range(rng.randint(1, 10))] for _ in range(40)]
    return {
        "size": size,
        "ids": encoded,
        "decoded": [tokenizer.decode(ids) for ids in encoded],
        "first_with_special_tokens": [tokenizer.encode(text).ids for text in TEXTS[:4]],
        "noise": noise,
        "noise_decoded": [tokenizer.decode(ids) for ids in noise],
    }


def write(path, value):
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    path.write_text(text + "\n", encoding="utf-8")


def main():
    write(HERE / "texts.json", {"texts": TEXTS})
    families = [llama2, mistral, gemma, llama3, nemo, qwen, qwen3_5, smollm2]
    for make in [*families, added_flags, unknowns]:
        folder = HERE / make.__name__
        folder.mkdir(exist_ok=True)
        description = json.loads(make().to_str())
        if make in (llama2, smollm2):
            as_older_files_have_it(description)
        write(folder / "tokenizer.json", description)
        write(folder / "expected.json", record(Tokenizer.from_file(str(folder / "tokenizer.json"))))


if __name__ == "__main__":
    main()
