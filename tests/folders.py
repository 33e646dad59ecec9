"""Tiny models on disk, with a real tokenizer."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from tests import tiny

BOS, EOS, END = 1, 2, 3  # END closes a turn, and only the generation config calls it an EOS
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% if enable_thinking %}<think>{% endif %}{% endif %}"
)


def tiny_tokenizer(template=TEMPLATE, ending=""):
    """Bytes, plus the one merged token `ab`. It adds BOS, as its template does, and pad is EOS."""
    specials = ["<unk>", "<s>", "</s>", "<|end|>"]
    tokens = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [("a", "b")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(specials)
    core.post_processor = processors.TemplateProcessing(
        f"<s> $A {ending}".strip(), special_tokens=[("<s>", BOS), ("</s>", EOS)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=template,
    )


def save_tiny_model(folder, architecture="llama", template=TEMPLATE, **overrides):
    model = tiny.tiny_model(architecture, **overrides)
    model.generation_config.update(eos_token_id=[EOS, END], do_sample=True, top_k=1)
    model.save_pretrained(folder)
    tiny_tokenizer(template).save_pretrained(folder)
    return str(folder)
