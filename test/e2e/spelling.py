"""A tiny model with a tokenizer of letters and byte tokens, which can be made to recite a text."""

import json

import reference
import tokenizers
from conftest import edit_weights
from tokenizers import decoders, models, normalizers

CONFIG = dict(
    model_type="llama", vocab_size=300, hidden_size=48, intermediate_size=20, num_hidden_layers=1,
    num_attention_heads=2, bos_token_id=1, eos_token_id=2,
)  # fmt: skip
SPECIAL = ["<unk>", "<s>", "</s>"]
PIECES = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghijklmnopqrstuvwxyz"]
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"


def spell(text):
    """A byte that is no character is written as Python's surrogateescape writes it."""
    return [
        id
        for letter in text.replace(" ", "▁")
        for id in (
            [PIECES.index(letter)]
            if letter in PIECES
            else [len(SPECIAL) + byte for byte in letter.encode(errors="surrogateescape")]
        )
    ]


def save_tokenizer(folder, **settings):
    """Laid out as Llama 2's. A setting of None is left out."""
    ids = {piece: id for id, piece in enumerate(PIECES)}
    made = tokenizers.Tokenizer(models.BPE(ids, [], unk_token="<unk>", byte_fallback=True))
    made.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    made.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    made.add_special_tokens(SPECIAL)
    made.save(str(folder / "tokenizer.json"))
    usual = dict(tokenizer_class="PreTrainedTokenizerFast", bos_token="<s>", eos_token="</s>")
    settings = usual | {"chat_template": TEMPLATE} | settings
    kept = {key: value for key, value in settings.items() if value is not None}
    (folder / "tokenizer_config.json").write_text(json.dumps(kept))


def save_model(folder):
    reference.save_checkpoint(CONFIG, folder)
    save_tokenizer(folder)
    return folder


def recite(folder, chain):
    """Makes the model answer each token of `chain` with the next."""

    def change(tensors):
        for tensor in tensors.values():
            tensor.zero_()
        tensors["model.norm.weight"] += 1
        for place, (token, answer) in enumerate(zip(chain, chain[1:], strict=False)):
            tensors["model.embed_tokens.weight"][token, place] = 1
            tensors["lm_head.weight"][answer, place] = 1

    edit_weights(folder, change)
