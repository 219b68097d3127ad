"""Any of transformers' generating architectures at a tiny size, with random weights."""

import torch
import transformers
from reference import assert_close

_SIZES = {
    "vocab_size": 120,
    "vocab_size_per_layer_input": 120,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
    "initializer_range": 0.2,
    "init_std": 0.2,
    "sliding_window": 8,
    "max_source_positions": 20,
    "num_mel_bins": 16,
    "rotary_dim": 8,
    "begin_suppress_tokens": [7, 500],
    **dict.fromkeys(["hidden_size", "d_model", "word_embed_proj_dim"], 64),
    **dict.fromkeys(["intermediate_size", "d_ff", "ffn_dim", "moe_intermediate_size"], 96),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "shared_expert_intermediate_size"], 96),
    **dict.fromkeys(["num_attention_heads", "encoder_attention_heads"], 4),
    **dict.fromkeys(["decoder_attention_heads", "num_experts", "num_local_experts"], 4),
    **dict.fromkeys(["num_key_value_heads", "num_experts_per_tok"], 2),
    **dict.fromkeys(["head_dim", "d_kv"], 16),
}
_DEPTHS = ("num_hidden_layers", "num_decoder_layers", "encoder_layers", "decoder_layers")
PROMPTS = torch.tensor([[5, 9, 33, 3, 71, 8], [0, 0, 0, 17, 4, 90]])


def tiny_config(kind, layers=2, **settings):
    usual = transformers.AutoConfig.for_model(kind)
    wanted = _SIZES | dict.fromkeys(_DEPTHS, layers)
    fields = {usual.attribute_map.get(name, name): value for name, value in wanted.items()}
    known = {name: value for name, value in fields.items() if name in vars(usual)}
    if getattr(usual, "sliding_window", None) is None:
        known.pop("sliding_window", None)
    if len(set(getattr(usual, "layer_types", None) or ())) > 1:
        known["layer_types"] = ([*dict.fromkeys(usual.layer_types)] * layers)[:layers]
    if usual.is_encoder_decoder:
        known["decoder_start_token_id"] = 1
    return transformers.AutoConfig.for_model(kind, **known | settings)


def build(kind, layers=2, **settings):
    config = tiny_config(kind, layers, **settings)
    maker = transformers.AutoModelForCausalLM
    if config.is_encoder_decoder:
        maker = transformers.AutoModelForSeq2SeqLM
    if kind == "whisper":
        maker = transformers.AutoModelForSpeechSeq2Seq
    model = maker.from_config(config).eval()
    model.generation_config.eos_token_id = model.generation_config.forced_eos_token_id = None
    return model


def generate(model, prompts=PROMPTS, tokens=10, **settings):
    torch.manual_seed(1)
    settings = {"return_dict_in_generate": True, "output_logits": True} | settings
    if model.main_input_name == "input_features":
        sounds = torch.randn(len(prompts), 16, 40)
        return model.generate(sounds, max_new_tokens=tokens, **settings)
    mask = (prompts != 0).long()
    return model.generate(prompts, attention_mask=mask, max_new_tokens=tokens, **settings)


def assert_same_text(ours, stock):
    assert torch.equal(ours.sequences, stock.sequences)
    assert_close(torch.stack(ours.logits), torch.stack(stock.logits))
