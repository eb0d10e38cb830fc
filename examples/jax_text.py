"""Text from a pretrained GPT-2, in plain JAX: tensor-parallel on minirt, and then on XLA.

Each device holds some of the attention heads and some of the hidden units of every layer. The model
is downloaded from Hugging Face at its first use. Install the extras `examples`, `jax` and `text`.
"""

import argparse
import json
import time
from pathlib import Path

import common
import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import tokenizers
from jax import P

import minirt as mrt
import minirt.jax

FILES = ["config.json", "model.safetensors", "tokenizer.json"]
# By the end of a weight's name. Every device has the others whole.
SPECS = {
    "wte.weight": P(None, "model"),
    "attn.c_attn.weight": P(None, None, "model"),
    "attn.c_attn.bias": P(None, "model"),
    "attn.c_proj.weight": P("model"),
    "mlp.c_fc.weight": P(None, "model"),
    "mlp.c_fc.bias": P("model"),
    "mlp.c_proj.weight": P("model"),
}


def load(model):
    """The configuration, the weights and the tokenizer, from a folder or by the model's name."""
    folder = Path(model)
    if not folder.is_dir():
        for name in FILES:
            folder = Path(huggingface_hub.hf_hub_download(model, name)).parent
    config = json.loads((folder / "config.json").read_text())
    if config.get("model_type") != "gpt2":
        raise ValueError(f"{model} is a {config.get('model_type')} model. Give a GPT-2.")
    weights = {}
    for name, x in safetensors.numpy.load_file(folder / "model.safetensors").items():
        if ".c_attn." in name:  # queries, keys and values, for each head
            x = x.reshape(*x.shape[:-1], 3, config["n_head"], -1)
        if not name.endswith((".attn.bias", ".masked_bias", "lm_head.weight")):
            weights[name.removeprefix("transformer.")] = x.astype(np.float32, copy=False)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return config, weights, tokenizer.compile()


def normalize(weights, name, x):
    scaled = jax.nn.standardize(x, epsilon=1e-5, algorithm="stable")
    return scaled * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def dense(weights, name, x):
    return jnp.tensordot(x, weights[f"{name}.weight"], 1) + weights[f"{name}.bias"]


@jax.jit(donate_argnums=1)
def advance(weights, caches, tokens, start):
    """The likeliest token after `tokens`, which begin at `start`, and the caches with them."""
    positions = start + jnp.arange(len(tokens))
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][positions]
    x = jax.lax.with_sharding_constraint(x, P())
    updated = []
    for layer, cache in enumerate(caches):
        at = f"h.{layer}"
        projected = dense(weights, f"{at}.attn.c_attn", normalize(weights, f"{at}.ln_1", x))
        query, key, value = jnp.unstack(projected, axis=1)
        keys, values = (
            jax.lax.dynamic_update_slice_in_dim(old, new, start, 0)
            for old, new in zip(cache, (key, value), strict=True)
        )
        is_earlier = jnp.arange(len(keys)) <= positions[:, None]
        heads = jax.nn.dot_product_attention(query, keys, values, mask=is_earlier[None])
        x += dense(weights, f"{at}.attn.c_proj", heads.reshape(x.shape))
        hidden = dense(weights, f"{at}.mlp.c_fc", normalize(weights, f"{at}.ln_2", x))
        x += dense(weights, f"{at}.mlp.c_proj", jax.nn.gelu(hidden))
        updated.append((keys, values))
    logits = weights["wte.weight"] @ normalize(weights, "ln_f", x[-1])
    return jnp.argmax(logits, keepdims=True).astype(jnp.int32), updated


def generate(devices, config, weights, prompt, count):
    """The next `count` tokens, and the median seconds of one."""
    specs = {
        name: next((spec for end, spec in SPECS.items() if name.endswith(end)), P())
        for name in weights
    }
    shape = len(prompt) + count, config["n_head"], config["n_embd"] // config["n_head"]
    found, seconds = [], []
    with jax.set_mesh(jax.sharding.Mesh(devices, "model")):
        weights = jax.device_put(weights, specs)
        empty = [[np.zeros(shape, np.float32) for _ in "kv"] for _ in range(config["n_layer"])]
        caches = jax.device_put(list(map(tuple, empty)), P(None, "model"))
        tokens, start = np.array(prompt, np.int32), 0
        for _ in range(count):
            began = time.perf_counter()
            following, caches = advance(weights, caches, tokens, np.int32(start))
            tokens, start = np.asarray(following), start + len(tokens)
            seconds.append(time.perf_counter() - began)
            found.append(tokens.item())
    return found, np.median(seconds)


def main(options: argparse.Namespace) -> None:
    minirt.jax.install(client=mrt.default_client())
    config, weights, tokenizer = load(options.model)
    prompt = list(tokenizer.encode(options.prompt).ids) or [config["bos_token_id"]]
    if config["n_head"] % jax.device_count():
        raise ValueError(f"{jax.device_count()} devices cannot share {config['n_head']} heads.")
    if len(prompt) + options.tokens > config["n_positions"]:
        raise ValueError(f"The model takes {config['n_positions']} tokens, with the prompt's.")
    ours, our_time = generate(jax.devices(), config, weights, prompt, options.tokens)
    if mrt.process_index() != 0:
        return
    print(tokenizer.decode(prompt + ours))
    devices = minirt.jax.xla_devices(jax.device_count())
    theirs, their_time = generate(devices, config, weights, prompt, options.tokens)
    print(f"A token takes {our_time * 1e3:.1f} ms on minirt, and {their_time * 1e3:.1f} ms on XLA.")
    common.conclude(ours == theirs)


parser = common.parser(__doc__)
parser.add_argument("prompt", nargs="?", default="The history of the computer begins with")
parser.add_argument("--model", default="distilbert/distilgpt2", help="or a folder (%(default)s)")
parser.add_argument("--tokens", type=common.positive, default=24, help="(%(default)s)")
parser.set_defaults(devices=4)

if __name__ == "__main__":
    common.run(main, parser.parse_args())
