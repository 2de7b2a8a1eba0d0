"""The texts that the tokenizers learn from and the prompts are cut from."""

STORY = (
    "The ferry leaves the north pier at seven, and the crossing takes forty minutes when the water "
    "is calm. Most of the passengers are regulars. They stand at the rail with paper cups of "
    "coffee, or sit inside and read, and hardly anyone looks up when the lighthouse goes by. In "
    "winter the harbour freezes at the edges, and the boat pushes thin plates of ice aside as it "
    "turns. The captain keeps a notebook in which she writes the wind, the tide and the number of "
    "bicycles on board. She has done so for 23 years, and says that the bicycles tell her more "
    "about the coming weather than the radio does. On the island there is one shop, one school and "
    "a café that opens only when its owner feels like it. The road from the landing climbs past a "
    "row of boat sheds, crosses a field of sheep, and ends at a stone wall above the sea. Visitors "
    "often ask what there is to do, and the answer is always the same: walk to the wall, look at "
    "the water, and be back before the last ferry at half past five.\n"
    "Those who miss it can sleep in the room above the shop, which has two beds, a kettle and a "
    "shelf of books left behind by earlier guests. Some of them have missed it on purpose."
)

# For a real model: texts whose next words are clear enough that rounding does not change them.
SHORT_PROMPTS = (
    "1, 2, 3, 4, 5,",
    "The days of the week are Monday, Tuesday, Wednesday,",
    'def add(a, b):\n    """Returns the sum."""\n    return a + b\n\n\n'
    'def subtract(a, b):\n    """Returns the difference."""\n    return',
)
ONCE_MORE = "\n\nOnce more: The ferry leaves the north pier at seven, and the crossing"
SMOLLM2_PROMPTS = (
    *SHORT_PROMPTS,
    "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n"
    "<|im_start|>assistant\nThe capital of",
    STORY + ONCE_MORE,
)
GRANITE_PROMPTS = (
    *SHORT_PROMPTS,
    "<|start_of_role|>user<|end_of_role|>What is the capital of France?<|end_of_text|>\n"
    "<|start_of_role|>assistant<|end_of_role|>The capital of",
    STORY.partition(" In winter")[0] + ONCE_MORE,
)
