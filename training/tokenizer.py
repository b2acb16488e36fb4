"""The pocket model's tokenizer: byte-level BPE that merges nothing but the tasks' own words."""

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from dllm_fast.tasks import Task

EOS, MASK = "<|endoftext|>", "<|mdm_mask|>"
_TURNS = ["<|system|>", "<|user|>", "<|assistant|>", "<|eot_id|>"]
_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|' + message['role'] + '|>\\n' + message['content'] + '<|eot_id|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
)
# Digits, signs, newlines and runs of capitals stay a token each, so every grid, sum and cipher
# word has one layout.
_PIECES = Regex(r" ?[A-Z]?[a-z]+:?|#+|[\s\S]")


def build_tokenizer(tasks: list[Task]) -> PreTrainedTokenizerFast:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(_PIECES, "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    texts = [f"{task.instruction}\n{task.template.format(input='', output='')}" for task in tasks]
    trainer = trainers.BpeTrainer(
        special_tokens=[EOS, MASK, *_TURNS],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([*texts, "####"], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token=EOS,
        pad_token=EOS,
        mask_token=MASK,
        chat_template=_CHAT_TEMPLATE,
    )
