"""Tiny random checkpoints and data, written without any of the package's code."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB = 264
SHARED_DATA = Path(__file__).parents[3] / "shared" / "data"
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
EXPERTS = {
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 48, "num_hidden_layers": 2},
    "qwen2_moe": {
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 40,
        "shared_expert_intermediate_size": 72,
        "num_hidden_layers": 2,
    },
}


def write_model(folder, model_type="llama", *, seed=0, dtype="float32", shards=1, **overrides):
    config = {
        "model_type": model_type,
        "architectures": [f"{model_type.title().replace('_', '')}ForCausalLM"],
        "vocab_size": VOCAB,
        "hidden_size": 64,
        "intermediate_size": 176,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1000.0,
        "tie_word_embeddings": model_type == "gemma",
        "bos_token_id": 0,
        "eos_token_id": 1,
        "torch_dtype": np.dtype(dtype).name,
        **({"head_dim": 24} if model_type == "gemma" else {}),
        **EXPERTS.get(model_type, {}),
        **overrides,
    }
    rng = np.random.default_rng(seed)
    hidden, ffn, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    head_dim = config.get("head_dim", hidden // config["num_attention_heads"])
    q, kv = head_dim * config["num_attention_heads"], head_dim * config["num_key_value_heads"]

    def matrix(rows, columns):
        return rng.standard_normal((rows, columns), dtype="float32") * 0.7 / columns**0.5

    def norm():
        return rng.normal(0 if model_type == "gemma" else 1, 0.1, hidden)

    def mlp(name, size, parts=("gate_proj", "up_proj", "down_proj")):
        shapes = [(size, hidden), (size, hidden), (hidden, size)]
        return {f"{name}.{part}.weight": matrix(*shape) for part, shape in zip(parts, shapes, strict=True)}

    def feed_forward():
        if model_type == "mixtral":
            block = {"block_sparse_moe.gate.weight": 3 * matrix(config["num_local_experts"], hidden)}
            for number in range(config["num_local_experts"]):
                block |= mlp(f"block_sparse_moe.experts.{number}", ffn, ("w1", "w3", "w2"))
        elif model_type == "qwen2_moe":
            block = {"mlp.gate.weight": 3 * matrix(config["num_experts"], hidden)}
            block["mlp.shared_expert_gate.weight"] = matrix(1, hidden)
            block |= mlp("mlp.shared_expert", config["shared_expert_intermediate_size"])
            for number in range(config["num_experts"]):
                block |= mlp(f"mlp.experts.{number}", config["moe_intermediate_size"])
        else:
            block = mlp("mlp", ffn)
        return block

    tensors = {"model.embed_tokens.weight": matrix(vocab, hidden), "model.norm.weight": norm()}
    if not config["tie_word_embeddings"]:
        tensors["lm_head.weight"] = matrix(vocab, hidden)
    for index in range(config["num_hidden_layers"]):
        layer = {"input_layernorm.weight": norm(), "post_attention_layernorm.weight": norm()}
        for name, rows in (("q", q), ("k", kv), ("v", kv)):
            layer[f"self_attn.{name}_proj.weight"] = matrix(rows, hidden)
            if model_type.startswith("qwen2"):
                layer[f"self_attn.{name}_proj.bias"] = rng.normal(0, 0.2, rows)
        layer["self_attn.o_proj.weight"] = matrix(hidden, q)
        layer |= feed_forward()
        tensors |= {f"model.layers.{index}.{name}": tensor for name, tensor in layer.items()}

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    weight_map = {}
    for shard in range(shards):
        file = f"model-{shard + 1:05}-of-{shards:05}.safetensors" if shards > 1 else "model.safetensors"
        part = {name: tensors[name].astype(dtype) for name in list(tensors)[shard::shards]}
        save_file(part, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(part, file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    write_tokenizer(folder)
    return folder


def write_tokenizer(folder, special=(), added=(), merges=(), **extra):
    """One token for each byte, after <s> (0) and </s> (1). Then come the merged, special and added ones."""
    symbols = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, list(merges)))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*symbols[:2], *special])
    tokenizer.add_tokens(list(added))
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast", **extra}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def token_rows(count, seed):
    """Rows of unequal length, with unequal numbers of labels."""
    rng = np.random.default_rng(seed)
    rows = []
    for _ in range(count):
        ids = rng.integers(2, VOCAB, rng.integers(9, 41)).tolist()
        prompt = int(rng.integers(1, len(ids) - 4))
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


def pair_rows(count, seed):
    """Pairs of unequal lengths. Their prompts start alike, and a letter is a token."""
    rng = np.random.default_rng(seed)

    def text(letters, longest):
        return "".join(rng.choice(list(letters), rng.integers(3, longest)))

    return [
        {"prompt": "Say: " + text("abcdefgh", 16), "chosen": text("abcdxy", 12), "rejected": text("xyzuvw", 16)}
        for _ in range(count)
    ]


def long_row():
    """Attention cuts it into three tiles."""
    ids = np.random.default_rng(0).integers(2, VOCAB, 401).tolist()
    return {"input_ids": ids, "labels": ids}


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def settings(model, data, output):
    """A short run. With 21 rows and 8 in a step, each epoch ends on a short step."""
    return {
        "model_name_or_path": str(model),
        "dataset_name_or_path": str(data),
        "output_dir": str(output),
        "lora_rank": 4,
        "loraga_init_samples": 13,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 4,
        "max_steps": 4,
        "learning_rate": 1e-3,
        "disable_tqdm": True,
        "eval_drift": False,  # Its 24 passes would take as long as such a run does.
        "keep_other_text": 0.0,  # So would these 12.
    }


PUBLIC_FILES = {
    "alpaca/identity.json": 91,
    "banking77/train.csv": 10003,
    "banking77/test.csv": 3080,
    "gsm8k/train.jsonl": 7473,
    "gsm8k/test.jsonl": 1319,
    "messages/conversations.jsonl": 128,
    "sharegpt/dummy_conversation.json": 500,
    "src_tgt/multi_turn.jsonl": 60,
}

# Added to `settings`: the same eight rows a step, in half as many passes.
TWO_PASSES = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}

# Added to `settings`: four steps of two prompts with four rollouts each, and two updates on each batch.
ROLLOUTS = {
    "reward": "tests.support.rewards:letters",
    "num_generations": 4,
    "max_new_tokens": 6,
    "temperature": 0.8,
    "stop_tokens": list("0123456789"),  # so that completions differ in length
    "updates_per_rollout": 2,
    "save_steps": 2,
    "kl_coeff": 0.1,
}
